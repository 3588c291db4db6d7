"""What convolutions, pools and resizing share. Each goes between two transposes, which the rewrites then cancel."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tico.ir import Builder, Dim, Value
from tico.ir.dims import maximum
from tico.support.arguments import as_tuple

Item = TypeVar("Item")
Pairs = Sequence[tuple[Dim, Dim]]


def per_axis(numbers: Sequence[int] | int, count: int) -> tuple[int, ...]:
    """PyTorch lets one number stand for all spatial axes."""
    given = as_tuple(numbers)
    return given * count if len(given) == 1 else given


def to_image(g: Builder, x: Value) -> Value:
    """Move the channels last. [N, C, L] becomes [N, 1, L, C]."""
    x = g.move_axis(x, 1, -1)
    return g.unsqueeze(x, 1) if x.rank == 3 else x


def from_image(g: Builder, x: Value, rank: int) -> Value:
    return g.move_axis(g.squeeze(x, 1) if rank == 3 else x, -1, 1)


def on_planes(
    g: Builder, x: Value, axes: Sequence[Item], apply: Callable[[Value, Item | None, Item | None], Value]
) -> Value:
    """Run a separable NHWC operator over the last one, two or three axes of `x`, which may lack its batch.

    `apply` gets an image and the items of `axes` for its height and width, with None for a side to leave alone.
    """
    rank = len(axes) + 2
    image = to_image(g, g.at_rank(x, rank))
    if len(axes) < 3:
        image = apply(image, axes[0] if len(axes) == 2 else None, axes[-1])
    else:
        batch, depth, *_, channels = image.shape
        planes = apply(g.reshape(image, (batch * depth, *image.shape[2:])), axes[1], axes[2])
        _, height, width, _ = planes.shape
        columns = apply(g.reshape(planes, (batch, depth, height * width, channels)), axes[0], None)
        image = g.reshape(columns, (batch, columns.shape[1], height, width, channels))
    result = from_image(g, image, rank)
    return g.reshape(result, result.shape[rank - x.rank :])


def on_last_axes(x: Value, pairs: Pairs) -> list[tuple[Dim, Dim]]:
    return [(0, 0)] * (x.rank - len(pairs)) + list(pairs)


def positive(pairs: Pairs) -> tuple[tuple[Dim, Dim], ...]:
    return tuple((maximum(before, 0), maximum(after, 0)) for before, after in pairs)


def crop(g: Builder, x: Value, pairs: Pairs) -> Value:
    """Apply the negative amounts of a padding, by slicing the last axes."""
    cuts = positive([(-before, -after) for before, after in on_last_axes(x, pairs)])
    return g.slice(x, [before for before, _ in cuts], [size - sum(cut) for size, cut in zip(x.shape, cuts)])


def pad_or_crop(g: Builder, x: Value, pairs: Pairs) -> Value:
    return crop(g, g.pad(x, positive(on_last_axes(x, pairs))), pairs)


def along(g: Builder, vector: Value, axis: int, rank: int) -> Value:
    """A vector that broadcasts along `axis` of a tensor of that rank."""
    return g.reshape(vector, (vector.numel, *[1] * (rank - 1 - axis)))


def spread(g: Builder, x: Value, axis: int, step: int) -> Value:
    """Insert `step - 1` zeros after each element."""
    if step == 1:
        return x
    column = g.unsqueeze(x, axis + 1)
    padded = g.pad(column, [(0, step - 1 if i == axis + 1 else 0) for i in range(column.rank)])
    return g.reshape(padded, (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :]))


def gather_table(g: Builder, x: Value, table: Value, axis: int) -> Value:
    """A gather through flat indices, which the layout rewrites see through."""
    picked = g.gather(x, g.reshape(table, (table.numel,)), axis)
    return g.reshape(picked, (*x.shape[:axis], *table.shape, *x.shape[axis + 1 :]))
