"""OpInfo entries and their samples, as calls that a module can make."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree

DTYPES = (torch.float32, torch.int64, torch.bool)


@cache
def entries():
    """By name, as in "div.floor_rounding"."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {entry.full_name: entry for entry in op_db}


def copied(tensors):
    """A file's inputs are values: they have no strides, and share no memory."""
    return [x.clone(memory_format=torch.contiguous_format) if x.layout is torch.strided else x.clone() for x in tensors]


@dataclass
class Call:
    """One sample. Its tensors become inputs of the model, so that nothing is computed at export."""

    entry: Any
    number: int
    leaves: list
    spec: Any

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def arguments(self, tensors):
        """Takes as many from the iterator `tensors` as it needs."""
        leaves = [next(tensors) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.spec)

    def __call__(self, tensors):
        args, kwargs = self.arguments(tensors)
        return pytree.tree_leaves(self.entry.op(*args, **kwargs))

    def __str__(self):
        shown = (f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x for x in self.leaves)
        return f"sample {self.number} {pytree.tree_unflatten(list(shown), self.spec)}"


class Calls(torch.nn.Module):
    """Many samples in one module, since an export costs much more than a sample."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.eval()

    def inputs(self):
        return copied(x for call in self.calls for x in call.tensors)

    def forward(self, *tensors):
        remaining = iter(tensors)
        return [call(remaining) for call in self.calls]


def calls_of(entry, dtype):
    """The samples that PyTorch itself can run on this machine."""
    torch.manual_seed(0)
    calls = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, sample in enumerate(entry.sample_inputs("cpu", dtype, set_seed=False)):
            leaves, spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs), _is_size)
            call = Call(entry, number, [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves], spec)
            try:
                call(iter(copied(call.tensors)))
            except (RuntimeError, AssertionError, ValueError):
                continue
            calls.append(call)
    return calls


def _is_size(item):
    return isinstance(item, torch.Size)
