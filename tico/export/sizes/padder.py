"""Taking the counts out of a Graph's shapes.

A tensor whose size is a count gets the count's bound as its size. Its true elements come first along that axis, and
the rest is *padding*, which may hold anything. `rules` keeps padding out of every true element.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from tico.export.registry import Unsupported
from tico.export.sizes.counts import Count, Counting, counts_in, is_counted
from tico.ir import Dim, DType, DynamicDimension, GraphError, Node, Op, Shape, Value, ops
from tico.ir.dims import Symbol, maximum
from tico.support.arguments import as_tuple

RULES: dict[Op, Callable[..., Any]] = {}
"""A rule has the operator's signature after the Padder. Its operands are the old Values, and its results padded."""

UNEQUAL = "two tensors that have to be equally long are not"


class NotPaddable(Unsupported):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


def _mentions(node: Node) -> tuple[Any, ...]:
    return *(x.shape for x in (*node.inputs, *node.outputs)), *node.attrs.values()


class Padder(Counting):
    def __init__(self, old: Counting) -> None:
        super().__init__(old.source, old)
        self._old = old
        self._new: dict[Value, Value] = {}
        self.current: Node

    def count_of(self, count: Symbol) -> Count:
        found = self._old.count_of(count)
        return found._replace(value=self.of(found.value))

    # What rules use

    def of(self, x: Value) -> Value:
        return self._new.get(x, x)

    def uppers(self, shape: Iterable[Dim]) -> Shape:
        return tuple(map(self.upper, shape))

    def size(self, dim: Dim) -> Value:
        return self.constant(dim, DType.INT32)

    def fit(self, x: Value, shape: Shape, value: Any = 0) -> Value:
        """A padded tensor with less or more padding."""
        grown = self.pad(x, [(0, maximum(new - old, 0)) for old, new in zip(x.shape, shape)], value)
        return self.slice(grown, [0] * x.rank, shape)

    def aligned(self, x: Value, shape: Shape, fill: Any = None, axes: Iterable[int] | None = None) -> Value:
        """`x` padded like a tensor of `shape`, to which it broadcasts. `fill` goes into the padding of `axes`."""
        own = tuple(old if old == 1 else new for old, new in zip(x.shape, shape[len(shape) - x.rank :]))
        for old, new in zip(x.shape, own):
            if is_counted((old, new)):
                self.check_equal(old, new, UNEQUAL)
        uppers = [self.upper(new) if is_counted((old, new)) else old for old, new in zip(x.shape, own)]
        result = self.fit(self.of(x), tuple(uppers))
        return result if fill is None else self.filled(result, own, fill, axes)

    def is_true(self, shape: Shape, axis: int) -> Value:
        """Booleans that broadcast to a padded tensor, and are false in the padding of that axis."""
        flags = self.less(self.iota(self.upper(shape[axis])), self.size(shape[axis]))
        return self.reshape(flags, (flags.numel, *[1] * (len(shape) - 1 - axis % len(shape))))

    def filled(self, padded: Value, shape: Shape, fill: Any, axes: Iterable[int] | None = None) -> Value:
        chosen = range(len(shape)) if axes is None else axes
        masks = [self.is_true(shape, axis) for axis in chosen if is_counted(shape[axis])]
        return self.select(reduce(partial(self.op, ops.LOGICAL_AND), masks), padded, fill) if masks else padded

    def take(self, padded: Value, places: Value, axis: int) -> Value:
        """A gather in which the places that make padding may be out of range."""
        return self.gather(padded, self.clamp(places, 0, padded.shape[axis] - 1), axis)

    # The pass

    def _live(self, results: Sequence[Value]) -> list[Node]:
        needed, live = {*results, *(check.holds for check in self._old.checks)}, []

        def need_counts(item: Any) -> None:
            needed.update(self._old.counts[each].value for each in counts_in(item) if each in self._old.counts)

        for node in reversed(self._old.nodes):
            if not needed.isdisjoint(node.outputs):
                live.append(node)
                needed.update(node.inputs)
                need_counts(_mentions(node))
        return live[::-1]

    def _pad(self, node: Node) -> Sequence[Value]:
        self.current, self.source = node, node.source
        if not is_counted(_mentions(node)):
            made = self.node(node.op, *map(self.of, node.inputs), **node.attrs).outputs
            for old, new in zip(node.outputs, made):
                new.origin = old.origin
            return made
        if node.op not in RULES:
            raise Unsupported("it takes no size that depends on the values in a tensor; select after it, not before")
        made = as_tuple(RULES[node.op](self, *node.inputs, **node.attrs))
        for old, new in zip(node.outputs, made, strict=True):
            is_own = old.origin and not is_counted(old.shape) and new.node and new.origin is None
            new.origin = old.origin if is_own and new.shape == old.shape else new.origin
        return [self.fit(new, self.uppers(old.shape)) for old, new in zip(node.outputs, made)]

    def _checked(self, x: Value) -> Value:
        for holds, complaint, source in (*self._old.checks, *self.checks):
            self.source = source
            x = self.op(ops.CHECK, x, self.of(holds), complaint=f"At {self.source}, {complaint}.")
        return x

    def _trimmed(self, old: Value, new: Value) -> Value:
        axes = tuple(axis for axis, dim in enumerate(old.shape) if is_counted(dim))
        if not axes or old.node is None:
            return new
        self.source = old.node.source
        sizes = [self.reshape(self.size(dim if is_counted(dim) else -1), (1,)) for dim in old.shape]
        return self.op(ops.TRIM, new, self.concat(sizes, 0), axes=axes)

    def run(self, results: Sequence[Value]) -> list[Value]:
        """What stands for `results`. The checks hang on the first, and a result with a count gets its true shape."""
        for node in self._live(results):
            try:
                self._new.update(zip(node.outputs, self._pad(node)))
            except (Unsupported, DynamicDimension, GraphError) as refusal:
                raise NotPaddable(node, str(refusal)) from refusal
        padded = list(map(self.of, results))
        if (first := next((place for place, x in enumerate(padded) if 0 not in x.shape), None)) is not None:
            padded[first] = self._checked(padded[first])
        for node in self._old.nodes:
            for x in node.inputs:
                x.uses.pop(node, None)
        return list(map(self._trimmed, results, padded))
