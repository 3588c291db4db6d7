"""Operators that move elements to places that their attributes fix, and those that make tensors from sizes."""

from tico.ir.dims import Dim, Shape, ceildiv, maximum, may_equal, product, surely_at_most
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Value
from tico.ir.ops.declare import broadcast_shapes, builtin, common_dtype, expect, expect_axes, same_shape, with_dim

Padding = tuple[tuple[Dim, Dim], ...]
"""For each axis, how much goes before and after."""


def _expect_sizes(*sizes: Dim) -> None:
    expect(not any(surely_at_most(size, -1) for size in sizes), "a size is negative")


def _padded(x: Value, padding: Padding) -> Type:
    expect(len(padding) == x.rank, "the padding needs a pair for each axis")
    _expect_sizes(*(amount for pair in padding for amount in pair))
    return Type(tuple(before + size + after for size, (before, after) in zip(x.shape, padding)), x.dtype)


@builtin
def RESHAPE(x: Value, *, shape: Shape) -> Type:
    _expect_sizes(*shape)
    expect(may_equal(product(shape), x.numel), f"it cannot become {shape}")
    return Type(shape, x.dtype)


@builtin
def TRANSPOSE(x: Value, *, perm: tuple[int, ...]) -> Type:
    expect(sorted(perm) == list(range(x.rank)), f"{perm} is no permutation of its axes")
    return Type(tuple(x.shape[axis] for axis in perm), x.dtype)


@builtin
def CONCATENATION(*parts: Value, axis: int) -> Type:
    expect_axes(parts[0], axis)
    others = with_dim(parts[0].shape, axis, 0)
    expect(all(x.rank > axis and same_shape(with_dim(x.shape, axis, 0), others) for x in parts), "the shapes differ")
    return Type(with_dim(others, axis, sum(x.shape[axis] for x in parts)), common_dtype(*parts))


@builtin
def SLICE(x: Value, *, begin: Shape, size: Shape, step: tuple[int, ...]) -> Type:
    """`size` elements from `begin` on each axis. With a step above 1 it is Circle's STRIDED_SLICE."""
    expect(len(begin) == len(size) == len(step) == x.rank and all(n > 0 for n in step), "the bounds do not fit")
    _expect_sizes(*begin, *size)
    for dim, first, count, stride in zip(x.shape, begin, size, step):
        expect(count == 0 or not surely_at_most(dim, first + (count - 1) * stride), "it ends outside the tensor")
    return Type(size, x.dtype)


@builtin
def PAD(x: Value, *, padding: Padding, value: float = 0) -> Type:
    """With a value other than 0 it is Circle's PADV2."""
    return _padded(x, padding)


@builtin
def MIRROR_PAD(x: Value, *, padding: Padding, mode: str = "REFLECT") -> Type:
    """REFLECT leaves the edge out of the mirror image, and SYMMETRIC repeats it."""
    expect(mode in ("REFLECT", "SYMMETRIC"), f"there is no mode {mode}")
    for dim, pair in zip(x.shape, padding):
        reach = dim if mode == "REFLECT" else dim + 1
        expect(not any(n != 0 and surely_at_most(reach, n) for n in pair), "the padding is wider than the tensor")
    return _padded(x, padding)


@builtin
def BROADCAST_TO(x: Value, *, shape: Shape) -> Type:
    _expect_sizes(*shape)
    expect(same_shape(broadcast_shapes(x.shape, shape), shape), f"it does not broadcast to {shape}")
    return Type(shape, x.dtype)


@builtin
def TILE(x: Value, *, multiples: Shape) -> Type:
    expect(len(multiples) == x.rank, "it needs a multiple for each axis")
    _expect_sizes(*multiples)
    return Type(tuple(dim * n for dim, n in zip(x.shape, multiples)), x.dtype)


@builtin
def REVERSE_V2(x: Value, *, axis: int) -> Type:
    expect_axes(x, axis)
    return x.type


@builtin
def RANGE(*, start: Dim, limit: Dim, delta: int) -> Type:
    expect(delta != 0, "the step is 0")
    count = ceildiv(limit - start, delta) if delta > 0 else ceildiv(start - limit, -delta)
    return Type((maximum(count, 0),), DType.INT32)


@builtin
def DIMS(*, values: Shape) -> Type:
    """Dimensions as a vector. A file computes them from SHAPE."""
    return Type((len(values),), DType.INT32)
