"""What is left in a Graph of the sizes that depend on values. On a ttnn device, the host does both after the run."""

from tico.ir.dtypes import DType, Type
from tico.ir.graph import Value
from tico.ir.ops.declare import composite, declared, expect, expect_axes


@declared(folds=False)
def TRIM(x: Value, sizes: Value, *, axes: tuple[int, ...]) -> Type:
    """The first `sizes` elements on each of `axes`; the other sizes are -1. It is Circle's SLICE.

    Its type is that of `x`, which only bounds its shape. So only the caller may read its result.
    """
    expect(sizes.type == ((x.rank,), DType.INT32), "it needs an int32 size for each axis")
    expect_axes(x, *axes)
    return x.type


@composite
def CHECK(x: Value, holds: Value, *, complaint: str) -> Type:
    """`x`, but the call fails unless the boolean holds."""
    expect(holds.type == ((), DType.BOOL), "its condition is not one boolean")
    return x.type
