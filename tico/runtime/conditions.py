"""Finding dynamic sizes that meet a file's conditions."""

from collections.abc import Callable, Iterable, Sequence

from tico.circle.expressions import Expressions
from tico.ir import Dim, Entry
from tico.ir.dims import Symbol, substitute

Sizes = dict[str, int]

_REACH = 1024


def near(size: int, symbols: Iterable[Symbol]) -> Sizes:
    return {symbol.name: max(symbol.low, min(size, symbol.high or size)) for symbol in symbols}


def hold(conditions: Sequence[Dim], sizes: Sizes) -> bool:
    try:
        return all(substitute(condition, sizes) >= 0 for condition in reversed(conditions))
    except ZeroDivisionError:
        return False


def mended(entry: Entry, sizes: Sizes, instead_of: Callable[[int], Sequence[int]]) -> Sizes:
    """For each condition that fails, the first other size that mends it, for one of its dimensions or for all.

    It stops at a condition that none mends.
    """
    expressions = Expressions()
    # Mending each dimension by itself often mends the conditions that tie several together.
    conditions = sorted(entry.conditions, key=lambda condition: len(expressions.check(condition).symbols))
    for count, condition in enumerate(conditions, 1):
        if hold([condition], sizes):
            continue
        symbols = sorted(expressions.check(condition).symbols, key=str)
        groups = [*([symbol] for symbol in symbols), symbols][: 1 if len(symbols) == 1 else None]
        rounds = zip(*(instead_of(sizes[group[0].name]) for group in groups if group))
        tries = (sizes | near(size, group) for others in rounds for size, group in zip(others, groups))
        found = next((one for one in tries if hold(conditions[:count], one)), None)
        if found is None:
            break
        sizes = found
    return sizes


def nearest_that_work(entry: Entry, sizes: Sizes) -> list[Sizes]:
    """The next smaller sizes and the next larger ones that meet the conditions, as far as they are found."""
    smaller = mended(entry, sizes, lambda size: range(size - 1, size - 1 - _REACH, -1))
    larger = mended(entry, sizes, lambda size: range(size + 1, size + 1 + _REACH))
    return [found for found in (smaller, larger) if hold(entry.conditions, found)]
