"""The tables of converters and decompositions, and the Builder that a converter gets."""

from collections.abc import Callable, Collection
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import fx

from tico.errors import ExportError
from tico.ir import Builder, DType, Type

aten = torch.ops.aten

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[Any, Callable[..., Any]] = {}
ATEN_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
"""For operators that have no converter. These take precedence over torch's own."""


class Unsupported(ExportError):
    """A converter cannot give what PyTorch gives for these arguments. The message says why."""


class Refusals(ExportError):
    """All that the importer has refused: `nodes` has each node of the program, with the reason."""

    def __init__(self, listing: str, nodes: Collection[tuple[fx.Node, str]] = ()) -> None:
        super().__init__(listing)
        self.nodes = nodes

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Refusals, self.args  # nodes cannot be pickled


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType.from_torch(dtype)
    except ValueError:
        raise Unsupported(f"Circle has no arithmetic in {dtype}") from None


class Converting(Builder):
    """The Builder that a converter gets. It knows the call that is being converted."""

    call: fx.Node
    results: list[Type | None]
    """What PyTorch gives for it. The converter's results are checked against these."""
    _wanted: tuple[fx.Node | None, Collection[Any]] = (None, ())

    @property
    def result(self) -> Type:
        assert self.results[0] is not None
        return self.results[0]

    def wanted(self, index: int) -> bool:
        """Whether anything reads this one of several results. A converter may give None for the others."""
        if self._wanted[0] is not self.call:
            self._wanted = (
                self.call,
                {user.args[1] for user in self.call.users if user.target is getitem and user.users},
            )
        return index in self._wanted[1]


def _registers(table: dict[Any, Callable[..., Any]], operators: tuple[Any, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for operator in operators:
            is_packet = isinstance(operator, torch._ops.OpOverloadPacket)
            overloads = [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
            table.update(dict.fromkeys(overloads, function))
        return function

    return register


def converts(*operators: Any) -> Callable[[Function], Function]:
    """Register a converter. It gets a Builder and then every argument of the operator's schema, defaults too.

    Tensors are Values, dtypes are DTypes, and symbolic integers are dimensions.
    """
    return _registers(CONVERTERS, operators)


def decomposes(*operators: Any) -> Callable[[Function], Function]:
    """Register a function that computes an operator from other torch operators."""
    return _registers(ATEN_DECOMPOSITIONS, operators)
