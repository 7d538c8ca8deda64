"""Tensors with a shape and no memory, whose every allocation goes into a trace.

They are ordinary CPU tensors, laid over one read-only mapping of zeros, and no kernel is ever run
on them. torch's own fake tensors would not do: they cannot be on a GPU that is not there, they take
several times as long, and they would leave the host's small tensors, by which the trainer chooses
its batches, without values. Here those stay real, and the device `cpu:1` stands for the GPU.
"""

import mmap
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from grpo_frontier.errors import first_line
from grpo_frontier.spec.prediction import GRADIENTS, HEAD, RUNTIME, CannotPredict
from grpo_frontier.worker.predict import operators
from grpo_frontier.worker.predict.trace import MAIN_STREAM, Block, Kind, Trace
from grpo_frontier.worker.predict.work import CALL, Operation

HOST, GPU = torch.device("cpu"), torch.device("cpu", 1)
aten = torch.ops.aten

_SPAN = 2**40  # of addresses; more than any one tensor takes
_PAGE = 4096  # a host tensor below this is real, and is not counted
_CALL = Operation(CALL)


class Form(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


@dataclass(frozen=True)
class _Operator:
    is_view: bool
    is_composite: bool  # autograd takes these apart, but not in inference mode
    is_empty: bool  # it leaves its result unset
    may_grow: bool  # its result's size does not follow from its inputs'
    written: tuple[tuple[int, str], ...] | None  # in place: the arguments that it returns
    packed: Callable[[list[Any]], Any]  # otherwise: from a list of its results to what it returns


class FakeTensors(TorchDispatchMode):
    """Inside, a new tensor is fake if it is on the GPU, is large, or follows from a fake one."""

    def __init__(self, trace: Trace, vocab: int = 0, workspace: int = 0) -> None:
        """Rows of `vocab` columns are the head's. cuBLAS takes `workspace` bytes a handle."""
        super().__init__()
        self.trace, self.real_below = trace, 2**20  # bytes
        self._vocab, self._workspace = vocab, workspace
        self.weight_shapes: set[tuple[int, ...]] = set()
        self.deterministic = False  # whether a GPU would take the kernels that repeat
        self._first = self._next = _zeros()
        self._blocks: dict[int, Block] = {}  # by address
        self._watched: dict[int, object] = {}
        self._handles: set[tuple[bool, bool]] = set()
        self._last_sum: tuple[int, int] | None = None  # its first term's address, and its own

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would wrap each call to hide it from a compiler that is not in use

    def block_of(self, tensor: Tensor) -> Block | None:
        return self._blocks.get(_address(tensor))

    def label(self, tensor: Tensor, part: str) -> None:
        if block := self.block_of(tensor):
            block.part = part

    def without_memory(self, like: Tensor) -> Tensor:
        """A tensor on the host that the trace does not count."""
        form = _form_of(torch.empty(like.shape, dtype=like.dtype, device="meta"))
        return self._new(form, HOST, is_counted=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, _describe(func)
        if operator.is_composite:
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self.trace.work.add(_CALL)
        if operator.is_view:
            return func(*args, **kwargs)
        tensors = list(_tensors_in((*args, *kwargs.values())))
        device = kwargs.get("device") or (GPU if any(map(_is_on_gpu, tensors)) else HOST)
        if device.type == "meta" or any(tensor.is_meta for tensor in tensors):
            return self._beside_meta(func, args, kwargs, device)
        if device != GPU and not any(map(self._is_fake, tensors)):
            limit = _PAGE if operator.is_empty else self.real_below
            if (tensors and not operator.may_grow) or _forms(func, args, kwargs)[0].nbytes < limit:
                results = self._real(func, args, kwargs, tensors)
                # What would be read into it, as from a file, never is. A fake one holds zeros too.
                return results.zero_() if operator.is_empty else results
        return self._fake(func, operator, args, kwargs, tensors, device)

    def _fake(
        self,
        func: Any,
        operator: _Operator,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        device: torch.device,
    ) -> Any:
        on_gpu, work = device == GPU, self.trace.work
        if func is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        if func is aten._sparse_coo_tensor_with_dims_and_tensors.default:
            return self._sparse(args[2], args[4])
        if func is aten._to_copy.default and hasattr(args[0].untyped_storage(), "values"):
            with self:
                return self._sparse(args[0].shape, func(args[0].untyped_storage().values, **kwargs))
        if operators.is_opened(func, on_gpu):
            if is_fused := on_gpu and operators.is_fused_on_a_gpu(func, args):
                work.add_operator(func, args, inputs, [], on_gpu)
            with self, work.times(not is_fused):
                return func.redispatch(torch.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if on_gpu and func.overloadpacket in operators.PRODUCTS:
            self._take_workspace()

        if operator.written is None:
            forms = _forms(func, args, kwargs)
            made = [self._new(form, device) if isinstance(form, Form) else form for form in forms]
            results = operator.packed(made)
            if func is aten.zeros_like.default and tuple(results.shape) in self.weight_shapes:
                self.label(results, GRADIENTS)  # the start of a gradient's sum
        else:
            own = [args[i] if i < len(args) else kwargs[name] for i, name in operator.written]
            results = own[0] if len(own) == 1 else tuple(own) or None
        new = [*_tensors_in([results])] if operator.written is None else []
        work.add_operator(func, args, inputs, new, on_gpu)
        held = [
            self.trace.allocate(nbytes, on_gpu)
            for nbytes in operators.temporaries(
                func, args, on_gpu, self.block_of, self.deterministic
            )
            if nbytes >= _PAGE
        ]
        for block in held:
            self.trace.free(block)
        if func is aten.add.Tensor and _is_in_backward() and not args[0]._is_view():
            self._last_sum = _address(args[0]), _address(results)
        return results

    def _real(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        results = func(*args, **kwargs)
        for tensor in _tensors_in([results]):
            is_counted = tensor.layout == torch.strided and tensor.nbytes >= _PAGE
            if is_counted and _address(tensor) not in map(_address, inputs):
                self._follow(tensor.untyped_storage(), self.trace.allocate(tensor.nbytes, False))
        return results

    def _beside_meta(self, func: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
        """transformers builds a model on the meta device, and then gives it memory."""
        if "device" in kwargs and device.type != "meta":
            return self._new(_forms(func, args, kwargs)[0], device)
        return func(*args, **kwargs)

    def _new(self, form: Form, device: torch.device, is_counted: bool = True) -> Tensor:
        self._next += 64  # each has an address of its own, by which the trainer tells them apart
        storage = torch._C._construct_storage_from_data_pointer(self._next, device, form.nbytes)
        if is_counted and form.nbytes:
            part = self._part_of(form.shape)
            self._follow(storage, self.trace.allocate(form.nbytes, device == GPU, part))
        return _unset(device, form.dtype).set_(storage, 0, form.shape, form.stride)

    def _part_of(self, shape: tuple[int, ...]) -> str | None:
        """Where the shape tells more than the moment does."""
        if shape in self.weight_shapes and _is_in_backward():
            return GRADIENTS
        return HEAD if len(shape) > 1 and shape[-1] == self._vocab else None

    def _sparse(self, shape: list[int], values: Tensor) -> Tensor:
        """It passes for a dense tensor, and holds only the memory of its values."""
        dense = _form_of(torch.empty(shape, dtype=values.dtype, device="meta"))
        tensor = self._new(dense, values.device, is_counted=False)
        tensor.untyped_storage().values = values  # type: ignore[attr-defined]
        return tensor

    def _follow(self, storage: Any, block: Block) -> None:
        self._blocks[address := storage.data_ptr()] = block
        self._watched[address] = weakref.ref(storage, partial(self._freed, address))

    def _freed(self, address: int, _: object) -> None:
        del self._watched[address]
        block, last_sum, self._last_sum = self._blocks.pop(address), self._last_sum, None
        # Autograd sums gradients in place, except into a view or under a mode such as this.
        if last_sum and last_sum[0] == address:
            total = self._blocks.get(last_sum[1])
            is_last = total and self.trace.events[-1] == (Kind.ALLOCATE, total)
            if total and is_last and total.nbytes == block.nbytes:
                self.trace.take_back_last()
                self._blocks[last_sum[1]] = block
                return
        self.trace.free(block)

    def _take_workspace(self) -> None:
        """The backward pass has a thread, and so a handle, of its own. Graphs have a stream."""
        handle = _is_in_backward(), self.trace.stream == MAIN_STREAM
        if handle not in self._handles:
            self._handles.add(handle)
            self.trace.allocate(self._workspace, True, RUNTIME)

    def _is_fake(self, tensor: Tensor) -> bool:
        return _is_on_gpu(tensor) or 0 <= _address(tensor) - self._first < _SPAN


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.device == GPU


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _address(tensor: Any) -> int:
    is_plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


@cache
def _zeros() -> int:
    """The mapping's address. Being read-only, it needs no memory behind it."""
    global _mapping
    _mapping = mmap.mmap(-1, _SPAN, mmap.MAP_PRIVATE, mmap.PROT_READ)
    with warnings.catch_warnings(action="ignore"):
        return torch.frombuffer(_mapping, dtype=torch.uint8, count=1).data_ptr()


_mapping: mmap.mmap | None = None


class _Wrapper(Tensor):
    """Only a wrapper keeps the index of a CPU device, and its views inherit that."""

    @classmethod
    def __torch_dispatch__(cls, *given: Any, **more: Any) -> Any:
        raise NotImplementedError


@cache
def _seed(device: torch.device, dtype: torch.dtype, in_inference: bool) -> Tensor:
    wrapper = Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=dtype, device=device)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return wrapper.view(0).data


def _unset(device: torch.device, dtype: torch.dtype) -> Tensor:
    return _seed(device, dtype, torch.is_inference_mode_enabled()).data


@cache
def _describe(func: Any) -> _Operator:
    schema, name = func._schema, func.overloadpacket.__name__
    written = None
    if all(result.alias_info for result in schema.returns):
        written = tuple(
            (index, argument.name)
            for result in schema.returns
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info
            and argument.alias_info.before_set == result.alias_info.before_set
        )
    is_composite = torch._C._dispatch_has_kernel(func.name()) and (
        func.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        and not func.has_kernel_for_dispatch_key(DispatchKey.CPU)
    )
    is_list = any(isinstance(result.type, torch.ListType) for result in schema.returns)
    return _Operator(
        is_view=func.is_view
        or torch.Tag.inplace_view in func.tags
        or name in ("_unsafe_view", "set_", "unsafe_split")
        or func.namespace in ("prim", "profiler"),
        is_composite=is_composite,
        is_empty="empty" in name,
        may_grow=name.startswith("new_"),
        written=written,
        packed=tuple if len(schema.returns) > 1 else list if is_list else itemgetter(0),
    )


_known_forms: dict[Any, list[Any]] = {}


def _forms(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The operator's results, by its kernel for the meta device. A model repeats few shapes."""
    named = tuple([(name, _key(value)) for name, value in kwargs.items() if name != "device"])
    key = func, _key(args), named, torch.get_default_dtype()
    if key not in _known_forms:
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        names = {argument.name for argument in func._schema.arguments}
        kwargs |= {k: v for k, v in (("device", "meta"), ("pin_memory", False)) if k in names}
        try:
            results = operators.on_meta(func, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            cause = first_line(error)
            raise CannotPredict(
                f"the operator {func.name()}, whose result's size needs real values ({cause})"
            ) from error
        results = results if isinstance(results, list | tuple) else [results]
        _known_forms[key] = [_form_of(x) if isinstance(x, Tensor) else x for x in results]
    return _known_forms[key]


def _key(value: Any) -> Any:
    kind = type(value)
    if kind in (int, float, bool):
        return value, kind
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_key(item) for item in value])
    return None if kind is torch.Generator else value


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _form_of(tensor: Tensor) -> Form:
    shape, nbytes = tuple(tensor.shape), tensor.untyped_storage().nbytes()
    return Form(shape, tensor.stride(), tensor.dtype, nbytes)
