"""A 0-d tensor as an index. torch.export follows it in `x[i]`, but not in `x[i] = y` or beside a tensor of indices."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as _Handler

_PLAIN_OVERRIDE = _Handler._override
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def _is_scalar(item: Any) -> bool:
    if isinstance(item, torch.SymInt):  # from `.item()`
        return item.node.hint is None
    return isinstance(item, Tensor) and item.ndim == 0 and item.dtype in _INTEGERS


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1


def _selected(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """The view that the scalars select, and the rest of the index. PyTorch applies them first too."""
    axis, skipped, rest = 0, x.ndim - sum(map(_axes_taken, items)), []
    for item in items:
        if _is_scalar(item):
            x = x.select(axis, item.item() if isinstance(item, Tensor) else item)  # type: ignore[arg-type]
        else:
            rest.append(item)
            axis += skipped if item is Ellipsis else _axes_taken(item)
    return x, tuple(rest)


def _is_window(items: tuple[Any, ...]) -> bool:
    """Whether the index gives a view, with a slice whose bounds come from tensors."""
    ends = [end for item in items if isinstance(item, slice) for end in (item.start, item.stop)]
    is_view = all(isinstance(item, slice | int | None) or item is Ellipsis for item in items)
    return is_view and any(map(_is_scalar, ends))


def _with_numbers(item: Any) -> Any:
    if not isinstance(item, slice):
        return item
    return slice(*(end.item() if isinstance(end, Tensor) else end for end in (item.start, item.stop, item.step)))


def _write_window(x: Tensor, items: tuple[Any, ...], value: Tensor | float) -> None:
    """torch cannot tell whether the value fits the slice. Where it would not, PyTorch fails too."""
    window = x[tuple(map(_with_numbers, items))]
    if not isinstance(value, Tensor):
        window.fill_(value)
        return
    for size, given in zip(window.shape[::-1], value.shape[::-1]):
        if _is_scalar(size) and not (isinstance(given, int) and given == 1):
            torch._check(size == given)
    window.copy_(value)


def _override(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
    if getattr(function, "__name__", "") in ("__getitem__", "__setitem__") and isinstance(args[0], Tensor):
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        if any(map(_is_scalar, items)):
            args = (*_selected(args[0], items), *args[2:])
        items = args[1] if isinstance(args[1], tuple) else (args[1],)
        if args[2:] and getattr(args[2], "ndim", 0) <= args[0].ndim and _is_window(items):
            return _write_window, (args[0], items, args[2]), {}
    if function in (torch.narrow, Tensor.narrow) and len(args) > 2 and isinstance(args[2], Tensor):
        args = (*args[:2], args[2].item(), *args[3:])
    return _PLAIN_OVERRIDE(handler, function, args, kwargs)


def scalar_indices() -> AbstractContextManager[Any]:
    return patch.object(_Handler, "_override", _override)
