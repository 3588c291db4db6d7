"""From torch's symbolic integers to dimensions."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch.export import ExportedProgram

from tico.export.registry import Unsupported, require
from tico.ir import Dim, Value
from tico.ir.dims import ceildiv, floordiv, maximum, minimum, product, surely_at_most, symbol

DATA_DEPENDENT = "a shape or a Python number here depends on the values in a tensor"


def _power(base: Dim, exponent: Dim) -> Dim:
    require(exponent >= 0, "a dynamic size has a negative exponent")
    return product([base] * int(exponent))


_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *dims: reduce(maximum, dims),
    "Min": lambda *dims: reduce(minimum, dims),
    "CeilDiv": ceildiv,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
}


def _truncated(numerator: Dim, denominator: Dim) -> Dim:
    require(denominator == 1 or surely_at_most(0, numerator), "a dynamic size is rounded that may be negative")
    return numerator // denominator


_ROUNDINGS = {"FloorToInt": floordiv, "CeilToInt": ceildiv, "TruncToInt": _truncated}
_LARGEST_DENOMINATOR = 1 << 16


class Symbols:
    def __init__(self, program: ExportedProgram) -> None:
        self._ranges = program.range_constraints
        self._known: dict[Any, Dim] = {}
        self._counted: dict[Any, Dim] = {}
        """For torch's unbacked symbols, whose numbers come from tensors."""
        self.floats: dict[Any, Value] = {}

    def declare(self, size: int | torch.SymInt) -> Dim:
        """A dimension of an input. Only these bring new symbols."""
        if isinstance(size, int):
            return size
        for free in size.node.expr.free_symbols - self._known.keys():
            reach = self._ranges.get(free) or size.node.shape_env.var_to_range[free]
            # torch traces as if no size were 0 or 1, and lets 1 through when the program runs.
            low = 1 if reach.lower <= 2 else int(reach.lower)
            high = int(reach.upper) if reach.upper < 2**31 else None
            self._known[free] = symbol(f"s{len(self._known)}", low, high)
        return self.dim(size)

    def is_new(self, expr: Any) -> bool:
        """Whether it is an unbacked symbol that stands for nothing yet."""
        return expr.is_Symbol and expr not in self._known and expr not in self._counted

    def bind(self, unbacked: Any, dim: Dim) -> None:
        self._counted[unbacked] = dim

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is bound inside a branch or a loop means nothing outside."""
        outer = self._counted, self.floats
        self._counted, self.floats = dict(self._counted), {}
        try:
            yield
        finally:
            self._counted, self.floats = outer

    def can_express(self, size: torch.SymInt) -> bool:
        return not any(map(self.is_new, size.node.expr.free_symbols))

    def dim(self, size: int | torch.SymInt) -> Dim:
        return size if isinstance(size, int) else self.expression(size.node.expr)

    def expression(self, expr: Any) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr in self._known or expr in self._counted:
            return self._known[expr] if expr in self._known else self._counted[expr]
        if any(map(self.is_new, expr.free_symbols)):
            raise Unsupported(DATA_DEPENDENT)
        if type(expr).__name__ in _ROUNDINGS:
            return _ROUNDINGS[type(expr).__name__](*self._fraction(expr.args[0], outermost=True))
        if type(expr).__name__ not in _FUNCTIONS:
            raise Unsupported(f"the dynamic size {expr} is not integer arithmetic")
        return _FUNCTIONS[type(expr).__name__](*map(self.expression, expr.args))

    def knows(self, expr: Any) -> bool:
        return expr.free_symbols <= self._known.keys()

    def _fraction(self, expr: Any, *, outermost: bool = False) -> tuple[Dim, Dim]:
        """A float as numerator and denominator, where floats compute it so that it rounds to the same integer."""
        kind = type(expr).__name__
        if kind == "ToFloat":
            return self.expression(expr.args[0]), 1
        if kind == "IntTrueDiv" and outermost:
            return self.expression(expr.args[0]), self.expression(expr.args[1])
        if kind == "Mul":
            numerators, denominators = zip(*map(self._fraction, expr.args))
            return product(numerators), product(denominators)
        if expr.is_Number and float(expr).as_integer_ratio()[1] <= _LARGEST_DENOMINATOR:
            return float(expr).as_integer_ratio()
        raise Unsupported(f"a dynamic size is computed from {expr}, which integers cannot reproduce")
