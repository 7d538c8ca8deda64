"""One run from the command line, new or resumed, and the summary that it ends with."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rich.filesize import decimal

from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.lab.config.overrides import literal, with_objects_in
from grpo_frontier.lab.console import interrupt, terminal
from grpo_frontier.lab.console.outcome import Outcome
from grpo_frontier.lab.console.progress import Board, RunProgress
from grpo_frontier.lab.console.terminal import format_metric, say
from grpo_frontier.lab.predict.command import explain_out_of_memory
from grpo_frontier.lab.results.labels import RunLabel, name_from, slug
from grpo_frontier.lab.runs.process import POLL_S, Worker
from grpo_frontier.lab.runs.resume import Resumption
from grpo_frontier.lab.tracking.live import Tracker, ui_command
from grpo_frontier.lab.tracking.trackers import require
from grpo_frontier.records import RunFolder, RunResult, planned_steps
from grpo_frontier.records.stops import grace_seconds
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.objects import moved

_ENDINGS = {
    "oom": "ran out of memory",
    "timeout": "ran out of time",
    "diverged": "diverged",
    "crashed": "crashed",
    "interrupted": "was interrupted",
}
_ACCEPTED = {"resume", "step"}  # events that a worker records only for a run that it takes on
_ASKED_FOR = ("interrupted", "timeout")
_STOPPING = "Stopping. The run has {:g} s to save its last whole step; a second Ctrl-C kills it."


def create(spec: RunSpec, overrides: Sequence[str], name: str) -> RunFolder:
    grace_seconds(spec)  # a bad value is refused before there is a folder
    require(spec.report_to)
    label = RunLabel.of(spec, name, overrides)
    typed = [text for text in overrides if with_objects_in([text], Path()) == [text]]
    if len(typed) < len(overrides) and not spec.eval.only:  # a stored object's path says nothing
        label = replace(label, name=name_from(typed))
    folder = _new_folder(Path(spec.output_dir).expanduser() / "runs", label.name)
    folder.write_spec(spec)
    replace(label, overrides=with_objects_in(overrides, folder.path)).write(folder)
    return folder


def run_resumed(resumption: Resumption) -> Outcome:
    with resumption.claim:
        grace_seconds(resumption.spec)
        require(resumption.spec.report_to)
        resumption.record()
        return start(resumption.folder, resumption.spec, resumption)


def ending(status: str, phase: str | None, message: str | None) -> str:
    """How a run failed, to follow its name."""
    where = f" in the {phase} phase" if phase else ""
    return f"{_ENDINGS.get(status, status)}{where}. {message or ''}".rstrip()


def _new_folder(parent: Path, name: str) -> RunFolder:
    parent.mkdir(parents=True, exist_ok=True)
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(name)}"
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir()
        except FileExistsError:  # another run began in the same second
            continue
        break
    return RunFolder(path)


def start(folder: RunFolder, spec: RunSpec, resumption: Resumption | None = None) -> Outcome:
    """Run a worker to its end, showing and mirroring what it records."""
    what, steps = f"{moved(spec.model.name)} on {spec.task.name}", spec.train.steps
    if spec.eval.only:
        say(f"Evaluating {what}, in {folder.path}")
    else:
        length = f"{spec.train.epochs:g} epochs" if spec.train.epochs else f"{steps} steps"
        say(f"{'Resuming' if resumption else 'Training'} {what}, {length}, in {folder.path}")
    output_dir = resumption.output_dir if resumption else Path(spec.output_dir).expanduser()
    with interrupt.Interrupt() as signals, Tracker(output_dir, signals, spec.report_to) as tracker:
        with Board() as board:
            title, total = ("eval", 1) if spec.eval.only else ("step", steps)
            progress = RunProgress(board, folder, title, total, alone=not spec.eval.only)
            worker = Worker(folder)
            accepted = resumption is None  # until then, a refusal must leave no trace
            while (result := worker.poll()) is None:
                events = progress.advance()
                accepted |= any(event.kind in _ACCEPTED for event in events)
                if any(e.kind == "stop" and e.info["status"] in _ASKED_FOR for e in events):
                    board.note_once(_STOPPING.format(worker.grace_s))
                if accepted:
                    tracker.follow(folder.path)
                if signals.count:
                    worker.stop(signals.reason)
                if signals.insists:
                    worker.kill()
                time.sleep(POLL_S)
            accepted |= any(event.kind in _ACCEPTED for event in progress.advance())
        if resumption and result.bad_input and not accepted:
            resumption.undo()
        else:
            tracker.finish(folder.path)

    if result.bad_input:
        terminal.complain(result.message or "The worker refused the run.")
        if accepted and result.steps:
            _say_what_is_saved(folder, result)
        return Outcome(2, result.to_dict())
    _summarise(folder, spec, result)
    if folder.samples_file.exists():
        say(f"Read its completions:  {terminal.command('samples', str(folder.path))}")
    say(f"{'See it in MLflow' if spec.eval.only else 'See the curves'}:  {ui_command(output_dir)}")
    code = {"ok": 0, "interrupted": interrupt.EXIT_CODE}.get(result.status, 1)
    return Outcome(code, result.to_dict())


def _summarise(folder: RunFolder, spec: RunSpec, result: RunResult) -> None:
    say()
    if result.status == "ok":
        say("Finished." if spec.eval.only else f"Finished {result.steps} steps.", "bold green")
    else:
        how = ending(result.status, result.phase, result.message)
        planned = planned_steps(result.effective) if spec.train.epochs else spec.train.steps
        when = f"After {result.steps}{f' of {planned}' if planned else ''} steps, the run"
        say(f"{'The evaluation' if spec.eval.only else when} {how}", "bold red")
    shown = {name: format_metric(name, value) for name, value in result.summary.items()}
    for title, text in (_scores(folder, spec, shown) | _facts(folder, result, shown)).items():
        say(f"  {title:<17}{text}")

    say()
    if result.status != "ok" and not spec.eval.only:
        _say_what_is_saved(folder, result)
    if result.status == "oom" and not (spec.eval.only or spec.train.auto_memory):
        overrides = Composer.open().repeating(spec, RunLabel.read(folder).overrides)
        explain_out_of_memory(overrides)
        if spec.sampler.name == "vllm":
            say("Lower sampler.memory_share or rollout.max_sequences, or use sampler=native.")
        fit = terminal.command("run", "-cn", "fit", *overrides)
        say(f"Find the fastest settings that fit:  {fit}")


def _say_what_is_saved(folder: RunFolder, result: RunResult) -> None:
    """The end of every failure."""
    saved, resume = folder.last_checkpoint(), f"resume={literal(str(folder.path))}"
    if result.steps and folder.model_step() == result.steps:
        say(f"The trained model is saved in {folder.model_dir}.")
    if saved:
        later = "" if saved >= result.steps else " A resume makes the later steps again."
        say(f"The checkpoint of step {saved} is saved.{later}")
        say(f"Continue it:  {terminal.command('run', resume)}")
        say(f"Export its model:  {terminal.command('export', str(folder.path))}")
    elif result.steps or result.status in ("interrupted", "timeout"):
        say("No checkpoint is saved, so a resume begins again at the first step.")
        say(f"Continue it:  {terminal.command('run', resume)}")


def _scores(folder: RunFolder, spec: RunSpec, shown: dict[str, str]) -> dict[str, str]:
    facts = {}
    if "reward/eval_before" in shown:
        after = f", {shown['reward/eval_after']} after" if "reward/eval_after" in shown else ""
        facts["held-out reward"] = f"{shown['reward/eval_before']} before{after}"
    elif "eval/reward" in shown:
        facts["held-out reward"] = shown["eval/reward"]
    if "eval/reward_se" in shown:
        facts["standard error"] = f"{shown['eval/reward_se']}, over {shown['eval/prompts']} prompts"
    if spec.eval.draws > 1 and "eval/pass_at_k" in shown:
        facts[f"pass@{spec.eval.draws}"] = shown["eval/pass_at_k"]
    if best := folder.best_score():
        facts["best model"] = (
            f"{folder.best_model_dir} (step {best[0]}, {best[1]:.3g}: optimistic, as the best of "
            "several scores)"
        )
    return facts


def _facts(folder: RunFolder, result: RunResult, shown: dict[str, str]) -> dict[str, str]:
    facts = {}
    if "memory/peak_mib" in shown:
        on_gpu = str(result.effective.get("device")).startswith("cuda")
        host = shown.get("memory/host_peak_mib", "-")
        where = f"reserved on the GPU, {host} on the host" if on_gpu else "resident (CPU run)"
        facts["peak memory"] = f"{shown['memory/peak_mib']} {where}"
    if "time/step_s" in shown:
        facts["step time"] = f"{shown['time/step_s']} (median)"
    if "entropy/error_mean" in shown:
        facts["entropy error"] = f"{shown['entropy/error_mean']} nats (mean)"
    if result.status == "ok" and folder.model_dir.exists():
        facts["model"] = str(folder.model_dir)
    if result.status == "ok" and (step := folder.last_checkpoint()):
        path = folder.checkpoint_dir(step)
        size = decimal(sum(file.stat().st_size for file in path.iterdir()))
        facts["checkpoint"] = f"{path} ({size}; delete it unless you may train further)"
    if result.status == "crashed" and folder.log_file.exists():
        facts["log"] = str(folder.log_file)
    return facts | {"record": str(folder.path)}
