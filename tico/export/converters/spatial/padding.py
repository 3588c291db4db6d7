"""Padding that repeats the tensor: reflect, replicate and circular."""

from collections.abc import Callable

from tico.export.converters.spatial.images import Pairs, crop, on_last_axes, positive
from tico.export.registry import CONVERTERS, Converting, aten, converts, require
from tico.ir import Dim, Value, ops


def _pairs(x: Value, amounts: list[Dim]) -> Pairs:
    """PyTorch lists the last axis first."""
    return on_last_axes(x, list(zip(amounts[::2], amounts[1::2]))[::-1])


@converts(aten.reflection_pad1d.default, aten.reflection_pad2d.default, aten.reflection_pad3d.default)
def reflect(g: Converting, x: Value, amounts: list[Dim]) -> Value:
    pairs = _pairs(x, amounts)
    if any(pair != (0, 0) for pair in positive(pairs)):
        x = g.op(ops.MIRROR_PAD, x, padding=positive(pairs))
    return crop(g, x, pairs)


def _repeated_edge(g: Converting, x: Value, axis: int, place: Dim, times: Dim) -> Value:
    edge = g.narrow(x, axis, place, 1)
    multiples = tuple(times if i == axis else 1 for i in range(x.rank))
    return edge if times == 1 else g.op(ops.TILE, edge, multiples=multiples)


@converts(aten.replication_pad1d.default, aten.replication_pad2d.default, aten.replication_pad3d.default)
def replicate(g: Converting, x: Value, amounts: list[Dim]) -> Value:
    pairs = _pairs(x, amounts)
    for axis, (before, after) in enumerate(positive(pairs)):
        if (before, after) != (0, 0):
            head, tail = _repeated_edge(g, x, axis, 0, before), _repeated_edge(g, x, axis, x.shape[axis] - 1, after)
            x = g.concat([head, x, tail], axis)
    return crop(g, x, pairs)


@converts(aten._pad_circular.default)
def circular(g: Converting, x: Value, amounts: list[Dim]) -> Value:
    """Unlike the other modes, it crops first."""
    pairs = _pairs(x, amounts)
    x = crop(g, x, pairs)
    for axis, (before, after) in enumerate(positive(pairs)):
        if (before, after) != (0, 0):
            x = g.concat([g.narrow(x, axis, x.shape[axis] - before, before), x, g.narrow(x, axis, 0, after)], axis)
    return x


_MODES: dict[str, Callable[[Converting, Value, list[Dim]], Value]] = {
    "reflect": reflect,
    "replicate": replicate,
    "circular": circular,
}


@converts(aten.pad.default)
def pad(g: Converting, x: Value, amounts: list[Dim], mode: str, value: float | None) -> Value:
    if mode == "constant":
        return CONVERTERS[aten.constant_pad_nd.default](g, x, amounts, 0 if value is None else value)
    require(mode in _MODES and not value, f"the padding mode {mode} with the value {value} is not supported")
    return _MODES[mode](g, x, amounts)
