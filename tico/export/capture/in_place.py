"""When an operator that writes in place can be swapped for the one that returns a new tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from tico.export.registry import aten
from tico.passes.core.editing import arguments
from tico.support.arguments import as_tuple


class NeedsSecondTrace(Exception):
    """Only torch's second trace is sure to get this program right."""


def _parameters(operator: Any) -> list[Any]:
    return [(str(one.type), one.default_value, one.kwarg_only and one.name) for one in operator._schema.arguments]


@cache
def out_of_place(operator: Any) -> Callable[..., Tensor]:
    """A function that returns what `operator` would leave in its first argument."""
    name = operator.overloadpacket.__name__
    written = [place for place, one in enumerate(operator._schema.arguments) if one.is_write]
    if operator.namespace != "aten" or not name.endswith("_") or written != [0]:
        raise NeedsSecondTrace(f"{operator} writes to more than its first argument")
    if torch.Tag.inplace_view in operator.tags:
        raise NeedsSecondTrace(f"{operator} changes a tensor's shape")
    packet = getattr(aten, name.replace("__i", "__") if name.startswith("__i") else name[:-1], None)
    # Overloads are matched by parameters, since names mislead: pow_.Scalar is pow.Tensor_Scalar, not pow.Scalar.
    for twin in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if _parameters(twin) == _parameters(operator):
            return lambda x, *args, **kwargs: _as_dtype(twin(x, *args, **kwargs), x.dtype)
    raise NeedsSecondTrace(f"{operator} has no twin")


def _as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else aten._to_copy.default(x, dtype=dtype)


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether it is a dropout that drops nothing. That returns its operand in PyTorch, but a copy in a trace."""
    if node.target is not aten.dropout.default:
        return False
    _, probability, training = arguments(node)
    return not training or probability == 0


def _may_overlap(fake: Any) -> bool:
    """Whether two elements may be one in memory, as after `expand` or `unfold`."""
    sizes, strides = ([n if isinstance(n, int) else n.node.hint for n in row] for row in (fake.shape, fake.stride()))
    if None in (*sizes, *strides):  # a size depends on the values in a tensor
        return True
    reach = 0
    for stride, size in sorted(zip(strides, sizes)):
        if size > 1 and stride <= reach:
            return True
        reach += max(size - 1, 0) * stride
    return False


class InPlaceWrites:
    """Visits a graph in order, and raises NeedsSecondTrace if a write shows anywhere but in its own result.

    Two nodes share memory where their fake tensors share a storage. Only an idle dropout hides that it does.
    """

    def __init__(self) -> None:
        self._holders: dict[Hashable, list[fx.Node]] = defaultdict(list)
        self._outside: set[Hashable] = set()
        self._stale: set[fx.Node] = set()
        self._really: dict[Hashable, Hashable] = {}

    def _storages(self, node: fx.Node) -> set[Hashable]:
        parts = as_tuple(node.meta.get("val"))
        if any(isinstance(part, Tensor) and part.layout is not torch.strided for part in parts):
            raise NeedsSecondTrace(f"{node} is sparse, and has no storage")
        seeming = (part.untyped_storage()._cdata for part in parts if isinstance(part, Tensor))
        return {self._really.get(storage, storage) for storage in seeming}

    def visit(self, node: fx.Node, writes: bool) -> None:
        if not self._stale.isdisjoint(node.all_input_nodes):
            raise NeedsSecondTrace(f"{node} reads memory that was written through another tensor")
        if is_idle_dropout(node):
            self._really.update(zip(self._storages(node), self._storages(node.all_input_nodes[0]), strict=True))
        storages = self._storages(node)
        if node.op == "placeholder":
            self._outside |= storages
        elif isinstance(node.target, torch._ops.HigherOrderOperator):  # its results may be views of its operands
            self._outside.update(storages, *map(self._storages, (*node.all_input_nodes, *node.users)))
        if writes:
            target = node.args[0]
            if not isinstance(target, fx.Node) or len(storages) != 1 or storages != self._storages(target):
                raise NeedsSecondTrace(f"the fake tensors do not say what {node} writes to")
            if storages <= self._outside:
                raise NeedsSecondTrace(f"{node} changes an input, a buffer or a constant")
            if _may_overlap(target.meta["val"]):
                raise NeedsSecondTrace(f"{node} writes to a view that overlaps itself")
            self._stale.update(self._holders.pop(*storages))
        for storage in storages:
            self._holders[storage].append(node)
