"""Convolutions. A chain of them stays flattened and sharded in L1, and one that is too large runs in parts."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from operator import attrgetter
from typing import Any

import numpy as np

from tico.ir import Builder, Value, ops
from tico.lowering.fusion.activation import ACTIVATED
from tico.lowering.rules.activation import activate, fused_activation
from tico.lowering.rules.spatial.parts import by_images, by_lines, live_taps, most_images, most_lines, trimmed
from tico.lowering.rules.spatial.windows import Padding, image_for, pad_image, pick_rows, taps, unrolled, window_of
from tico.lowering.select.lowerer import Lowerer, Sizes
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.calls.conv import widest_kernel
from tico.program.sharding import BLOCK, BUDGET, HEIGHT, Window
from tico.program.specs import DEVICE, DRAM, ROW_MAJOR, TILE_SIZE, Memory, Spec, TtnnObject, unary
from tico.program.steps import DeviceTensor

DEPTHWISE = (ops.DEPTHWISE_CONV_2D, ACTIVATED[ops.DEPTHWISE_CONV_2D])
CONVOLUTIONS = (ops.CONV_2D, ACTIVATED[ops.CONV_2D], *DEPTHWISE)
_MOST_DENSE_WEIGHTS = 1 << 26
_MOST_UNROLLED_BYTES = 1 << 29
_TOO_LARGE = "the convolution's window does not fit in L1"
_can_be_sliced = attrgetter("convolution_can_be_sliced")


def _filters(tt: Lowerer, weight: Value) -> Value:
    """The weight as [O, KH, KW, C / groups]."""
    return tt.g.transpose(weight, (3, 1, 2, 0)) if tt.node.op in DEPTHWISE else weight


def _kernel(weight: Value) -> tuple[int, ...]:
    return weight.static_shape[1:3]


@lowers(*CONVOLUTIONS, layout=ROW_MAJOR, sharded=True)
def conv2d(
    tt: Lowerer, x: Value, weight: Value, bias: Value, *, activation: str, **geometry: Any
) -> DeviceTensor | Value:
    refuse_unless(weight.data is not None and bias.data is not None, "ttnn.conv2d prepares its weights on the host")
    window = window_of(tt, x, _kernel(weight), **geometry)
    if window.image[0] > 1 and all(tensor.layout is ROW_MAJOR for tensor in tt.held(x)):
        window = replace(window, is_row_major=True)
    filters = _filters(tt, weight)
    groups = x.static_shape[3] // filters.static_shape[3]
    dtype = tt.format(x)
    # Grouped filters are few and sensitive, so they are never block floats.
    filter_format = tt.formats.of_weight(tt.node) if groups == 1 and not tt.is_wide else dtype
    if filter_format.is_block_float:
        window = replace(window, filter_format=filter_format)
    plan = _plan_in_l1(window, tt.bytes_in_l1())
    is_in_l1 = any(tensor.memory is not DRAM for tensor in tt.held(x))
    if groups == 1 and _is_patches(window) and not (plan and is_in_l1 and window.is_pointwise):
        return _linear(tt.g, _patches(tt.g, x, window), filters, bias, activation)
    if window.image[2] == window.result[2] == window.kernel[1] == 1 < window.result[1]:
        return _as_one_line(tt, x, weight, bias)
    # ttnn makes room in its index tables for 15 lines of the result in every 32 pixels.
    is_narrow = window.result[2] <= 2 and window.result[0] * window.result[1] > 15
    refuse_unless(window.is_pointwise or not is_narrow, "ttnn.conv2d fails on a result that is 1 or 2 pixels wide")
    dense = math.prod(window.kernel) * window.image[3] * window.result[3]
    refuse_unless(
        groups == 1 or dense <= _MOST_DENSE_WEIGHTS, "ttnn.conv2d would fill the groups up with too many zeros"
    )
    if not plan and not window.convolution_can_be_sliced:
        return _in_parts(tt, x, weight, bias, window)
    need, options = plan or (None, {"shard_layout": _layout(HEIGHT)} if window.has_one_inner_block else {})
    config = TtnnObject("ttnn.Conv2dConfig")(
        # The parameter turns off the approximation, which only here is the default.
        activation=unary("GELU", 0.0) if activation == "GELU" else fused_activation(activation),
        # Otherwise each distinct convolution keeps some of the small L1 region, until that runs out.
        config_tensors_in_dram=True,
        enable_kernel_stride_folding=False,
        weights_dtype=filter_format,
        **options,
    )
    if window.dilation[1] == 1 and 0 < (widest := widest_kernel(window.image[3], dtype, config)) < window.kernel[1]:
        return activate(tt.g, _in_strips(tt, x, weight, bias, window, widest), activation)

    def on_host(value: Value, shape: Sizes) -> DeviceTensor:
        return tt.constant(value, Spec(tuple(shape), dtype, ROW_MAJOR, Memory.HOST))

    oihw = tt.g.transpose(filters, (0, 3, 1, 2))
    (top, bottom), (left, right) = window.padding
    return tt.conv2d(
        input_tensor=image_for(tt, x, window, need),
        weight_tensor=on_host(oihw, oihw.static_shape),
        bias_tensor=on_host(bias, (1, 1, 1, window.result[3])),
        device=DEVICE,
        in_channels=window.image[3],
        out_channels=window.result[3],
        batch_size=window.image[0],
        input_height=window.image[1],
        input_width=window.image[2],
        kernel_size=window.kernel,
        stride=window.stride,
        padding=(top, left) if (top, left) == (bottom, right) else (top, bottom, left, right),
        dilation=window.dilation,
        groups=groups,
        conv_config=config,
        compute_config=tt.formats.compute_of_layer(tt.node, filter_format),
        # Without one, ttnn slices an image in DRAM as finely as it must.
        slice_config=plan and TtnnObject("ttnn.Conv2dL1FullSliceConfig"),
    )


def _in_strips(tt: Lowerer, x: Value, weight: Value, bias: Value, window: Window, widest: int) -> Value:
    """The sum of the convolutions with strips of the kernel, each at most `widest` taps wide."""
    g, op = tt.g, ops.DEPTHWISE_CONV_2D if tt.node.op in DEPTHWISE else ops.CONV_2D
    padded = pad_image(g, x, ((0, 0), window.padding[1]))
    geometry = {"stride": window.stride, "dilation": window.dilation, "padding": (window.padding[0], (0, 0))}
    reach, sums = (window.result[2] - 1) * window.stride[1], []
    for strip in np.array_split(np.arange(window.kernel[1]), math.ceil(window.kernel[1] / widest)):
        first, count = int(strip[0]), len(strip)
        operands = g.narrow(padded, 2, first, reach + count), g.narrow(weight, 2, first, count)
        sums.append(g.op(op, *operands, g.full(bias.shape, 0, bias.dtype) if first else bias, **geometry))
    return reduce(g.add, sums)


def _as_one_line(tt: Lowerer, x: Value, weight: Value, bias: Value) -> Value:
    """An image that is one pixel wide has the same elements as one that is one pixel high."""
    swapped = {name: tt.node.attrs[name][::-1] for name in ("stride", "dilation", "padding")}
    return tt.g.clone_with(tt.node, *(tt.g.transpose(y, (0, 2, 1, 3)) for y in (x, weight)), bias, **swapped)


def _layout(scheme: str) -> TtnnObject:
    return TtnnObject(f"ttnn.TensorMemoryLayout.{scheme}")


def _plan_in_l1(window: Window, beside: int = 0) -> tuple[int, dict[str, Any]] | None:
    """The bytes needed and the options, with the tallest blocks that fit, if possible `beside` other tensors."""
    # ttnn can slice a single image that does not fit, which is better than a scheme that does not suit it.
    may_use_blocks = window.image[0] > 1 and not window.has_one_inner_block
    for scheme in dict.fromkeys((window.scheme, BLOCK) if may_use_blocks else (window.scheme,)):
        _, (rows, _) = window.shards(scheme)
        lower = [] if window.is_pointwise else [size for size in (256, 128, 64, TILE_SIZE) if size < rows]
        needs = {
            block_rows: window.tensor_bytes(scheme) + buffers
            for block_rows in (rows, *lower)
            if window.fits(scheme, buffers := window.buffer_bytes(scheme, block_rows))
        }
        if needs:
            block_rows = max(needs, key=lambda size: (needs[size] + beside <= BUDGET, size))
            options: dict[str, Any] = {"shard_layout": _layout(scheme), "reshard_if_not_optimal": True}
            if block_rows < rows:
                options["act_block_h_override"] = block_rows
            return needs[block_rows], options
    return None


def _in_parts(tt: Lowerer, x: Value, weight: Value, bias: Value, window: Window) -> Value:
    """A convolution that is too large for ttnn to slice."""
    if (live := live_taps(window)) != [range(size) for size in window.kernel]:
        for axis, kept in enumerate(live, 1):
            weight = tt.g.narrow(weight, axis, kept[0], len(kept))
        image, changes = trimmed(tt.g, x, window)
        return tt.g.clone_with(tt.node, image, weight, bias, **changes)
    if window.image[0] > 1:
        in_l1, sliced = most_images(window, _plan_in_l1), most_images(window, _can_be_sliced)
        # Large weights leave room for few images. ttnn then spreads the channels over more cores than a plan does.
        count = in_l1 if 4 * in_l1 >= sliced else sliced
        refuse_unless(count or _lines_at_a_time(window.with_images(1)), _TOO_LARGE)
        return by_images(tt, window, count or 1)
    count = _lines_at_a_time(window)
    refuse_unless(count, _TOO_LARGE)
    return by_lines(tt, window, count)


def _lines_at_a_time(window: Window) -> int:
    """0 where the bands would overlap by more than they hold."""
    count = most_lines(window, _can_be_sliced)
    return count if count * window.stride[0] >= window.reach[0] else 0


def _is_patches(window: Window) -> bool:
    """Whether the windows lie side by side, which makes the convolution a plain matrix product."""
    return window.kernel == window.stride and window.dilation == (1, 1) and not any(map(any, window.padding))


def _patches(g: Builder, x: Value, window: Window) -> Value:
    (batch, lines, columns, _), (down, across), channels = window.result, window.kernel, window.image[3]
    whole = g.slice(x, (0, 0, 0, 0), (batch, lines * down, columns * across, channels))
    if down > 1:
        whole = g.transpose(g.reshape(whole, (batch * lines, down, columns, across * channels)), (0, 2, 1, 3))
    return g.reshape(whole, (batch * lines * columns, down * across * channels))


def _linear(g: Builder, rows: Value, filters: Value, bias: Value, activation: str) -> Value:
    op = ops.FULLY_CONNECTED if activation in ops.ACTIVATIONS else ACTIVATED[ops.FULLY_CONNECTED]
    return g.op(op, rows, g.reshape(filters, (filters.shape[0], -1)), bias, activation=activation)


@lowers(*CONVOLUTIONS)
def conv_by_matmul(tt: Lowerer, x: Value, weight: Value, bias: Value, *, activation: str, **geometry: Any) -> Value:
    """For weights that are computed on the device, and whatever else ttnn.conv2d cannot take."""
    g, window = tt.g, window_of(tt, x, _kernel(weight), **geometry)
    outputs, count = window.result[3], math.prod(window.kernel)
    if not _can_be_unrolled(window):
        if window.image[0] > 1:
            return by_images(tt, window, most_images(window, _can_be_unrolled) or 1)
        if lines := most_lines(window, _can_be_unrolled):
            return by_lines(tt, window, lines)
    if tt.node.op in DEPTHWISE and outputs == window.image[3]:
        products = g.mul(taps(g, x, window), g.reshape(weight, (count, 1, outputs)))
        return activate(g, g.add(g.reduce(ops.SUM, products, [0]), bias), activation)
    filters = _filters(tt, weight)
    depth = filters.static_shape[3]
    groups = window.image[3] // depth
    if groups == 1 and _is_patches(window):
        return _linear(g, _patches(g, x, window), filters, bias, activation)
    rows = unrolled(g, x, window, groups)
    if groups == 1:
        return _linear(g, rows, filters, bias, activation)
    sums = g.matmul(rows, g.reshape(filters, (groups, -1, count * depth)), adjoint_rhs=True)
    return activate(g, g.add(g.reshape(g.transpose(sums, (1, 0, 2)), (-1, outputs)), bias), activation)


def _can_be_unrolled(window: Window) -> bool:
    pixel_bytes = max(window.image[3], TILE_SIZE) * window.itemsize
    return math.prod((*window.kernel, *window.result[:3], pixel_bytes)) <= _MOST_UNROLLED_BYTES


@composes(ops.TRANSPOSE_CONV)
def transposed(
    g: Builder, x: Value, weight: Value, bias: Value, *, stride: Sizes, padding: Padding, activation: str
) -> Value:
    """One ordinary convolution computes every phase of the stride as channels, so no zeros are multiplied."""
    outputs, *kernel, channels = weight.static_shape
    reach = [math.ceil(size / step) for size, step in zip(kernel, stride)]
    filters = pad_image(g, weight, tuple((0, n * step - size) for n, step, size in zip(reach, stride, kernel)))
    # For each phase and output channel, the taps that reach it, last first.
    places = np.arange(int(filters.numel) // channels).reshape(outputs, reach[0], stride[0], reach[1], stride[1])
    places = places[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3)
    filters = g.reshape(pick_rows(g, filters, channels, places), (-1, *reach, channels))
    biases = g.reshape(g.broadcast_to(bias, (math.prod(stride), outputs)), (-1,))

    ends = [
        (n - 1) * step + size - after for n, step, size, (_, after) in zip(x.static_shape[1:], stride, kernel, padding)
    ]
    around = tuple(
        (n - 1, max(math.ceil(end / step) - size, 0))
        for n, end, step, size in zip(reach, ends, stride, x.static_shape[1:])
    )
    phases = g.op(ops.CONV_2D, x, filters, biases, padding=around, activation=activation)
    batch, lines, columns, _ = phases.static_shape
    woven = g.transpose(g.reshape(phases, (batch * lines, columns, stride[0], -1)), (0, 2, 1, 3))
    full = g.reshape(woven, (batch, lines * stride[0], columns * stride[1], outputs))
    (top, _), (left, _) = padding
    return g.slice(full, (0, top, left, 0), (batch, ends[0] - top, ends[1] - left, outputs))


@lowers(ops.CONV_3D, sharded=True)
def conv3d(
    tt: Lowerer,
    x: Value,
    weight: Value,
    bias: Value,
    *,
    stride: Sizes,
    dilation: Sizes,
    padding: Padding,
    activation: str,
) -> Value:
    """The frames that a window covers go side by side as channels, and the result's frames are the batch."""
    g, frames = tt.g, tt.result.static_shape[1]
    batch, _, height, width, channels = x.static_shape
    depth, *kernel, _, outputs = weight.static_shape
    padded = g.pad(g.reshape(x, (batch, -1, height * width, channels)), ((0, 0), padding[0], (0, 0), (0, 0)))
    stacked = g.concat([g.narrow(padded, 1, tap * dilation[0], frames, stride[0]) for tap in range(depth)], 3)
    images = g.reshape(stacked, (batch * frames, height, width, depth * channels))
    filters = g.reshape(g.transpose(weight, (4, 1, 2, 0, 3)), (outputs, *kernel, depth * channels))
    geometry = {"stride": stride[1:], "dilation": dilation[1:], "padding": padding[1:]}
    return g.op(ops.CONV_2D, images, filters, bias, activation=activation, **geometry)
