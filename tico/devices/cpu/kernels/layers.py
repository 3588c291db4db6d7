"""Linear layers, convolutions and pools, with packed weights where that pays. Images are NCHW here."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context
from tico.devices.cpu.kernels import one_row, onednn
from tico.devices.cpu.weights import dense_copy
from tico.ir import Builder, DType, Node, Op, Type, Value, ops, rewrites
from tico.ir.builder import inverse
from tico.ir.graph import RETURN
from tico.kernels.spatial import convolution_padding, pool_padding
from tico.rewrites.fuse_activations import fuses
from tico.rewrites.match import before_reshapes, either_order

_TO_TORCH, _FROM_TORCH = (0, 3, 1, 2), (0, 2, 3, 1)

# With fewer multiplications than this, a call of oneDNN costs more than it saves.
_LEAST_PRODUCTS = 1_250_000
_LEAST_PRODUCTS_BESIDE_MKL = 1 << 25
"""The same on Intel, where MKL is as fast as oneDNN and only packing and the fused activation save time."""
_LEAST_ROWS = 4
"""A product with fewer rows is limited by reading the weight, and takes about as long as one with this many."""
_MOST_ROWS_WITH_AVX2 = 96
"""With more rows, on one thread, MKL is up to a tenth faster, unless the layer has more outputs than inputs."""
_LEAST_PRODUCTS_A_COPY = 512
_LARGEST_SMALL_IMAGE = 20480


def _typed(*inputs: Value, result: Type, **attrs: Any) -> Type:
    return result


LINEAR = Op("FULLY_CONNECTED", _typed)
CONVOLUTION = Op("CONV_2D", _typed)
MAX_POOL = Op("MAX_POOL_2D", _typed)
"""These three have the names of the operators that they replace, since error messages show the name."""


def _stored(weight: Value) -> tuple[Value, tuple[int, ...]]:
    """The weight as the file stores it, and the permutation of the transpose that other exporters put after it."""
    node = weight.made_by(ops.TRANSPOSE)
    return (node.inputs[0], node.attrs["perm"]) if node else (weight, tuple(range(weight.rank)))


def _activated(g: Builder, result: Value, node: Node) -> Value:
    return g.activate(result, node.attrs.get("activation", "NONE"))


def _packing_pays(x: Value, weights: int) -> bool:
    rows, widens = int(x.numel // x.shape[-1]), weights > int(x.shape[-1]) ** 2
    if rows > _MOST_ROWS_WITH_AVX2 and not widens and not onednn.has_avx512() and torch.get_num_threads() == 1:
        return False
    least = _LEAST_PRODUCTS if onednn.multiplies_faster() else _LEAST_PRODUCTS_BESIDE_MKL
    return max(rows, _LEAST_ROWS) * weights >= least and onednn.is_usable() and not one_row.suits(rows, weights)


@rewrites(ops.FULLY_CONNECTED, ops.BATCH_MATMUL)
def find_linear(g: Builder, node: Node) -> Value | None:
    """Find a float32 product with a constant matrix.

    Before: y = x @ w
    After:  y = linear(x, w, perm=(1, 0))
    """
    x, matrix, *bias = node.inputs
    weight, perm = _stored(matrix)
    if weight.data is None or weight.rank != 2 or x.dtype is not DType.FLOAT32 or node.attrs.get("adjoint_lhs"):
        return None
    if not x.numel or not weight.numel or any(vector.data is None for vector in bias):
        return None
    packs = _packing_pays(x, int(weight.numel))
    perm = perm if node.attrs.get("adjoint_rhs", True) else perm[::-1]
    attrs = {"result": node.output.type, "perm": perm, "packs": packs, "then": onednn.NO_ACTIVATION}
    return _activated(g, g.op(LINEAR, x, weight, *bias, **attrs), node)


def _in_torchs_order(g: Builder, op: Op, node: Node, *constants: Value, **attrs: Any) -> Value:
    result = Type(tuple(node.output.shape[axis] for axis in _TO_TORCH), node.output.dtype)
    image = g.op(op, g.transpose(node.inputs[0], _TO_TORCH), *constants, result=result, **attrs)
    return g.transpose(_activated(g, image, node), _FROM_TORCH)


def _is_whole_model(node: Node) -> bool:
    """Whether its image comes from the caller, and goes back there, with the channels first."""
    before, after = node.inputs[0].made_by(ops.TRANSPOSE), list(node.output.uses)
    if before is None or before.inputs[0].node is not None or len(after) != 1 or after[0].op is not ops.TRANSPOSE:
        return False
    return all(reader.op is RETURN for reader in after[0].output.uses)


def _convolution_style(node: Node, groups: int) -> str:
    """Choose `packed` (oneDNN, channels last) or `plain` (torch's call, as the model itself made it)."""
    (x, weight, _), taps = node.inputs, ops.kernel_of(node.inputs[1])
    products = math.prod(node.output.static_shape[:3]) * int(weight.numel)
    # For small images and 1x1 filters torch has a cheaper kernel. For others it calls oneDNN, and packs every time.
    is_small = x.shape[0] == 1 and int(x.numel) <= _LARGEST_SMALL_IMAGE and min(map(int, taps)) <= 3
    if groups == 1 and (is_small or taps == (1, 1)):
        return "packed" if products >= _LEAST_PRODUCTS else "plain"
    copies = int(x.numel + node.output.numel)
    return "plain" if _is_whole_model(node) and products < _LEAST_PRODUCTS_A_COPY * copies else "packed"


@rewrites(ops.CONV_2D, ops.DEPTHWISE_CONV_2D)
def find_convolution(g: Builder, node: Node) -> Value | None:
    """Make a convolution's transposes to and from NCHW explicit, so that those of neighbours cancel.

    Before: y = conv_2d(x, w, b)
    After:  y = transpose(convolution(transpose(x), w, b))
    """
    x, filters, bias = node.inputs
    weight, perm = _stored(filters)
    if weight.data is None or bias.data is None or x.dtype is not DType.FLOAT32 or not x.numel or not weight.numel:
        return None
    if node.output.shape[2] == 1 and node.attrs["stride"][1] > 1:
        return None  # oneDNN gets this case wrong, and the plain kernel avoids it
    taps = [int(count) for count in ops.kernel_of(filters)]
    if (padding := convolution_padding(node.attrs["padding"], node.attrs["stride"], taps)) is None:
        return g.clone_with(
            node, g.pad(x, [(0, 0), *node.attrs["padding"], (0, 0)]), filters, bias, padding=ops.NO_PADDING
        )
    perm = tuple(perm[axis] for axis in (_TO_TORCH if node.op is ops.CONV_2D else (3, 0, 1, 2)))
    window = (
        padding,
        list(node.attrs["stride"]),
        list(node.attrs["dilation"]),
        x.static_shape[3] // weight.static_shape[perm[1]],
    )
    style = _convolution_style(node, groups=window[3])
    packs = style == "packed" and onednn.is_usable()
    attrs = {"perm": perm, "window": window, "style": style, "packs": packs, "then": onednn.NO_ACTIVATION}
    return _in_torchs_order(g, CONVOLUTION, node, weight, bias, **attrs)


@rewrites(ops.MAX_POOL_2D)
def find_max_pool(g: Builder, node: Node) -> Value | None:
    """Make a pool's transposes explicit too, if torch can do its padding."""
    kernel = node.attrs["kernel"]
    if (padding := pool_padding(node.attrs["padding"], kernel)) is None:
        return None
    return _in_torchs_order(g, MAX_POOL, node, window=(kernel, node.attrs["stride"], padding, node.attrs["dilation"]))


@rewrites(*ops.ELEMENTWISE)
def stay_in_torchs_order(g: Builder, node: Node) -> Value | None:
    """Move the transpose after a convolution down to the next one's, or to an activation that it can apply.

    Before: y = transpose(a) + transpose(b)
    After:  y = transpose(a + b)
    """
    if node.op in onednn.ACTIVATIONS and (x := before_reshapes(node.inputs[0], alone=True)) is not node.inputs[0]:
        return g.reshape(g.clone_with(node, x), node.output.shape)  # as after a convolution in one dimension
    images = [x.made_by(ops.TRANSPOSE) for x in node.inputs if x.data is None]
    if not images or any(image is None or image.attrs["perm"] != _FROM_TORCH for image in images):
        return None
    if node.output.rank != 4:
        return None
    operands = [x if x.data and not x.rank else g.transpose(g.at_rank(x, 4), inverse(_FROM_TORCH)) for x in node.inputs]
    return g.transpose(g.clone_with(node, *operands), _FROM_TORCH)


def _can_fuse_more(layer: Node) -> bool:
    return layer.attrs["packs"] and layer.attrs["then"] == onednn.NO_ACTIVATION and len(layer.inputs) <= 3


@rewrites(ops.ADD)
def fuse_residual(g: Builder, node: Node) -> Value | None:
    """Let a convolution add its result to an image, which saves a pass over both.

    Before: y = convolution(x, w, b) + r
    After:  y = convolution(x, w, b, r)
    """
    for image, residual in either_order(node):
        layer = image.made_by(CONVOLUTION, alone=True)
        if layer is not None and _can_fuse_more(layer) and residual is not image and residual.shape == image.shape:
            g.source = layer.source
            return _activated(g, g.clone_with(layer, *layer.inputs, residual), node)
    return None


@fuses(*onednn.ACTIVATIONS)
def fuse_activation(g: Builder, layer: Node, activation: Node) -> Value | None:
    """Apply an activation while the result is in registers.

    Before: y = gelu(linear(x, w))
    After:  y = linear(x, w, then=gelu)
    """
    if layer.op not in (LINEAR, CONVOLUTION) or not _can_fuse_more(layer):
        return None
    if layer.op is LINEAR and not onednn.has_avx512():
        return None  # the product would be up to a fifth slower than with a pass of its own
    return g.clone_with(layer, *layer.inputs, then=onednn.activation_of(activation))


def _vector(bias: Value) -> Tensor:
    assert bias.data is not None
    return dense_copy(bias.data.tensor())


def _weight(
    node: Node,
    context: Context,
    layout: Any,
    pack: Callable[[Tensor], Tensor] | None,
    layout_of: Callable[[Tensor], bytes] | None = None,
) -> tuple[Tensor, Any]:
    """The weight in torch's order, and the object that a kernel has to keep alive for others to share the weight."""
    data, perm = node.inputs[1].data, node.attrs["perm"]
    assert data is not None
    if pack is None or not context.weights.fit_in_memory:
        return data.tensor().permute(perm), None
    packed = context.weights.packed(data, (layout, perm), lambda stored: pack(stored.permute(perm)))
    if layout_of is not None:
        packed = context.weights.shared(packed, (layout_of(packed.tensor), perm))
    return packed.tensor, packed


def bind_linear(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    x, stored, *vectors = node.inputs
    bias, (name, numbers, algorithm) = _vector(vectors[0]) if vectors else None, node.attrs["then"]
    if node.attrs["packs"]:
        linear, (weight, held) = onednn.linear(), _weight(node, context, "packed", onednn.pack_linear)
        return BoundKernel(node, lambda x, held=held: linear(x, weight, bias, name, numbers, algorithm), [x])
    if one_row.suits(int(x.numel // x.shape[-1]), int(stored.numel)):
        weight, held = _weight(node, context, None, None)
        if not one_row.lengthwise(weight).is_contiguous():
            weight, held = _weight(node, context, "lengthwise", one_row.laid_lengthwise)
        if (matrix := one_row.lengthwise(weight)).is_contiguous():
            by_row = one_row.kernel(matrix, bias, x.static_shape[-1], node.output.static_shape)
            return BoundKernel(node, lambda x, held=held: by_row(x), [x])
    weight, held = _weight(node, context, None, None)
    if x.rank != 2:
        return BoundKernel(node, lambda x, held=held: F.linear(x, weight, bias), [x])
    product, columns = torch.mm if bias is None else partial(torch.addmm, bias), weight.t()
    return BoundKernel(node, lambda x, held=held: product(x, columns), [x])


def bind_convolution(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    x, _, vector, *residual = node.inputs
    bias, window = _vector(vector), node.attrs["window"]
    if node.attrs["packs"]:
        pack = partial(onednn.pack_convolution, window=window, image=x.static_shape)
        # oneDNN chooses a layout by the image's shape, and is up to 100 times slower with another's.
        weight, held = _weight(node, context, repr((window, x.static_shape)), pack, onednn.layout_of)
        convolution, rest = onednn.convolution(), (weight, bias, *window, *node.attrs["then"])
        if not residual:
            return BoundKernel(node, lambda x, held=held: convolution(x, *rest), [x])
        # The convolution reads x again after it has begun to write.
        if residual[0] is not x and aliases.may_overwrite(node, residual[0]):
            into, adding = onednn.convolution_into(), (weight, bias, *window, *onednn.ADDING)
            return BoundKernel(node, lambda x, total, held=held: into(total, x, *adding), [x, *residual])
        return BoundKernel(node, lambda x, total, held=held: convolution(x, *rest).add_(total), [x, *residual])
    # torch gives the result the weight's memory format, and the file stores weights channels last.
    weight, held = _weight(node, context, "dense", dense_copy if node.attrs["style"] == "plain" else None)
    padding, stride, dilation, groups = window
    return BoundKernel(node, lambda x, held=held: torch.conv2d(x, weight, bias, stride, padding, dilation, groups), [x])


def bind_max_pool(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    window = node.attrs["window"]
    return BoundKernel(node, lambda x: torch.max_pool2d(x, *window), node.inputs)
