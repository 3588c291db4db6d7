"""A *count* is a symbol whose number a tensor holds: the true elements of a mask, or what `.item()` reads."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import count as counter
from typing import Any, NamedTuple

from tico.export.registry import Converting, Unsupported
from tico.export.symbols import DATA_DEPENDENT
from tico.ir import Builder, Dim, DType, Source, Sym, Value, ops
from tico.ir.dims import FUNCTIONS, Apply, Atom, Symbol, bounds, product, surely_at_most, symbol

_UNBOUNDED = (
    "a size here depends on the values in a tensor, and nothing bounds it; say how large it gets, with "
    "torch._check(n <= 100)"
)
LOWEST = -(2**63)
_PREFIX = "u"
_OPERATORS = {"floordiv": ops.FLOOR_DIV, "max": ops.MAXIMUM, "min": ops.MINIMUM}


class Count(NamedTuple):
    value: Value
    """An integer of rank 0."""
    bound: Dim | None
    is_read: bool
    """Whether it is a number from a tensor, which may be anything, and not the size of a selection."""


class Check(NamedTuple):
    holds: Value
    complaint: str
    source: Source


def counts_in(item: Any) -> Iterator[Symbol]:
    """Of a dimension, or of a nest of tuples."""
    if isinstance(item, Symbol) and item.name.startswith(_PREFIX):
        yield item
    parts = (item.left, item.right) if isinstance(item, Apply) else item.terms if isinstance(item, Sym) else item
    for part in parts if isinstance(parts, tuple) else ():
        yield from counts_in(part)


def is_counted(item: Any) -> bool:
    return any(counts_in(item))


def _as_dim(atom: Atom) -> Sym:
    return Sym((((atom,), 1),))


class Counting(Converting):
    """The Builder of one Graph, with the counts that its nodes may use."""

    def __init__(self, source: Source | None = None, outer: "Counting | None" = None) -> None:
        super().__init__(source)
        self.counts: dict[Symbol, Count] = {}
        self.checks: list[Check] = []
        self.known: dict[Any, Any] = {}
        """What has been counted already, so that one mask gives one count."""
        self._numbers: Iterator[int] = outer._numbers if outer else counter()

    def counted(self, value: Value, bound: Dim | None, low: int = 0, *, is_read: bool = False) -> Sym:
        bound = None if bound is None else self.upper(bound)
        high = None if bound is None or bounds(bound)[1] >= 2**31 else int(bounds(bound)[1])
        dim = symbol(f"{_PREFIX}{next(self._numbers)}", low, high)
        self.counts[next(counts_in(dim))] = Count(self.reshape(value, ()), bound, is_read)
        return dim

    def count_of(self, count: Symbol) -> Count:
        if count not in self.counts:  # it belongs to the Graph around a branch or a loop
            raise Unsupported(DATA_DEPENDENT)
        return self.counts[count]

    def check(self, holds: Value, complaint: str) -> None:
        """A call fails unless the boolean is true, as PyTorch's would."""
        self.checks.append(Check(holds, complaint, self.source))

    def check_at_most(self, low: Dim, high: Dim, complaint: str) -> None:
        excess = self._extreme(low - high, is_upper=True)
        if (excess is None or not surely_at_most(excess, 0)) and ("checked", low - high) not in self.known:
            self.known["checked", low - high] = True
            self.check(self.binary(ops.LESS_EQUAL, self.constant(low - high, DType.INT64), 0), complaint)

    def check_equal(self, a: Dim, b: Dim, complaint: str) -> None:
        if a != b and ("equal", key := frozenset((a - b, b - a))) not in self.known:
            self.known["equal", key] = True
            self.check(self.equal(self.constant(a - b, DType.INT32), 0), complaint)

    # A dimension as a tensor

    def constant(self, numbers: Any, dtype: DType) -> Value:
        if not isinstance(numbers, Sym) or not is_counted(numbers):
            return super().constant(numbers, dtype)
        dtypes = {dtype, *(self.count_of(each).value.dtype for each in counts_in(numbers))}
        return self.cast(self._computed(numbers, DType.INT64 if DType.INT64 in dtypes else DType.INT32), dtype)

    def _computed(self, dim: Dim, dtype: DType) -> Value:
        if not isinstance(dim, Sym) or not is_counted(dim):
            return Builder.constant(self, dim, dtype)
        terms = [
            reduce(self.mul, [*(self._factor(atom, dtype) for atom in atoms), self.constant(n, dtype)])
            for atoms, n in dim.terms
        ]
        return reduce(self.add, terms)

    def _factor(self, atom: Atom, dtype: DType) -> Value:
        if not is_counted(atom):
            return self.constant(_as_dim(atom), dtype)
        if isinstance(atom, Symbol):
            return self.cast(self.count_of(atom).value, dtype)
        return self.op(_OPERATORS[atom.function], *map(partial(self._computed, dtype=dtype), (atom.left, atom.right)))

    # The size of the padded tensor

    def upper(self, dim: Dim) -> Dim:
        """The most that `dim` can be, in the dynamic dimensions alone."""
        most = self._extreme(dim, is_upper=True)
        if most is None or surely_at_most(2**31, most):
            raise Unsupported(_UNBOUNDED)
        return most

    def _extreme(self, dim: Dim, is_upper: bool) -> Dim | None:
        if not isinstance(dim, Sym) or not is_counted(dim):
            return dim
        total: Dim = 0
        for atoms, n in dim.terms:
            if len(atoms) > 1 and any(bounds(_as_dim(atom))[0] < 0 for atom in atoms):
                return None
            factors = [self._extreme_of_atom(atom, is_upper == (n > 0)) for atom in atoms]
            if None in factors:
                return None
            total += n * product(factor for factor in factors if factor is not None)
        return total

    def _extreme_of_atom(self, atom: Atom, is_upper: bool) -> Dim | None:
        if not is_counted(atom):
            return _as_dim(atom)
        if isinstance(atom, Symbol):
            return self.count_of(atom).bound if is_upper else None if atom.low == LOWEST else atom.low
        left, right = self._extreme(atom.left, is_upper), self._extreme(atom.right, is_upper)
        if atom.function == "floordiv" and (is_counted(atom.right) or not surely_at_most(1, atom.right)):
            return None
        if left is not None and right is not None:
            return FUNCTIONS[atom.function](left, right)
        # One side is enough to bound a minimum from above, and a maximum from below.
        return (right if left is None else left) if atom.function == ("min" if is_upper else "max") else None
