"""Dimensions: integers, or integer expressions in the sizes of dynamic input dimensions.

A `Sym` is a polynomial in canonical form, so `==` compares structure. `<` and the other orderings go by the
symbols' ranges. Whatever needs the actual number raises `DynamicDimension`, so no example's size is baked in.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NoReturn, Union

from tico.errors import TicoError


class DynamicDimension(TicoError):
    """A fixed number was needed where there is a dynamic dimension."""


@dataclass(frozen=True)
class Symbol:
    """The unknown behind a dynamic dimension, with its inclusive range."""

    name: str
    low: int = 0
    high: int | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Apply:
    """One of `FUNCTIONS` on two dimensions, where that has no polynomial form."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Atom = Symbol | Apply
Monomial = tuple[Atom, ...]


@dataclass(frozen=True)
class Sym:
    """A sum of terms, each a product of atoms with a coefficient. Never a plain constant."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _polynomial((_ordered(a + b), m * n) for a, m in self.terms for b, n in _terms(other))

    def __radd__(self, other: int) -> Dim:
        return self + other

    def __rmul__(self, other: int) -> Dim:
        return self * other

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dim:
        return other - other // self * self

    def __lt__(self, other: Dim) -> bool:
        return _less(self, other)

    def __gt__(self, other: Dim) -> bool:
        return _less(other, self)

    def __le__(self, other: Dim) -> bool:
        return not _less(other, self)

    def __ge__(self, other: Dim) -> bool:
        return not _less(self, other)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __index__(self) -> NoReturn:
        raise DynamicDimension(f"it needs a fixed size, and {self} is dynamic")

    @cached_property
    def _text(self) -> str:
        parts = ["*".join(map(str, atoms if n == 1 and atoms else (n, *atoms))) for atoms, n in self.terms]
        return " + ".join(parts).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self._text


Dim = Union[int, Sym]  # noqa: UP007 (a `|` union cannot be subscripted into other aliases on Python 3.10)
Shape = tuple[Dim, ...]


def symbol(name: str, low: int = 0, high: int | None = None) -> Sym:
    return _atom(Symbol(name, low, high))


def _atom(atom: Atom) -> Sym:
    return Sym((((atom,), 1),))


def _ordered(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=str))


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Sym):
        return dim.terms
    if isinstance(dim, float):
        raise DynamicDimension("it needs a fixed size, to compute a fraction from it")
    return (((), operator.index(dim)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = defaultdict(int)
    for atoms, n in terms:
        sums[atoms] += n
    kept = sorted(((atoms, n) for atoms, n in sums.items() if n), key=lambda term: (-len(term[0]), str(term[0])))
    return Sym(tuple(kept)) if any(atoms for atoms, _ in kept) else sums[()]


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]  # 0 times infinity is 0 here
    return min(corners), max(corners)


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, math.inf if atom.high is None else atom.high
    left, right = bounds(atom.left), bounds(atom.right)
    if atom.function != "floordiv":
        pick = max if atom.function == "max" else min
        return pick(left[0], right[0]), pick(left[1], right[1])
    if right[0] < 0:
        return -math.inf, math.inf
    corners = [x if math.isinf(x) else x // max(y, 1) for x in left for y in right]
    return min(corners), max(corners)


def bounds(dim: Dim) -> tuple[float, float]:
    """A range that holds every value of `dim`."""
    if not isinstance(dim, Sym):
        return dim, dim
    ranges = [reduce(_times, map(_atom_bounds, atoms), (n, n)) for atoms, n in dim.terms]  # type: ignore[arg-type]
    return sum(low for low, _ in ranges), sum(high for _, high in ranges)


def surely_at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for every size. False also where that cannot be shown."""
    return bounds(b - a)[0] >= 0


def _less(a: Dim, b: Dim) -> bool:
    if surely_at_most(a + 1, b):
        return True
    if surely_at_most(b, a):
        return False
    raise DynamicDimension(f"it depends on whether {a} < {b}, which varies with a dynamic dimension")


def maximum(a: Dim, b: Dim) -> Dim:
    if surely_at_most(b, a):
        return a
    return b if surely_at_most(a, b) else _atom(Apply("max", *sorted((a, b), key=str)))


def minimum(a: Dim, b: Dim) -> Dim:
    if surely_at_most(a, b):
        return a
    return b if surely_at_most(b, a) else _atom(Apply("min", *sorted((a, b), key=str)))


def _exact_quotient(a: Dim, b: Sym) -> Dim | None:
    """Long division of polynomials, or None where something remains."""
    lead, coefficient = b.terms[0]
    quotient: Dim = 0
    for _ in range(4 * len(_terms(a))):
        atoms, n = _terms(a)[0]
        if n % coefficient or any(atoms.count(atom) < lead.count(atom) for atom in lead):
            return None
        rest = list(atoms)
        for atom in lead:
            rest.remove(atom)
        step = _polynomial([(tuple(rest), n // coefficient)])
        quotient, a = quotient + step, a - step * b
        if a == 0:
            return quotient
    return None


def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, Sym):
        exact = 0 if a == 0 else _exact_quotient(a, b)
        return _atom(Apply("floordiv", a, b)) if exact is None else exact
    if not isinstance(a, Sym):
        return a // b
    if b < 0:
        return floordiv(-a, -b)
    whole = _polynomial((atoms, n // b) for atoms, n in a.terms if not atoms or n % b == 0)
    rest = a - whole * b
    if not isinstance(rest, Sym):
        return whole
    common = math.gcd(b, *(n for _, n in rest.terms))
    return whole + _atom(Apply("floordiv", _polynomial((atoms, n // common) for atoms, n in rest.terms), b // common))


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "max": maximum, "min": minimum}


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def may_equal(a: Dim, b: Dim) -> bool:
    """False only where the two surely differ. Other pairs are checked again once the sizes are known."""
    return a == b or isinstance(a - b, Sym)


def is_static(item: Any) -> bool:
    """Whether a dimension, or a nest of tuples of them, has no symbol."""
    return all(map(is_static, item)) if isinstance(item, tuple) else not isinstance(item, Sym)


def substitute(item: Any, sizes: Mapping[str, Dim]) -> Any:
    """Replace the symbols in a dimension, or in a nest of tuples. Anything else passes through."""
    if isinstance(item, tuple):
        return tuple(substitute(part, sizes) for part in item)
    if isinstance(item, Symbol):
        return sizes[item.name]
    if isinstance(item, Apply):
        return FUNCTIONS[item.function](substitute(item.left, sizes), substitute(item.right, sizes))
    if isinstance(item, Sym):
        return sum(n * product(substitute(atoms, sizes)) for atoms, n in item.terms)
    return item


def as_linear(dim: Dim) -> tuple[Symbol, int, int] | None:
    """(s, a, b) where `dim` is a*s + b, the only form that an input's dimension takes."""
    if not isinstance(dim, Sym) or len(dim.terms[0][0]) != 1 or any(atoms for atoms, _ in dim.terms[1:]):
        return None
    (atom,), scale = dim.terms[0]
    return (atom, scale, sum(n for _, n in dim.terms[1:])) if isinstance(atom, Symbol) else None
