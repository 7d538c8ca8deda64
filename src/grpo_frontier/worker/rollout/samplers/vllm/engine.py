"""Starting vLLM in this process, and the calls that are made of it."""

import hashlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.runtime import gpu_memory

_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket towards a public address to learn its own
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # no process of its own, which could outlive the run
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def import_vllm(on_cuda: bool) -> Any:
    if importlib.util.find_spec("vllm") is None:
        raise BadInput(
            "sampler=vllm needs vLLM, which is not installed. It would replace this torch with its "
            "own, so give it a new environment. In a clone of this project, run: python3 -m venv "
            ".venv-gpu-vllm && . .venv-gpu-vllm/bin/activate && pip install '.[vllm]'"
        )
    os.environ.update(_SETTINGS)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("FLASHINFER_CUBINS_REPOSITORY", "none")  # or it asks NVIDIA for kernels
    # Without this it leaves torch one thread, on which an offloaded optimizer would then step.
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    if not dist.is_initialized():  # or the run has chosen its network already
        loopback = "lo" if sys.platform == "linux" else "lo0"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    import vllm
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda_alike() if on_cuda else current_platform.is_cpu()):
        raise BadInput(
            f"This run is on a {'GPU' if on_cuda else 'CPU'}, and the vLLM that is installed "
            "cannot use one. Its own package needs a GPU. Use sampler=native."
        )
    return vllm


class Engine:
    def __init__(self, config: Any, arguments: dict[str, Any], on_cuda: bool) -> None:
        self._vllm, self._sleeps = import_vllm(on_cuda), arguments["enable_sleep_mode"]
        from vllm.model_executor.layers.linear import LinearBase

        # A CPU would otherwise hold each weight only in oneDNN's form, which no checksum can read.
        LinearBase._cpu_skip_gemm_dispatch = True
        # Inside a process group, this gives each rank an engine of its own, and opens no store.
        executor = "external_launcher" if dist.is_initialized() else "uni"
        folder = _saved(config, Path(self._vllm.envs.VLLM_CACHE_ROOT, "grpo-frontier"))
        self._stream = torch.cuda.Stream() if on_cuda else None
        with self._on_its_stream():
            self._llm = self._vllm.LLM(folder, distributed_executor_backend=executor, **arguments)
            self._stream = torch.cuda.current_stream() if on_cuda else None  # it may make another
        (self.model,) = self._llm.apply_model(lambda model: model)
        if self._sleeps:
            self._llm.collective_rpc(allow_sleep_on_a_shared_gpu)
        self.version = self._vllm.__version__

    def transform_logits(self, transform: Callable[[Tensor], Tensor]) -> None:
        """Before its raw log-probs are taken. Its logits processors would come after that."""
        compute = self.model.compute_logits
        self.model.compute_logits = lambda *given, **more: transform(compute(*given, **more))

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The cache wakes last, so that the load's temporaries can have its memory."""
        if self._stream is None:  # a CPU packs experts' weights only while they have no kernel
            for module in self.model.modules():
                if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                    module.quant_method.moe_kernel = None
        with self._on_its_stream():
            self._wake("weights")
            self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
            self._wake("kv_cache")
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept keys and values of the weights before this update.")

    def sleep(self) -> None:
        if self._sleeps:
            with self._on_its_stream():
                self._llm.sleep(level=2)  # the weights are dropped, as the next load replaces them
            gpu_memory.set_unmapped(*_unmapped())

    def run(
        self, prompts: Sequence[list[int]], settings: Sequence[dict[str, Any]], streams: bool
    ) -> Iterator[tuple[int, Any]]:
        """Each prompt's number with its new tokens: as they come if it `streams`, or at its end."""
        from vllm.sampling_params import RequestOutputKind

        engine = self._llm.llm_engine
        kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
        for number, (prompt, own) in enumerate(zip(prompts, settings, strict=True)):
            parameters = self._vllm.SamplingParams(output_kind=kind, **own)
            engine.add_request(
                str(number), {"type": "token", "prompt_token_ids": prompt}, parameters
            )
        with self._on_its_stream():
            while engine.has_unfinished_requests():
                for output in engine.step():
                    yield int(output.request_id), output.outputs[0]

    def stop(self, number: int) -> None:
        self._llm.llm_engine.abort_request([str(number)])

    @contextmanager
    def _on_its_stream(self) -> Iterator[None]:
        """vLLM cannot work on CUDA's default stream, and DeepSpeed counts on being there."""
        if self._stream is None:
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()

    def _wake(self, tag: str) -> None:
        if self._sleeps and self._llm.llm_engine.is_sleeping():
            torch.cuda.empty_cache()
            self._llm.wake_up([tag])
            gpu_memory.set_unmapped(*_unmapped())


def allow_sleep_on_a_shared_gpu(worker: Any) -> None:
    """Once it is asleep, vLLM asserts that the whole card has no less free memory than before.

    Another process on the card can make that false, and vLLM would not record that it sleeps.
    """
    sleep = worker.sleep

    def tolerant(level: int) -> None:
        try:
            sleep(level=level)
        except AssertionError as error:
            if "Memory usage increased" not in str(error):
                raise

    worker.sleep = tolerant


def _saved(config: Any, parent: Path) -> str:
    """vLLM finds its compiled code by the model's path, so equal configs get one folder."""
    folder = parent / hashlib.sha256(config.to_json_string().encode()).hexdigest()[:16]
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        config.save_pretrained(Path(scratch, "new"))
        with suppress(OSError):  # another run or rank has put it there
            Path(scratch, "new").rename(folder)
    return str(folder)


def _unmapped() -> tuple[int, int]:
    """The reserved and the allocated bytes that vLLM has given back behind torch's allocator."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    mapped = {address for address, data in allocator.pointer_to_data.items() if not data.is_asleep}
    pools = (pool for entries in allocator.allocator_and_pools.values() for pool, _ in entries)
    gone = [part for pool in pools for part in pool.snapshot() if part["address"] not in mapped]
    return sum(part["total_size"] for part in gone), sum(part["allocated_size"] for part in gone)
