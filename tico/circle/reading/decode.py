"""From a Circle builtin to Graph nodes. It also reads builtins and options that only other tools write."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from tico.circle.limits import within
from tico.circle.options import OPERAND_ATTRS
from tico.circle.reading.sizes import SizeBuilder
from tico.ir import Dim, DType, GraphError, Op, Value, ops
from tico.ir.dims import ceildiv, is_static, maximum, may_equal, minimum, surely_at_most
from tico.ir.ops.declare import expect, same_shape
from tico.ir.ops.spatial import kernel_of, same_padding
from tico.ir.rewrite import Replacement

Decoder = Callable[..., Replacement]
DECODERS: dict[str, Decoder] = {}

_ON_BOOLEANS = {ops.REDUCE_MAX: ops.REDUCE_ANY, ops.REDUCE_MIN: ops.REDUCE_ALL}


def _decodes(*builtins: str) -> Callable[[Decoder], Decoder]:
    def register(function: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(builtins, function))
        return function

    return register


def _axis(x: Value, axis: Dim, extra: int = 0) -> int:
    """Resolve an axis that may count from the end."""
    if not isinstance(axis, int) or not -x.rank - extra <= axis < x.rank + extra:
        raise GraphError(f"there is no axis {axis} in {x.type}")
    return axis % (x.rank + extra)


_READERS: dict[str, Callable[[SizeBuilder, Value], Any]] = {
    **dict.fromkeys(("start", "limit", "delta", "axis", "k"), SizeBuilder.size),
    "padding": SizeBuilder.pairs,
}
"""How to read the operands that are attributes in the Graph. Those that are not listed are vectors."""


def _plain(op: Op) -> Decoder:
    names = OPERAND_ATTRS.get(op, ())

    def decode(g: SizeBuilder, *inputs: Value, **attrs: Any) -> Replacement:
        if names:
            inputs, given = inputs[: -len(names)], zip(names, inputs[-len(names) :], strict=True)
            attrs.update((name, _READERS.get(name, SizeBuilder.sizes)(g, value)) for name, value in given)
        if "axis" in attrs:
            attrs["axis"] = _axis(inputs[0], attrs["axis"])
        return g.node(op, *inputs, **attrs).outputs

    return decode


def _reduction(op: Op) -> Decoder:
    def decode(g: SizeBuilder, x: Value, axes: Value, *, keep_dims: bool) -> Value:
        chosen = [_axis(x, axis) for axis in g.sizes(axes)]
        if not chosen and not same_shape(x.shape, g.declared[0].shape):  # Samsung TICO's way to say all of them
            chosen = list(range(x.rank))
        result = g.reduce(_ON_BOOLEANS.get(op, op) if x.dtype is DType.BOOL else op, x, chosen, keep_dims)
        return g.full(result.shape, 1, x.dtype) if op is ops.REDUCE_PROD and 0 in x.shape else result

    return decode


def _position(op: Op) -> Decoder:
    return lambda g, x, axis, *, output_type: g.op(op, x, axis=_axis(x, g.size(axis)), dtype=output_type)


def _by_axis(options: dict[str, Any], pattern: str) -> tuple[int, ...]:
    return tuple(options[pattern.format(axis)] for axis in "dhw" if pattern.format(axis) in options)


def _window(x: Value, kernel: Any, options: dict[str, Any]) -> dict[str, Any]:
    stride, dilation = _by_axis(options, "stride_{}"), _by_axis(options, "dilation_{}_factor")
    expect(min(stride + dilation) > 0, "a stride or a dilation is not positive")
    padding = same_padding(x.shape[1:], kernel, stride, dilation or (1, 1))
    window = {"stride": stride, "padding": padding if options["padding"] == "SAME" else ((0, 0),) * len(stride)}
    return {**window, "dilation": dilation} if dilation else window


def _convolution(op: Op) -> Decoder:
    def decode(g: SizeBuilder, x: Value, weight: Value, bias: Value | None = None, **options: Any) -> Value:
        bias = bias or g.full([weight.shape[0 if op is ops.CONV_2D else -1]], 0, x.dtype)
        return g.op(op, x, weight, bias, activation=options["activation"], **_window(x, kernel_of(weight), options))

    return decode


def _pool(op: Op) -> Decoder:
    def decode(g: SizeBuilder, x: Value, **options: Any) -> Value:
        kernel = options["filter_height"], options["filter_width"]
        return g.activate(g.op(op, x, kernel=kernel, **_window(x, kernel, options)), options["activation"])

    return decode


DECODERS.update({name: _plain(op) for name, op in ops.BY_NAME.items() if not op.composite})  # see also `control`
DECODERS.update({op.name: _reduction(op) for op in ops.REDUCTIONS})
DECODERS.update({op.name: _position(op) for op in (ops.ARG_MAX, ops.ARG_MIN)})
DECODERS.update({op.name: _convolution(op) for op in (ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D)})
DECODERS.update({op.name: _pool(op) for op in (ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)})

# Samsung TICO leaves out the casts where PyTorch promotes, and only declares the result.
DECODERS["DIV"] = lambda g, *pair, **attrs: g.op(ops.DIV, *(g.cast(x, g.declared[0].dtype) for x in pair), **attrs)
DECODERS["CAST"] = lambda g, x, **_: g.cast(x, g.declared[0].dtype)
DECODERS["SHAPE"] = lambda g, x, *, out_type: g.cast(g.vector(x.shape), g.declared[0].dtype)
DECODERS["TRANSPOSE"] = lambda g, x, perm: g.transpose(x, [_axis(x, axis) for axis in g.sizes(perm)])
DECODERS["EXPAND_DIMS"] = lambda g, x, axis: g.unsqueeze(x, _axis(x, g.size(axis), extra=1))
DECODERS["SELECT"] = lambda g, c, a, b: g.select(g.reshape(c, c.shape + (1,) * (a.rank - c.rank)), a, b)
DECODERS["FILL"] = lambda g, shape, value: g.broadcast_to(value, g.sizes(shape))
DECODERS["EMBEDDING_LOOKUP"] = lambda g, indices, table: g.gather(table, indices, 0)
DECODERS["SQUARED_DIFFERENCE"] = lambda g, a, b: g.op(ops.SQUARE, g.sub(a, b))
DECODERS["PRELU"] = lambda g, x, slope: g.select(g.less(x, 0), g.mul(x, slope), x)


@_decodes("PACK")
def _pack(g: SizeBuilder, *parts: Value, values_count: int, axis: int) -> Value:
    along = _axis(parts[0], axis, extra=1)
    return g.concat([g.unsqueeze(x, along) for x in parts], along)


@_decodes("GATHER")
def _gather(g: SizeBuilder, x: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    return g.op(ops.GATHER, x, indices, axis=_axis(x, axis), batch_dims=batch_dims)


@_decodes("DYNAMIC_UPDATE_SLICE")
def _update(g: SizeBuilder, x: Value, update: Value, start: Value) -> Value:
    result = g.op(ops.DYNAMIC_UPDATE_SLICE, x, update, start)
    return x if 0 in update.shape else result


@_decodes("QUANTIZE", "DEQUANTIZE")
def _change_of_steps(g: SizeBuilder, x: Value) -> Value:
    """A quantised operand arrives as floats, and the reader rounds a quantised result. Only half floats are left."""
    expect(x.dtype.is_float and g.declared[0].dtype.is_float, "QUANTIZE or DEQUANTIZE has integers without a scale")
    return g.cast(x, g.declared[0].dtype)


@_decodes("RESHAPE")
def _reshape(g: SizeBuilder, x: Value, shape: Value | None = None, *, new_shape: tuple[int, ...]) -> Value:
    sizes = g.sizes(shape) if shape else new_shape
    within("rank", len(sizes), "RESHAPE")
    expect(sizes.count(-1) <= 1, "RESHAPE leaves several sizes open")
    g.expressions.check_product(sizes)
    return g.reshape(x, sizes)


@_decodes("SQUEEZE")
def _squeeze(g: SizeBuilder, x: Value, *, squeeze_dims: tuple[int, ...]) -> Value:
    axes = [_axis(x, axis) for axis in squeeze_dims] or [i for i, dim in enumerate(x.shape) if dim == 1]
    return g.reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in axes])


@_decodes("CONCATENATION")
def _concatenation(g: SizeBuilder, *parts: Value, axis: int, activation: str) -> Value:
    return g.activate(g.concat(parts, _axis(parts[0], axis)), activation)


@_decodes("SLICE")
def _slice(g: SizeBuilder, x: Value, begin: Value, size: Value) -> Value:
    begins = g.sizes(begin)
    if size.data is None and g.known(size) is None and set(begins) == {0}:
        axes = tuple(axis for axis, dim in enumerate(g.declared[0].shape) if not is_static(dim))
        return g.op(ops.TRIM, x, g.cast(size, DType.INT32), axes=axes)
    sizes = tuple(dim - first if n == -1 else n for dim, first, n in zip(x.shape, begins, g.sizes(size), strict=True))
    return g.op(ops.SLICE, x, begin=begins, size=sizes, step=(1,) * x.rank) if x.rank else x


def _bound(index: Dim, dim: Dim) -> Dim:
    """Resolve a slice's bound as Python does. A symbolic bound is taken to be in range already."""
    if not isinstance(index, int):
        return index
    return maximum(index + dim, 0) if index < 0 else minimum(index, dim)


@_decodes("STRIDED_SLICE")
def _strided_slice(g: SizeBuilder, x: Value, *bounds: Value, shrink_axis_mask: int, **options: int) -> Value:
    expect(
        not (options["ellipsis_mask"] or options["new_axis_mask"] or options["offset"]), "its masks are not supported"
    )
    begin: list[Dim] = [0] * x.rank
    size, step = list(x.shape), [1] * x.rank
    for axis, (first, end, stride) in enumerate(zip(*map(g.sizes, bounds), strict=True)):
        expect(stride > 0, "only positive strides are supported")
        first = 0 if options["begin_mask"] >> axis & 1 else _bound(first, x.shape[axis])
        is_placeholder = g.from_samsung and end == 1 and not is_static(g.declared[0].shape[axis])
        end = x.shape[axis] if options["end_mask"] >> axis & 1 or is_placeholder else _bound(end, x.shape[axis])
        count = 1 if shrink_axis_mask >> axis & 1 else ceildiv(end - first, stride)
        begin[axis], size[axis], step[axis] = first, 0 if surely_at_most(count, 0) else count, stride
    kept = [dim for axis, dim in enumerate(size) if not shrink_axis_mask >> axis & 1]
    return g.reshape(g.slice(x, begin, size, step), kept)


def _split(g: SizeBuilder, x: Value, sizes: list[Dim], axis: int) -> list[Value]:
    expect(sizes.count(-1) <= 1, "a split leaves several sizes open")
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    starts: list[Dim] = list(accumulate(sizes, initial=0))
    expect(may_equal(starts[-1], x.shape[axis]), f"the parts of a split do not add up to {x.shape[axis]}")
    return [g.narrow(x, axis, start, size) for start, size in zip(starts, sizes)]


@_decodes("SPLIT")
def _split_evenly(g: SizeBuilder, axis: Value, x: Value, *, num_splits: int) -> list[Value]:
    along, count = _axis(x, g.size(axis)), len(g.declared)
    return _split(g, x, [x.shape[along] // count] * count, along)


@_decodes("SPLIT_V")
def _split_by_sizes(g: SizeBuilder, x: Value, sizes: Value, axis: Value, *, num_splits: int) -> list[Value]:
    return _split(g, x, list(g.sizes(sizes, most=len(g.declared))), _axis(x, g.size(axis)))


@_decodes("UNPACK")
def _unpack(g: SizeBuilder, x: Value, *, num: int, axis: int) -> list[Value]:
    return [g.squeeze(part, axis) for part in _split(g, x, [1] * len(g.declared), _axis(x, axis))]


@_decodes("PAD", "PADV2")
def _pad(g: SizeBuilder, x: Value, padding: Value, value: Value | None = None) -> Value:
    expect(value is None or value.scalar is not None, "its value is not a constant")
    return g.op(ops.PAD, x, padding=g.pairs(padding), value=value.scalar if value else 0)


@_decodes("REVERSE_V2")
def _reverse(g: SizeBuilder, x: Value, axes: Value) -> Value:
    for axis in g.sizes(axes):
        x = g.op(ops.REVERSE_V2, x, axis=_axis(x, axis))
    return x


@_decodes("CUMSUM")
def _cumsum(g: SizeBuilder, x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    expect(not exclusive and not reverse, "exclusive and reverse sums are not supported")
    return g.op(ops.CUMSUM, g.cast(x, g.declared[0].dtype), axis=_axis(x, g.size(axis)))


@_decodes("FULLY_CONNECTED")
def _fully_connected(
    g: SizeBuilder, x: Value, weight: Value, *bias: Value, activation: str, weights_format: int, keep_num_dims: bool
) -> Value:
    expect(weights_format == 0, "shuffled weights are not supported")
    rows = x if keep_num_dims or x.shape[1:] == weight.shape[1:] else g.reshape(x, (-1, weight.shape[1]))
    return g.op(ops.FULLY_CONNECTED, rows, weight, *bias, activation=activation)


@_decodes("TRANSPOSE_CONV")
def _transpose_conv(
    g: SizeBuilder, shape: Value, weight: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    sizes, stride, padding = g.sizes(shape)[1:3], _by_axis(options, "stride_{}"), []
    same = same_padding(sizes, weight.shape[1:3], stride, (1, 1))
    for old, new, taps, step, (before, _) in zip(x.shape[1:3], sizes, weight.shape[1:3], stride, same):
        before = before if options["padding"] == "SAME" else 0
        padding.append((before, (old - 1) * step + taps - new - before))
    bias = bias or g.full(weight.shape[:1], 0, x.dtype)
    attrs = {"stride": stride, "padding": tuple(padding), "activation": options["activation"]}
    return g.op(ops.TRANSPOSE_CONV, x, weight, bias, **attrs)


@_decodes("DEPTH_TO_SPACE")
def _depth_to_space(g: SizeBuilder, x: Value, *, block_size: int) -> Value:
    (n, h, w, c), b = x.shape, block_size
    blocks = g.transpose(g.reshape(x, (n, h, w, b, b, c // (b * b))), (0, 1, 3, 2, 4, 5))
    return g.reshape(blocks, (n, h * b, w * b, c // (b * b)))


@_decodes("SPACE_TO_DEPTH")
def _space_to_depth(g: SizeBuilder, x: Value, *, block_size: int) -> Value:
    (n, h, w, c), b = x.shape, block_size
    blocks = g.transpose(g.reshape(x, (n, h // b, b, w // b, b, c)), (0, 1, 3, 2, 4, 5))
    return g.reshape(blocks, (n, h // b, w // b, c * b * b))


@_decodes("RMS_NORM")
def _rms_norm(g: SizeBuilder, x: Value, weight: Value, *, epsilon: float) -> Value:
    return g.op(ops.RMS_NORM, x, g.broadcast_to(weight, x.shape[-1:]), epsilon=epsilon)


@_decodes("INSTANCE_NORM")
def _instance_norm(g: SizeBuilder, x: Value, weight: Value, bias: Value, *, epsilon: float, activation: str) -> Value:
    expect(x.rank == 4, "only rank 4 is supported")
    planes = g.move_axis(x, -1, 1)
    normal = g.op(ops.LAYER_NORM, g.reshape(planes, (*planes.shape[:2], -1)), epsilon=epsilon)
    return g.activate(g.add(g.mul(g.move_axis(g.reshape(normal, planes.shape), 1, -1), weight), bias), activation)
