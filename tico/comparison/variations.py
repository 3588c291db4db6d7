"""Other arguments for a model, made from its example. Only the example says which are valid, so they stay like it.

- A mask has truth values, or only 0 and one other value. Each row's last value starts one place earlier, as padding
  would. A square mask stays, since it may be causal.
- Whole numbers in order, such as offsets and positions, stay. Others, such as indices, change places.
- Other floats become new ones within their range. If they look unbounded, every second variation is wider.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tico.ir import Entry
from tico.ir.dims import substitute
from tico.runtime.inputs import sizes_of
from tico.runtime.structure import bind
from tico.support.arguments import Examples

_WIDER = 3
_MASKED = -1e4
"""An additive mask hides a place with this or less."""


def _is_mask(x: Tensor) -> bool:
    values = x.unique().tolist()
    return len(values) <= 2 and all(value in (0, 1) or value <= _MASKED for value in values)


def _is_whole(x: Tensor) -> bool:
    """A float of all zeros or all ones is rather a placeholder than a mask."""
    return not x.is_floating_point() or (bool((x == x.round()).all()) and bool(x.min() != x.max()))


def _other_mask(x: Tensor) -> Tensor:
    if x.numel() == 1:
        return ~x if x.dtype is torch.bool else torch.ones_like(x)
    if x.shape[-1] < 3 or (x.ndim > 1 and x.shape[-1] == x.shape[-2]):
        return x.flip(0) if x.shape[-1] == 1 else x
    if x.min() == x.max():
        return torch.cat([x[..., :-1], (x[..., -1:] == 0).to(x.dtype)], -1)
    return torch.cat([x[..., :1], x[..., 2:], x[..., -1:]], -1)


def _rolled(x: Tensor, turn: int) -> Tensor:
    """Along the longest axis only, since the columns of a short one may each have their own range."""
    axis = max(range(x.ndim), key=x.size)
    return x.roll(1 + turn % max(x.shape[axis] - 1, 1), axis)


def _other_whole_numbers(x: Tensor, turn: int) -> Tensor:
    if _is_mask(x):
        return _other_mask(x)
    if x.min() == x.max():
        return x - 1 if x.min() > 1 else x
    return x if (x.flatten().diff() >= 0).all() else _rolled(x, turn)


def _other_floats(x: Tensor, turn: int, generator: torch.Generator) -> Tensor:
    share, finite = torch.rand(x.shape, generator=generator, device="cpu").to(x), x[x.isfinite()]
    if not finite.numel():
        return x
    low, high = finite.min(), finite.max()
    if low == high:
        return x * (1 - share / 2) if high else (share - 0.5) * 4 if turn % 2 else share / 2
    mixed = torch.lerp(_rolled(x, turn), x, share / 2)
    mixed = torch.where(mixed.isfinite() & (mixed > _MASKED) & (x > _MASKED), mixed, x)  # masked places stay masked
    if turn % 2 and low < 0 and high > 1:
        return mixed * _WIDER
    return mixed


def _other(x: Tensor, turn: int | None, generator: torch.Generator) -> Tensor:
    x = x.detach()
    if turn is not None and x.numel() and x.layout is torch.strided and not x.is_complex():
        wide = x.long() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x  # torch cannot compare those
        other = _other_whole_numbers(wide, turn) if _is_whole(wide) else _other_floats(wide, turn, generator)
        x = other.to(x.dtype)
    return x.clone(memory_format=torch.contiguous_format)


def varied(examples: Examples, turn: int | None) -> Examples:
    """Copies with other values, which depend on `turn` alone. For None, the values stay."""
    generator = torch.Generator().manual_seed(turn or 0)
    return pytree.tree_map_only(Tensor, lambda x: _other(x, turn, generator), examples)


def unbounded(examples: Examples, turn: int) -> Examples:
    """With floats of either sign and beyond the example's range, which the model may well refuse. Masks stay."""
    generator = torch.Generator().manual_seed(turn)

    def other(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel() or x.layout is not torch.strided or _is_whole(x):
            return x
        is_free = x.isfinite() & (x > _MASKED)
        scale = float(x.where(is_free, 0).abs().max()) or 1
        return torch.where(is_free, torch.randn(x.shape, generator=generator, device="cpu").to(x) * scale, x)

    return pytree.tree_map_only(Tensor, other, varied(examples, None))


def without_indices(examples: Examples) -> Examples:
    """With 0 for each integer that may be an index, which is valid at every size."""
    return pytree.tree_map_only(Tensor, lambda x: x if x.is_floating_point() or _is_mask(x) else x * 0, examples)


def _with_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut, or continued: a mask with its last value, and anything else from its start."""
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if old != new:
            places = torch.arange(new, device=x.device)
            x = x.index_select(axis, places.clamp(max=old - 1) if _is_mask(x) else places % old)
    return x


def example_sizes(entry: Entry, examples: Examples) -> dict[str, int]:
    """Raises InputError for sizes that the file refuses."""
    return sizes_of(entry, bind(entry, *examples))


def resized(entry: Entry, examples: Examples, sizes: Mapping[str, int]) -> Examples:
    """With these sizes for some of the dynamic dimensions."""
    examples = pytree.tree_map_only(Tensor, Tensor.detach, examples)  # one tensor may be given twice
    sizes = {**example_sizes(entry, examples), **sizes}
    given = zip(bind(entry, *examples), entry.graph.inputs)
    shapes = {id(tensor): substitute(value.shape, sizes) for tensor, value in given}
    return pytree.tree_map_only(Tensor, lambda x: _with_shape(x, shapes[id(x)]), examples)
