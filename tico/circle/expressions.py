"""Holding dynamic sizes to the limits. A few products of sums would otherwise take for ever to multiply out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tico.circle.limits import within
from tico.ir import Dim, GraphError, Sym
from tico.ir.dims import Apply, Symbol

INT64 = range(-(2**63), 2**63)


class Extent(NamedTuple):
    terms: int = 1
    factors: int = 1
    """A shared part counts wherever it occurs, since that is how it is hashed, printed and computed."""
    depth: int = 0
    symbols: frozenset[Symbol] = frozenset()


class Expressions:
    def __init__(self) -> None:
        self._measured: dict[int, tuple[Sym, Extent]] = {}  # keyed by id(), since hashing may take long

    def check(self, dim: Dim) -> Extent:
        if not isinstance(dim, Sym):
            return Extent()
        if id(dim) not in self._measured:
            self._measured[id(dim)] = dim, self._measure(dim)
        return self._measured[id(dim)][1]

    def _measure(self, dim: Sym) -> Extent:
        within("terms", len(dim.terms))
        factors, depth, symbols = 0, 0, set()
        for atoms, coefficient in dim.terms:
            if coefficient not in INT64:
                raise GraphError("a dynamic size has a number beyond int64")
            within("terms", len(atoms))
            factors += 1 + len(atoms)
            for atom in atoms:
                if not isinstance(atom, Apply):
                    symbols.add(atom)
                    continue
                for part in map(self.check, (atom.left, atom.right)):
                    factors, depth = factors + part.factors, max(depth, part.depth + 1)
                    symbols |= part.symbols
        within("factors", factors)
        within("depth", depth)
        return Extent(len(dim.terms), factors, depth, frozenset(symbols))

    def check_product(self, dims: Iterable[Any], limit: str = "product") -> None:
        """Check a product of dimensions before it is multiplied out. `limit` names the limit on its terms."""
        terms, factors = 1, 0
        for dim in dims:
            if isinstance(dim, Sym):
                part = self.check(dim)
                terms, factors = terms * part.terms, factors * part.terms + part.factors * terms
                within(limit, terms)
                within("factors", factors)
