"""RMS norm as Hugging Face writes it."""

from __future__ import annotations

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.rewrites.match import before_reshapes, either_order, is_row, plain, with_number


@rewrites(ops.MUL, ops.DIV)
def fuse_rms_norm(g: Builder, node: Node) -> Value | None:
    """Find an RMS norm without its weight.

    Before: y = x * rsqrt(mean(x ** 2, -1, keepdim=True) + eps)
    After:  y = rms_norm(x, eps)
    """
    is_product = node.op is ops.MUL
    for x, factor in either_order(node) if is_product else [node.inputs]:
        root = factor.made_by(ops.RSQRT if is_product else ops.SQRT)
        if root is None or not plain(node.output, node.op) or factor.shape != (*x.shape[:-1], 1):
            continue
        mean_square, epsilon = with_number(root.inputs[0], ops.ADD) or (root.inputs[0], 0.0)
        mean = before_reshapes(mean_square).made_by(ops.MEAN)
        if mean is not None and mean.attrs["axes"] == (x.rank - 1,) and _is_square(mean.inputs[0], x):
            return g.op(ops.RMS_NORM, x, epsilon=epsilon)
    return None


def _is_square(y: Value, x: Value) -> bool:
    product = plain(y, ops.MUL, ops.SQUARE)
    return all(operand is x for operand in product.inputs) if product else with_number(y, ops.POW) == (x, 2)


@rewrites(ops.CAST)
def narrow_rms_norm(g: Builder, node: Node) -> Value | None:
    """Drop the casts around a norm of half floats, which is computed in float32 anyway.

    Before: y = rms_norm(x.float()).to(x.dtype)
    After:  y = rms_norm(x)
    """
    norm = node.inputs[0].made_by(ops.RMS_NORM, alone=True)
    widened = norm.inputs[0].made_by(ops.CAST) if norm and len(norm.inputs) == 1 else None
    if norm and widened and node.output.dtype.is_half and widened.inputs[0].dtype is node.output.dtype:
        return g.clone_with(norm, widened.inputs[0])
    return None


@rewrites(ops.MUL)
def fuse_norm_weight(g: Builder, node: Node) -> Value | None:
    """Give a norm the weight that follows it.

    Before: y = weight * rms_norm(x)
    After:  y = rms_norm(x, weight)
    """
    for x, weight in either_order(node) if plain(node.output, ops.MUL) else ():
        norm = x.made_by(ops.RMS_NORM, ops.LAYER_NORM, alone=True)
        if norm is not None and len(norm.inputs) == 1 and weight.data is not None and is_row(weight, x):
            return g.clone_with(norm, norm.inputs[0], g.reshape(weight, x.shape[-1:]))
    return None
