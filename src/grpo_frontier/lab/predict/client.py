"""The predictor's process, which is kept from one question to the next."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from typing import Any, Self

from grpo_frontier.errors import BadInput
from grpo_frontier.records.stops import killed_by
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.prediction import CannotPredict, Prediction, subject_of

MODULE = "grpo_frontier.worker.predict"


class Predictor:
    def __init__(self, gpu: str | None = None) -> None:
        """`gpu` names a card. Without it, predictions are for the device that a run would take."""
        self._gpu, self._open = gpu, ExitStack()
        self._subject: Any = None  # of the process that is open
        self._answers: dict[str, dict[str, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __call__(self, spec: RunSpec) -> Prediction:
        """Raises `BadInput` if the run would be refused, and `CannotPredict`."""
        return self._answer(spec, {})

    def outline(self, spec: RunSpec) -> Prediction:
        """Only the device, the limits, and the model's and the task's sizes. It takes no trace."""
        return self._answer(spec, {"outline": True})

    def _answer(self, spec: RunSpec, options: dict[str, bool]) -> Prediction:
        if spec.sampler.name == "vllm":
            raise CannotPredict("vLLM's working memory")
        request = json.dumps({"spec": spec.to_dict(), **options})
        if request not in self._answers:
            self._answers[request] = self._ask(spec, request)
        answer = self._answers[request]
        if "prediction" in answer:
            return Prediction(**answer["prediction"])
        raise (
            BadInput(answer["bad_input"])
            if "bad_input" in answer
            else CannotPredict(answer["cannot"])
        )

    def close(self) -> None:
        """End the process, so that a run can have its memory. The next question starts another."""
        self._open.close()
        self._subject = None

    def _ask(self, spec: RunSpec, request: str) -> dict[str, Any]:
        # A CPU's peak includes what the process itself holds, so there each model needs a new one.
        subject = spec.train.processes, spec.device, self._gpu or subject_of(spec)
        if subject != self._subject:
            self._start()
            self._subject = subject
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{request}\n".encode())
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        code = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.close()
        if code == -signal.SIGINT:
            raise KeyboardInterrupt
        cause = killed_by(-code).partition(". ")[0].rstrip(".") if code < 0 else said[:300]
        return {"cannot": f"this run, since the predictor ended with no answer ({cause})"}

    def _start(self) -> None:
        self.close()
        self._log = self._open.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [sys.executable, "-m", MODULE, *([self._gpu] if self._gpu else [])]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = self._open.enter_context(subprocess.Popen(command, bufsize=0, **pipes))  # type: ignore[call-overload]
        self._open.callback(self._process.kill)
