"""What operator declarations share."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from tico.ir.dims import Dim, Shape, may_equal
from tico.ir.dtypes import DType, Type
from tico.ir.graph import GraphError, Op, Value

Infer = Callable[..., Type | list[Type]]

BY_NAME: dict[str, Op] = {}

ACTIVATIONS: dict[str, tuple[float | None, float | None]] = {
    "NONE": (None, None),
    "RELU": (0.0, None),
    "RELU6": (0.0, 6.0),
    "RELU_N1_TO_1": (-1.0, 1.0),
}
"""The values of the `activation` attribute, each with the range that it clamps the result to."""


def declare(name: str, infer: Infer, **traits: Any) -> Op:
    """`Op` explains the traits."""
    BY_NAME[name] = Op(name, infer, **traits)
    return BY_NAME[name]


def declared(**traits: Any) -> Callable[[Infer], Op]:
    """Declare an operator under the function's name."""
    return lambda infer: declare(infer.__name__, infer, **traits)


builtin = declared()
"""Declares an operator that Circle has."""
composite = declared(composite=True)
"""Declares an operator that Circle lacks. It needs a decomposition in `tico.ir.decompositions`."""


def fused(**traits: Any) -> Callable[[Infer], Op]:
    """Declare an operator that only lowering knows. The CPU cannot run it, so its last rule decomposes it again."""
    return lambda infer: Op(infer.__name__, infer, **traits)


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise GraphError(complaint)


def common_dtype(*operands: Value) -> DType:
    expect(all(x.dtype is operands[0].dtype for x in operands), "the operands' dtypes differ")
    return operands[0].dtype


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(may_equal, a, b))


def expect_axes(x: Value, *axes: int) -> None:
    expect(all(0 <= axis < x.rank for axis in axes) and len(set(axes)) == len(axes), f"axes {axes} do not fit")


def expect_activation(activation: str) -> None:
    expect(activation in ACTIVATIONS, f"there is no activation {activation}")


def with_dim(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = [dim for dim in dims if dim != 1] or [1]
        expect(all(may_equal(dim, sizes[0]) for dim in sizes), "the shapes do not broadcast")
        result.append(next((dim for dim in sizes if isinstance(dim, int)), sizes[0]))
    return tuple(reversed(result))
