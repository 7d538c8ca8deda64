"""A model's weights one at a time, for a model that would not fit in memory as a whole."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from grpo_frontier.worker.model.nf4_experts import is_plain_stack
from grpo_frontier.worker.model.source import ModelSource, optional_file
from grpo_frontier.worker.runtime.machine import trim_heap

aten = torch.ops.aten

_BLANKS = (aten.empty, aten.zeros)
_DRAWS = (aten.normal_, aten.uniform_)


@dataclass(frozen=True)
class LazyWeight:
    """transformers takes it for a tensor in a file, which it reads as `weight[...]`."""

    make: Callable[[], Tensor]

    def read(self) -> Tensor:
        trim_heap()  # or the holes left by the weights before it would add up to the whole model
        return self.make()

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    def is_floating_point(self) -> bool:
        """Asked of each tensor in a checkpoint that is already quantised."""
        return self.read().is_floating_point()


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
    # Its threads would read every weight ahead, and would draw from one random stream at once.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    empty = empty_model(make)
    options = {"config": empty.config, "dtype": empty.dtype, "output_loading_info": True} | options
    with torch.random.fork_rng(devices=[]):
        model, report = type(empty).from_pretrained(None, state_dict=weights, **options)
    return model, report


def stored_weights(source: ModelSource) -> dict[str, LazyWeight]:
    """By the checkpoint's own keys. No map outlives a read: its pages would count as resident."""
    weights: dict[str, LazyWeight] = {}
    for file in weight_files(source):
        if file.endswith(".safetensors"):
            opened = safe_open(file, "pt", backend="pread")
            keys, read = opened.keys(), opened.get_tensor
        else:
            keys, read = list(load_state_dict(file)), partial(_unpickled, file)
        weights |= {key: LazyWeight(partial(read, key)) for key in keys}
    return weights


def random_weights(make: Callable[[], Any]) -> dict[str, LazyWeight]:
    """Those that `make` draws, bit for bit. It leaves the random stream where `make` does."""

    def without_memory(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_matrix = isinstance(module, nn.Linear | nn.Embedding | Conv1D) and name == "weight"
        is_large = is_matrix or is_plain_stack(module, weight)
        is_new = not hasattr(module, name) and weight.data_ptr() == recorder.blank
        return nn.Parameter(weight.to("meta")) if is_large and is_new else None

    hook = register_module_parameter_registration_hook(without_memory)  # type: ignore[arg-type]
    with hook, _NothingIsMeta(), _Recorder() as recorder:
        model = make()
    return {
        key: LazyWeight(partial(recorder.values, tensor))
        for key, tensor in model.state_dict().items()
        if key not in model.all_tied_weights_keys  # transformers ties these again as it loads
    }


def weight_files(source: ModelSource) -> list[str]:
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


class _NothingIsMeta(TorchFunctionMode):
    """Some of torch's initialisers, such as `trunc_normal_`, would skip a tensor without memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if func == Tensor.is_meta.__get__ else func(*args, **kwargs or {})  # type: ignore[attr-defined]


class _Recorder(TorchDispatchMode):
    """Notes each in-place operation on a tensor without memory, and the random state before it."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[Any, list[tuple[Tensor, Callable[[Tensor], None]]]] = defaultdict(list)
        self.blank: int | None = None  # the address of a tensor that has only just been allocated

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        if not (func._schema.is_mutable and getattr(args[0], "is_meta", False)):
            result = func(*tree_map_only(Tensor, self.values, args), **kwargs)
            self.blank = result.data_ptr() if func.overloadpacket in _BLANKS else None
            return result
        target, rest = args[0], tree_map_only(Tensor, self.values, args[1:])

        def step(whole: Tensor) -> None:
            func(_part(whole, target), *rest, **kwargs)

        storage = target.untyped_storage()
        size = storage.nbytes() // target.itemsize
        redraws = func.overloadpacket in _DRAWS and target.numel() == size
        if redraws:  # so what came before need not be replayed
            self._steps[storage].clear()
        self._steps[storage].append((torch.get_rng_state(), step))
        # The stream must move on. Such a draw takes one random number a value, as bytes do faster.
        if redraws and size % 16 == 0 and target.is_contiguous():
            torch.empty(size, dtype=torch.uint8).random_()
        elif torch.Tag.nondeterministic_seeded in func.tags:
            step(torch.empty(size, dtype=target.dtype))
        return target

    def values(self, weight: Tensor) -> Tensor:
        """If it has no memory, they are made again by what was done to it."""
        if not weight.is_meta:
            return weight
        made = torch.zeros(weight.untyped_storage().nbytes() // weight.itemsize, dtype=weight.dtype)
        with torch.random.fork_rng(devices=[]):
            for state, step in self._steps[weight.untyped_storage()]:
                torch.set_rng_state(state)
                step(made)
        return _part(made, weight)


def _part(whole: Tensor, like: Tensor) -> Tensor:
    return whole.as_strided(like.shape, like.stride(), like.storage_offset())
