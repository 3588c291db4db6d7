"""Eager quantised modules, with what torch.export cannot capture swapped out for a while.

That is packed weights, which are C++ objects, and scales and switches in buffers that `forward` reads as numbers.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tico.errors import ExportError
from tico.export.quantized.subclasses import plain_weights
from tico.export.quantized.weights import QuantizedWeight

_WINDOW = ("stride", "padding", "dilation", "groups")


def _weight_of(tensor: Tensor) -> QuantizedWeight:
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        block, scales = list(tensor.shape), torch.tensor(tensor.q_scale(), device="cpu")
        zeros = torch.tensor(tensor.q_zero_point(), device="cpu")
    else:
        block = [1 if axis == tensor.q_per_channel_axis() else size for axis, size in enumerate(tensor.shape)]
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    codes = tensor.int_repr()
    if tensor.dtype is torch.quint4x2:
        codes = torch.stack([codes.flatten() & 15, codes.flatten() >> 4], 1).view(tensor.shape).to(torch.int8)
        return QuantizedWeight(codes - 8, scales.float(), (zeros - 8).float(), block)
    return QuantizedWeight(codes, scales.float(), zeros if zeros.is_floating_point() else zeros.to(codes.dtype), block)


class Layer(nn.Module):
    """A packed weight and its bias. `options` are the keyword arguments of a convolution."""

    bias: Tensor | None
    halves: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        self.options, self.stored = options, _weight_of(weight) if weight.is_quantized else None
        self.register_buffer("halves", None if weight.is_quantized else weight.half())
        self.register_buffer("bias", None if bias is None else bias.detach())

    def weight(self) -> Tensor:
        return self.halves.float() if self.stored is None else self.stored.dequantize()


class Cell(nn.Module):
    """The two products of one direction of a recurrent layer."""

    def __init__(self, packed: Any) -> None:
        super().__init__()
        _, _, _, flags, layers = packed.__getstate__()[0]
        self.of_input, self.of_state = map(_linear, layers)
        self.reduce_range = bool(flags and flags[0])


def _linear(packed: Any) -> Layer:
    return Layer(*packed.__getstate__()[0])


def _convolution(packed: Any) -> Layer:
    names = (*_WINDOW, "output_padding") if packed.transpose() else _WINDOW
    return Layer(*packed.unpack(), **{name: getattr(packed, name)() for name in names})


_STAND_INS: dict[str, Callable[[Any], nn.Module]] = {
    "LinearPackedParamsBase": _linear,
    "Conv2dPackedParamsBase": _convolution,
    "Conv3dPackedParamsBase": _convolution,
    "EmbeddingPackedParamsBase": lambda packed: Layer(torch.ops.quantized.embedding_bag_unpack(packed)),
    "CellParamsBase": Cell,
}


def _fake_quantize(module: Any, is_on: bool, x: Tensor) -> Tensor:
    limits = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    if is_on and module.is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, module.scale, module.zero_point, module.ch_axis, *limits)
    return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, *limits) if is_on else x


def _is_stock_fake_quantizer(module: nn.Module) -> bool:
    """torchao has copies of torch's classes."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    is_stock = owner.__module__.startswith(("torch.ao.", "torchao."))
    return is_stock and owner.__name__ in ("FakeQuantize", "FusedMovingAvgObsFakeQuantize")


def _attributes_for(path: str, module: Any) -> dict[str, Any]:
    """What the module's attributes become. A module among them is a child."""
    changed: dict[str, Any] = {}
    if _is_stock_fake_quantizer(module):
        if module.observer_enabled[0] and type(module.activation_post_process).__name__ != "FixedQParamsObserver":
            raise ExportError(
                f"The observer of {path or type(module).__name__} is on, so every call would change its scale. "
                "Call model.apply(torch.ao.quantization.disable_observer) first."
            )
        changed["forward"] = partial(_fake_quantize, module, bool(module.fake_quant_enabled[0]))
    if type(module).__module__.startswith("torch.ao.nn.") and ".quantized." in type(module).__module__:
        buffers = {name: module._buffers.get(name) for name in ("scale", "zero_point")}
        changed |= {name: x.item() for name, x in buffers.items() if x is not None and x.numel() == 1}
    for name, item in vars(module).items():
        if isinstance(item, torch.ScriptObject) and (kind := item._type().name()) in _STAND_INS:  # type: ignore[attr-defined]
            changed[name] = _STAND_INS[kind](item).eval()
    return changed


@contextmanager
def unpacked(root: nn.Module) -> Iterator[bool]:
    """Yields whether the module has any such part, or any weight of torchao's."""
    changes = {module: changed for path, module in root.named_modules() if (changed := _attributes_for(path, module))}
    with ExitStack() as undo:
        for module, changed in changes.items():
            children = {name: item for name, item in changed.items() if isinstance(item, nn.Module)}
            undo.enter_context(patch.dict(module._modules, children))
            undo.enter_context(patch.dict(vars(module), changed))
            for name in children:
                del vars(module)[name]
        yield undo.enter_context(plain_weights(root)) or bool(changes)
