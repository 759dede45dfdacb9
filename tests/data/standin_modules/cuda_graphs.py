"""CUDA graphs for PyTorch's CPU build, by the rules in PyTorch's notes on CUDA semantics.

A replay repeats the captured operators on the same memory, and runs none of the Python around them.
A capture changes no tensor and may not wait for the device, and a graph keeps no input alive.
"""

from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CAPTURING = []
TO_HOST = (torch.Tensor.cpu, torch.Tensor.tolist, torch.Tensor.numpy)
REFUSAL = "CUDA error: operation not permitted when stream is capturing"
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _waits(operator, args):
    if operator is torch.ops.aten.index.Tensor:  # Only a mask leaves the size unknown.
        return any(each.dtype == torch.bool for each in _tensors(args[1]))
    names = ("aten::item", "aten::is_nonzero")
    return operator.name() in names or bool(_WAITING & set(operator.tags))


class _Address:
    def __init__(self, tensor):
        self._storage, self._dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps, self._pool, self.changed = [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args):
            raise RuntimeError(REFUSAL)
        names = [each.name for each in operator._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for argument in operator._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.changed += [(x, x.clone()) for x in _tensors(given.get(argument.name))]
        call = tree_map_only(torch.Tensor, _Address, (args, kwargs))
        result = operator(*args, **kwargs)
        inputs = {each.untyped_storage().data_ptr() for each in _tensors((args, kwargs))}
        made = [None if x.untyped_storage().data_ptr() in inputs else x for x in _tensors(result)]
        self._pool += [made, args if "lift_fresh" in operator.name() else ()]
        self._steps.append((operator, call, [x if x is None else _Address(x) for x in made]))
        return result

    def replay(self):
        with torch.inference_mode():
            for operator, call, made in self._steps:
                args, kwargs = tree_map_only(_Address, _Address.tensor, call)
                for place, values in zip(made, _tensors(operator(*args, **kwargs)), strict=True):
                    if place:
                        place.tensor().copy_(values)


@contextmanager
def capturing(graph, stream=None, pool=None):
    CAPTURING.append(graph)
    try:
        # The compiler's CPU kernels would not be seen here, so the operators run in their place.
        with torch.compiler.set_stance("force_eager"), graph:
            yield
    finally:
        CAPTURING.pop()
        with torch.inference_mode():
            while graph.changed:
                tensor, before = graph.changed.pop()
                tensor.copy_(before)
