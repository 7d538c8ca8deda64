"""A model's weights one at a time, for a model that would not fit in memory as a whole."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from grpo_frontier.worker.model.source import ModelSource, optional_file
from grpo_frontier.worker.runtime.machine import trim_heap


@dataclass(frozen=True)
class LazyWeight:
    """transformers takes it for a tensor in a file, which it reads as `weight[...]`."""

    make: Callable[[], Tensor]

    def read(self) -> Tensor:
        trim_heap()  # or the holes left by the weights before it would add up to the whole model
        return self.make()

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def empty_model(make: Callable[[], Any]) -> Any:
    """The model that `make` builds, without memory and without a draw from the random stream."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return make()


def load_lazily(
    make: Callable[[], Any], weights: dict[str, LazyWeight], **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The model that `make` builds, with those weights, and transformers' report of its keys.

    `options` are those of `from_pretrained`.
    """
    empty = empty_model(make)
    options = {"config": empty.config, "dtype": empty.dtype, "output_loading_info": True} | options
    with torch.random.fork_rng(devices=[]):
        model, report = type(empty).from_pretrained(None, state_dict=weights, **options)
    return model, report


def stored_weights(source: ModelSource) -> dict[str, LazyWeight]:
    """By the checkpoint's own keys. No map outlives a read: its pages would count as resident."""
    weights: dict[str, LazyWeight] = {}
    for file in _weight_files(source):
        if file.endswith(".safetensors"):
            opened = safe_open(file, "pt", backend="pread")
            keys, read = opened.keys(), opened.get_tensor
        else:
            keys, read = list(load_state_dict(file)), partial(_unpickled, file)
        weights |= {key: LazyWeight(partial(read, key)) for key in keys}
    return weights


def random_weights(make: Callable[[], nn.Module]) -> dict[str, LazyWeight]:
    """Those that `make` draws, bit for bit. It leaves the random stream where `make` does."""

    def without_memory(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_new = isinstance(module, nn.Linear) and name == "weight" and not hasattr(module, name)
        return nn.Parameter(weight.to("meta")) if is_new else None

    hook = register_module_parameter_registration_hook(without_memory)  # type: ignore[arg-type]
    with hook, _Recorder() as recorder:
        model = make()
    return {
        key: LazyWeight(partial(recorder.replay, tensor) if tensor.is_meta else tensor.detach)
        for key, tensor in model.state_dict().items()
    }


def _weight_files(source: ModelSource) -> list[str]:
    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if file := optional_file(source.base, source.revision, name):
            return [file]
        if index := optional_file(source.base, source.revision, f"{name}.index.json"):
            with open(index, "rb") as stream:
                shards = sorted(set(json.load(stream)["weight_map"].values()))
            return [str(cached_file(source.base, s, revision=source.revision)) for s in shards]
    raise OSError(f"it has no {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}")


def _unpickled(file: str, key: str) -> Tensor:
    return load_state_dict(file)[key].clone()


class _Recorder(TorchDispatchMode):
    """Notes each in-place operation on a tensor without memory, and the random state before it."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[Any, list[tuple[Tensor, Callable[[Tensor], None]]]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (func._schema.is_mutable and getattr(args[0], "is_meta", False)):
            return func(*args, **kwargs)
        target, *rest = args

        def step(whole: Tensor) -> None:
            part = whole.as_strided(target.shape, target.stride(), target.storage_offset())
            func(part, *rest, **kwargs)

        storage = target.untyped_storage()
        self._steps[storage].append((torch.get_rng_state(), step))
        step(torch.empty(storage.nbytes() // target.itemsize, dtype=target.dtype))  # for its draws
        return target

    def replay(self, weight: Tensor) -> Tensor:
        made = torch.empty_like(weight, device="cpu")
        with torch.random.fork_rng(devices=[]):
            for state, step in self._steps[weight.untyped_storage()]:
                torch.set_rng_state(state)
                step(made)
        return made
