"""`torch.cond` and `torch.while_loop` as IF and WHILE.

Only real tensors without counts cross into their Graphs. So a complex tensor crosses as its two parts, a number as a
tensor, and a selection padded, beside its count.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, fx

from tico.export.converters.complex_numbers.pairs import Complex, is_complex, real_parts
from tico.export.registry import require
from tico.export.sizes.binding import bind_number, range_of
from tico.export.sizes.counts import Counting, counts_in
from tico.export.sizes.rules import without_counts
from tico.export.symbols import Symbols
from tico.ir import Builder, Dim, DType, Shape, Value, ops
from tico.ir.control import Build, branch, loop

Convert = Callable[[Counting, fx.GraphModule, Sequence[Any]], Sequence[Any]]
"""Converts a nested graph with that Builder, given what stands for its placeholders. It returns its outputs."""

_DIFFERENT = "its branches give shapes that differ without a bound; pad both to one shape"
_RELATIONS = {
    "==": ops.EQUAL,
    "!=": ops.NOT_EQUAL,
    "<": ops.LESS,
    "<=": ops.LESS_EQUAL,
    ">": ops.GREATER,
    ">=": ops.GREATER_EQUAL,
}
_CONNECTIVES = {"And": ops.LOGICAL_AND, "Or": ops.LOGICAL_OR}


def as_flag(g: Builder, test: Any, symbols: Symbols) -> Value:
    """A test of numbers, as torch's sympy expression has it, as a boolean tensor."""
    kind = type(test).__name__
    if test.is_Relational and symbols.floats.keys() & test.args:
        require(all(side in symbols.floats or side.is_Number for side in test.args), "it tests arithmetic on .item()")
        return g.binary(_RELATIONS[test.rel_op], *(symbols.floats.get(side) or float(side) for side in test.args))
    if test.is_Relational:
        return g.op(_RELATIONS[test.rel_op], *(g.constant(symbols.expression(side), DType.INT64) for side in test.args))
    if kind in _CONNECTIVES:
        return reduce(partial(g.op, _CONNECTIVES[kind]), (as_flag(g, part, symbols) for part in test.args))
    if kind == "Not":
        return g.op(ops.LOGICAL_NOT, as_flag(g, test.args[0], symbols))
    require(kind in ("BooleanTrue", "BooleanFalse"), f"its condition {test} is no comparison of numbers")
    return g.constant(bool(test), DType.BOOL)


def _padded(g: Counting, item: Value | Complex, shape: Shape | None = None) -> list[Value]:
    parts = real_parts(item)
    shape = tuple(map(g.upper, parts[0].shape)) if shape is None else shape
    return [g.pad(x, [(0, new - old) for old, new in zip(x.shape, shape)]) for x in parts]


def _trimmed(g: Counting, tensors: Sequence[Value], shape: Shape) -> Value | Complex:
    parts = [g.slice(x, [0] * x.rank, shape) for x in tensors]
    return Complex(*parts) if parts[1:] else parts[0]


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Value | Complex)


def _shape_of(item: Value | Complex) -> Shape:
    return real_parts(item)[0].shape


class _Crossing:
    """The operands of one call. The first `carried` change from step to step."""

    def __init__(self, g: Counting, symbols: Symbols, convert: Convert, items: Sequence[Any], carried: int = 0) -> None:
        self._g, self._symbols, self._convert, self._items, self._carried = g, symbols, convert, items, carried
        self.carried = self.leaving(g, items[:carried])
        sizes = (_shape_of(x) if _is_tensor(x) else x for at, x in enumerate(items) if _is_tensor(x) or at >= carried)
        self._counts = list(dict.fromkeys(counts_in(tuple(sizes))))
        self.shared = self.leaving(g, list(filter(_is_tensor, items[carried:])))
        self.shared += [g.count_of(each).value for each in self._counts]

    @staticmethod
    def leaving(g: Counting, items: Sequence[Any]) -> list[Value]:
        parts = (_padded(g, item) if _is_tensor(item) else [g.constant(item, DType.INT64)] for item in items)
        return [x for part in parts for x in part]

    def arriving(self, g: Counting, tensors: Sequence[Value], fakes: Sequence[Any]) -> list[Any]:
        """What stands for the first operands, of which torch has `fakes`."""
        given, arrived = iter(tensors), list[Any]()
        for place, (item, fake) in enumerate(zip(self._items, fakes)):
            if _is_tensor(item):
                item = _trimmed(g, [next(given) for _ in real_parts(item)], _shape_of(item))
            elif place < self._carried:
                bind_number(g, self._symbols, fake, next(given))
                item = self._symbols.dim(fake)
            arrived.append(item)
        return arrived

    def build(self, module: fx.GraphModule, finish: Callable[[Counting, Sequence[Any]], list[Value]]) -> Build:
        def build(outer: Builder, *given: Value) -> list[Value]:
            g = Counting(outer.source, self._g)
            for each, value in zip(self._counts[::-1], given[::-1]):
                g.counts[each] = self._g.count_of(each)._replace(value=value)
            with self._symbols.scope():
                fakes = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
                outputs = finish(g, self._convert(g, module, self.arriving(g, given, fakes)))
            nodes, outputs = without_counts(g, outputs)
            outer.nodes += nodes
            return outputs

        return build


def _new_sizes(symbols: Symbols, fakes: Sequence[Any]) -> dict[Any, tuple[int, int | None, torch.SymInt]]:
    """torch has a new symbol where the branches give different numbers or sizes. For each: the result and its axis."""
    found: dict[Any, tuple[int, int | None, torch.SymInt]] = {}
    for place, fake in enumerate(fakes):
        for axis, size in enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]:
            if isinstance(size, torch.SymInt) and symbols.is_new(size.node.expr):
                found.setdefault(size.node.expr, (place, axis, size))
    return found


def cond(
    g: Counting,
    symbols: Symbols,
    convert: Convert,
    predicate: Any,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Any,
) -> list[Any]:
    fakes = g.call.meta["val"]
    crossing, new = _Crossing(g, symbols, convert, operands), _new_sizes(symbols, fakes)
    tensors = [place for place, fake in enumerate(fakes) if isinstance(fake, Tensor)]

    def bound(size: Any) -> Dim:
        if not isinstance(size, torch.SymInt) or size.node.expr not in new:
            return g.upper(symbols.dim(size))
        require((high := range_of(size, size.node.expr)[1]) is not None, _DIFFERENT)
        return high or 0

    shapes = {place: tuple(map(bound, fakes[place].shape)) for place in tensors}

    def finish(inner: Counting, outputs: Sequence[Any]) -> list[Value]:
        sizes = [outputs[at] if axis is None else _shape_of(outputs[at])[axis] for at, axis, _ in new.values()]
        padded = (x for place in tensors for x in _padded(inner, outputs[place], shapes[place]))
        return [*crossing.leaving(inner, sizes), *padded]

    flag = g.cast(predicate, DType.BOOL) if isinstance(predicate, Value) else g.constant(predicate, DType.BOOL)
    sides = (crossing.build(module, finish) for module in (then, otherwise))
    made = iter(branch(g, g.reshape(flag, ()), crossing.shared, *sides))
    for unbacked, (_, axis, size) in new.items():
        low, high = range_of(size, unbacked)
        symbols.bind(unbacked, g.counted(next(made), high, low if axis is None else 0, is_read=axis is None))
    results = [symbols.dim(fake) if isinstance(fake, torch.SymInt) else fake for fake in fakes]
    for place in tensors:
        parts = [next(made) for _ in range(1 + is_complex(fakes[place]))]
        results[place] = _trimmed(g, parts, tuple(map(symbols.dim, fakes[place].shape)))
    return results


def while_loop(
    g: Counting,
    symbols: Symbols,
    convert: Convert,
    condition: fx.GraphModule,
    body: fx.GraphModule,
    carried: Any,
    shared: Any,
) -> list[Any]:
    crossing, fakes = _Crossing(g, symbols, convert, [*carried, *shared], len(carried)), g.call.meta["val"]

    def as_test(inner: Counting, outputs: Sequence[Any]) -> list[Value]:
        return [inner.reshape(x, ()) if isinstance(x, Value) else inner.constant(x, DType.BOOL) for x in outputs]

    graphs = crossing.build(condition, as_test), crossing.build(body, crossing.leaving)
    return crossing.arriving(g, loop(g, crossing.carried, crossing.shared, *graphs), fakes)


CONTROL: dict[str, Callable[..., list[Any]]] = {"cond": cond, "while_loop": while_loop}
"""By the name of torch's operator."""
