"""Matrix products, norms and attention."""

from tico.ir.dims import may_equal
from tico.ir.dtypes import Type
from tico.ir.graph import Value
from tico.ir.ops.declare import (
    broadcast_shapes,
    builtin,
    common_dtype,
    composite,
    declared,
    expect,
    expect_activation,
    same_shape,
)


def _normalized(x: Value, *vectors: Value) -> Type:
    expect(x.rank > 0 and x.dtype.is_float, "it takes floats with an axis")
    expect(all(same_shape(v.shape, x.shape[-1:]) for v in vectors), "weight and bias are vectors as long as a row")
    return Type(x.shape, common_dtype(x, *vectors))


@builtin
def FULLY_CONNECTED(x: Value, weight: Value, *bias: Value, activation: str = "NONE") -> Type:
    """`F.linear` on floats: x [..., I], weight [O, I], and optionally bias [O]."""
    expect_activation(activation)
    expect(x.rank > 0 and weight.rank == 2 and may_equal(x.shape[-1], weight.shape[1]), "the weight does not fit")
    expect(len(bias) <= 1 and all(same_shape(b.shape, weight.shape[:1]) for b in bias), "the bias does not fit")
    expect(x.dtype.is_float, "it takes floats")
    return Type((*x.shape[:-1], weight.shape[0]), common_dtype(x, weight, *bias))


@declared(may_overflow=True)
def BATCH_MATMUL(a: Value, b: Value, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False) -> Type:
    """`torch.matmul` at rank 2 and above; an adjoint operand has its last two axes swapped first."""
    expect(a.rank >= 2 and b.rank >= 2, "it takes matrices")
    rows, inner = a.shape[-2:][:: -1 if adjoint_lhs else 1]
    other, columns = b.shape[-2:][:: -1 if adjoint_rhs else 1]
    expect(may_equal(inner, other), "the inner sizes differ")
    return Type((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns), common_dtype(a, b))


@composite
def LAYER_NORM(x: Value, *weight_and_bias: Value, epsilon: float) -> Type:
    """Over the last axis. The bias, or both vectors, may be left out."""
    expect(len(weight_and_bias) <= 2, "too many operands")
    return _normalized(x, *weight_and_bias)


@composite
def RMS_NORM(x: Value, *weight: Value, epsilon: float) -> Type:
    """Over the last axis. The weight may be left out."""
    expect(len(weight) <= 1, "too many operands")
    return _normalized(x, *weight)


@composite
def ATTENTION(q: Value, k: Value, v: Value, *mask: Value, scale: float, causal: bool = False) -> Type:
    """`F.scaled_dot_product_attention`: q [B, H, S, D], k [B, G, T, D], v [B, G, T, E], where G divides H.

    The optional mask has rank 4, broadcasts to [B, H, S, T] and is added to the scores; a row that is all -inf gives
    zeros. `causal` lets query i see keys up to i, and excludes a mask.
    """
    expect(q.rank == 4 and same_shape(k.shape[:3], v.shape[:3]) and k.rank == v.rank == 4, "it takes rank 4")
    expect(may_equal(q.shape[0], k.shape[0]) and may_equal(q.shape[3], k.shape[3]), "the keys do not fit")
    expect(k.shape[1] != 0 and may_equal(q.shape[1] % k.shape[1], 0), "the key heads do not divide the query heads")
    scores = (*q.shape[:3], k.shape[2])
    expect(len(mask) + causal <= 1 and q.dtype.is_float, "it takes floats, and one mask at most")
    expect(all(m.rank == 4 and same_shape(broadcast_shapes(m.shape, scores), scores) for m in mask), "bad mask shape")
    return Type((*q.shape[:3], v.shape[3]), common_dtype(q, k, v, *mask))
