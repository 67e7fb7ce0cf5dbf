"""A stand-in for a GPU: tensors that say they are on `meta`, and keep their values on the CPU.

As on a card, they refuse to mix with tensors of the CPU, or to become arrays.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

CARD, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=CARD)
        self.held = held
        return self

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"OnCard({self.held})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _run(function, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    there = any(isinstance(each, OnCard) for each in tensors)
    target = kwargs.get("device") or (CARD if there else CPU)
    if not there and target != CARD:
        return function(*args, **kwargs)
    if function.overloadpacket in INDEXING and isinstance(args[0], OnCard):
        tensors = [args[0], *(each for each in args[2:] if isinstance(each, torch.Tensor))]
    if function is aten.copy_.default:
        target = args[0].device
    elif there and any(each.ndim and not isinstance(each, OnCard) for each in tensors):
        raise RuntimeError(f"{function} mixes devices")
    if kwargs.get("generator"):
        raise RuntimeError(f"{function} has a generator of the CPU")
    inner, options = tree_map_only(OnCard, lambda each: each.held, (args, kwargs))
    result = function(*inner, **options | ({"device": CPU} if "device" in kwargs else {}))
    if target != CARD:
        return result
    result = tree_map_only(torch.Tensor, OnCard, result)
    return return_and_correct_aliasing(function, args, kwargs, result) if there else result


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These would drop their values before any operation sees them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnCard):
            return torch.tensor(args[1], dtype=args[0].dtype).to(CARD)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == CARD:
            return function(*args, **kwargs | {"device": None}).to(CARD)
        if function is torch.Tensor.__setitem__ and isinstance(args[2], int | float):
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype).to(args[0].device)
        return function(*args, **kwargs)


@contextmanager
def card():
    with _Constructors(), _Operations():
        yield
