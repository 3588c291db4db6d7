"""The two products of a mixture of experts. The router before them and the gate between them are ordinary operators.

Each of T tokens has chosen K of E experts: `choices` is [T, K]. Between the products there is a row for each choice,
[T * K, ...], with a token's rows together. `weights` is [E, O, I], or [E, I, O] if `transposed`. A bias is [E, O].
"""

from tico.ir.dims import Dim, may_equal
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Node, Value
from tico.ir.ops.declare import common_dtype, declared, expect, same_shape


def _chosen(node: Node) -> tuple[Value, tuple[int, ...]]:
    weights = node.inputs[2 if node.op is EXPERTS_IN else 3]
    return node.inputs[1], weights.static_shape[:1]


def _width(x: Value, choices: Value, weights: Value, bias: tuple[Value, ...], transposed: bool) -> Dim:
    expect(x.rank == choices.rank == 2 and weights.rank == 3, "it takes matrices, and a stack of them")
    expect(common_dtype(x, weights, *bias).is_float, "it takes floats")
    expect(choices.dtype in (DType.INT32, DType.INT64), "choices are int32 or int64")
    outputs, inputs = weights.shape[:0:-1] if transposed else weights.shape[1:]
    expect(may_equal(x.shape[1], inputs), "the weights do not fit")
    expect(len(bias) <= 1 and all(same_shape(b.shape, (weights.shape[0], outputs)) for b in bias), "bad bias shape")
    return outputs


@declared(composite=True, indices=_chosen)
def EXPERTS_IN(x: Value, choices: Value, weights: Value, *bias: Value, transposed: bool = False) -> Type:
    """Each token of x [T, I] through the linear layer of each expert that it chose: [T * K, O]."""
    outputs = _width(x, choices, weights, bias, transposed)
    expect(may_equal(x.shape[0], choices.shape[0]), "each token needs its choices")
    return Type((choices.numel, outputs), x.dtype)


@declared(composite=True, indices=_chosen)
def EXPERTS_OUT(
    x: Value, choices: Value, scores: Value, weights: Value, *bias: Value, transposed: bool = False
) -> Type:
    """Each row of x [T * K, I] through its expert's linear layer, and a token's rows summed by `scores`: [T, O].

    `scores` has the shape of `choices`, and any float dtype.
    """
    outputs = _width(x, choices, weights, bias, transposed)
    expect(may_equal(x.shape[0], choices.numel), "each choice needs its row")
    expect(scores.dtype.is_float and same_shape(scores.shape, choices.shape), "each choice needs its score")
    return Type((choices.shape[0], outputs), x.dtype)
