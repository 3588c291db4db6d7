from tico.ir import Builder, DType, Node, Value, ops, rewrites

_SAME_IF_SAME_TYPE = (ops.RESHAPE, ops.BROADCAST_TO, ops.TILE, ops.SLICE, ops.PAD, ops.MIRROR_PAD, ops.CAST)
_NEUTRAL = {ops.ADD: 0, ops.SUB: 0, ops.MUL: 1, ops.DIV: 1, ops.POW: 1, ops.LOGICAL_AND: True, ops.LOGICAL_OR: False}
_COMMUTATIVE = (ops.ADD, ops.MUL, ops.LOGICAL_AND, ops.LOGICAL_OR)


def _holds_all(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` survives a cast to `wide`."""
    same_kind = wide.is_float == narrow.is_float and wide is not DType.UINT8
    return narrow is DType.BOOL or (same_kind and wide.itemsize > narrow.itemsize)


@rewrites(*_SAME_IF_SAME_TYPE, *_NEUTRAL, ops.SELECT_V2)
def remove_identities(g: Builder, node: Node) -> Value | None:
    """Drop operators that change no value.

    Before: y = cast(cast(x * 1, float32), bfloat16)    # x is bfloat16
    After:  y = x
    """
    x, result = node.inputs[0], node.output
    if node.op in _SAME_IF_SAME_TYPE and x.type == result.type:
        return x
    if node.op is ops.CAST and (inner := x.made_by(ops.CAST)) and _holds_all(x.dtype, inner.inputs[0].dtype):
        return g.cast(inner.inputs[0], result.dtype)
    if node.op is ops.SELECT_V2 and x.scalar is not None:
        return g.broadcast_to(node.inputs[1 if x.scalar else 2], result.shape)
    if node.op in _NEUTRAL and node.attrs.get("activation", "NONE") == "NONE":
        for kept, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op in _COMMUTATIVE)]:
            if other.scalar == _NEUTRAL[node.op]:
                return g.broadcast_to(kept, result.shape)
    return None
