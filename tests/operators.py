"""Watching the operators that code dispatches, for what they would cost on a GPU."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def reads_back(operation, args):
    """Whether the host needs a value, or a shape, from a tensor."""
    if operation is torch.ops.aten.index.Tensor:  # its shape depends on values only for masks
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}
    )


class NoHostSync(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not reads_back(operation, args), operation
        assert operation is not torch.ops.aten.lift_fresh.default, "a copy from the host"
        return operation(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    """Counts those that compute or allocate: all but the ones that return a view of an input."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        inputs = {x.untyped_storage() for x in args if isinstance(x, torch.Tensor)}
        outputs = result if isinstance(result, (list, tuple)) else [result]
        is_view = all(
            isinstance(x, torch.Tensor) and x.untyped_storage() in inputs for x in outputs
        )
        if operation._schema.is_mutable or not is_view:
            self.counts[str(operation)] += 1
        return result


class Syncs(TorchDispatchMode):
    """Lists the reads of values that come from `on_device`, which a GPU would have to wait for."""

    def __init__(self, on_device):
        super().__init__()
        self.found = []
        self._storages = {tensor.untyped_storage() for tensor in on_device}

    def holds(self, tensor):
        parts = tensor._values() if tensor.is_sparse else tensor
        return parts.untyped_storage() in self._storages

    def place(self, tensor):
        """A copy of a host's tensor that counts as being on the device."""
        copy = tensor.clone()
        self._storages.add(copy.untyped_storage())
        return copy

    def fetch(self, tensor):
        """In place of `Tensor.cpu`."""
        if self.holds(tensor):
            self.found.append("cpu")
        copy = tensor.clone()
        self._storages.discard(copy.untyped_storage())
        return copy

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if any(map(self.holds, _tensors((args, kwargs)))):
            if reads_back(operation, args):
                self.found.append(str(operation))
            made = (x._values() if x.is_sparse else x for x in _tensors(result))
            self._storages |= {tensor.untyped_storage() for tensor in made}
        return result


def _tensors(nested):
    return [x for x in torch.utils._pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]
