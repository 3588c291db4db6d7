"""Modules without weights. Each large tensor is a *stand-in*: one zero, repeated by strides of 0.

Unlike a tensor on the meta device, a stand-in mixes with real ones. So a model's buffers keep their numbers, and its
code runs as it is.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tico.ir.data import storage_key

aten = torch.ops.aten

_SMALL, _LARGEST_TABLE = 1 << 14, 1 << 22
_MOST_ELEMENTS = {
    aten.empty: _SMALL,
    **dict.fromkeys((aten.zeros, aten.ones, aten.full, aten.rand, aten.randn), _LARGEST_TABLE),
}
"""Of a real tensor, by what makes it. Layers start as `empty`, and masks and tables as the others."""


class Weightless(TorchDispatchMode):
    """In it, large new floats are stand-ins. Writing to one does nothing, and what is computed from one is zeros."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[object, Tensor] = {}

    def is_stand_in(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.layout is torch.strided and storage_key(x)[0] in self._made

    def fill_buffers(self, module: nn.Module) -> None:
        """Give each buffer memory, since `forward` may write to it."""
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if self.is_stand_in(buffer):
                    setattr(part, name, torch.zeros(buffer.shape, dtype=buffer.dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _MOST_ELEMENTS and "out" not in kwargs:
            x = func(*args, **kwargs | {"device": torch.device("meta")})
            is_wanted = x.is_floating_point() and str(kwargs.get("device")) != "meta"
            if is_wanted and x.numel() > _MOST_ELEMENTS[func.overloadpacket]:
                return self._zeros_like(x)
        elif func._schema.is_mutable:
            if self.is_stand_in(written := kwargs.get("out", args[0] if args else None)):
                return written
        elif not func.is_view and any(self.is_stand_in(x) and x.numel() > _SMALL for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            on_meta = {"device": torch.device("meta")} if "device" in kwargs else {}
            return tree_map_only(Tensor, self._zeros_like, func(*args, **kwargs | on_meta))
        return func(*args, **kwargs)

    def _zeros_like(self, x: Tensor) -> Tensor:
        if x.numel() <= _SMALL:
            return torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        made = torch.zeros(1, dtype=x.dtype, device="cpu")
        made.set_(made.untyped_storage(), 0, x.shape, [0] * x.ndim)
        self._made[storage_key(made)[0]] = made
        return made


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")
