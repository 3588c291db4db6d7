"""torch's quantised tensors and their operators, which a capture cannot hold, as floats that lie on their steps.

A table remembers which traced tensors stand for quantised ones, and every function of such a tensor is looked up here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as _Handler
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tico.errors import ExportError
from tico.export.quantized import dynamic
from tico.export.quantized.packed import Layer


class Steps(NamedTuple):
    scale: Any
    zero_point: Any
    dtype: torch.dtype


_steps = WeakIdKeyDictionary()


def _marked(x: Tensor, steps: Steps) -> Tensor:
    _steps[x] = steps
    return x


def _quantized(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    codes = (x * (1 / scale)).round().clamp(limits.min - zero_point, limits.max - zero_point)
    return _marked((codes * scale).float(), Steps(scale, zero_point, dtype))


def _convolve(x: Tensor, layer: Layer) -> Tensor:
    """One dimension is packed as two."""
    weight = layer.weight()
    name = f"conv{'_transpose' * ('output_padding' in layer.options)}{weight.ndim - 2}d"
    if x.ndim < weight.ndim:
        return getattr(F, name)(x.unsqueeze(2), weight, layer.bias, **layer.options).squeeze(2)
    return getattr(F, name)(x, weight, layer.bias, **layer.options)


def _linear(x: Tensor, layer: Layer) -> Tensor:
    return F.linear(x, layer.weight(), layer.bias)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


_IN_FLOATS: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "linear_tanh": lambda x, layer: _linear(x, layer).tanh(),
    **{f"conv{kind}{rank}d": _convolve for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "conv2d_add": lambda x, other, layer: _convolve(x, layer) + other,
    **{f"batch_norm{kind}": _batch_norm for kind in ("", "1d", "2d", "3d")},
    "instance_norm": lambda x, weight, bias, epsilon: F.instance_norm(x, weight=weight, bias=bias, eps=epsilon),
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    **{name: getattr(torch, name) for name in ("add", "mul", "matmul", "cat", "sigmoid", "softmax")},
    "hardswish": F.hardswish,
    "leaky_relu": lambda x, slope, _: F.leaky_relu(x, slope),
}
"""The operators of `torch.ops.quantized` whose last two arguments are the result's scale and zero point."""

_MOVING = {
    *("__getitem__", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t"),
    *("contiguous", "clone", "detach", "expand", "repeat", "chunk", "split", "unbind", "narrow", "select", "flip"),
    *("index_select", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "relu", "relu_", "T", "mT"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "dropout", "dropout1d", "dropout2d", "dropout3d"),
}
"""Functions whose results lie on the steps of their operand."""
_ROUNDING = {
    *("mean", "interpolate", "pad", "cat", "stack", "clamp", "hardtanh", "hardtanh_", "relu6", "leaky_relu"),
    *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}
"""Functions whose results are rounded to those steps."""
_FIXED_RANGES = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}
_INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_QUESTIONS: dict[str, Callable[[Tensor, Steps], Any]] = {
    "is_quantized": lambda x, steps: True,
    "q_scale": lambda x, steps: steps.scale,
    "q_zero_point": lambda x, steps: steps.zero_point,
    "dequantize": lambda x, steps: x.clone(),
    "int_repr": lambda x, steps: ((x / steps.scale).round() + steps.zero_point).to(_INTEGERS[steps.dtype]),
}


def _refusal(name: str) -> ExportError:
    return ExportError(f"{name} is not supported on quantised tensors. Dequantise before it, and quantise again after")


def _in_order(packet: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    names = [argument.name for argument in getattr(packet, packet.overloads()[0])._schema.arguments]
    return [*args, *(kwargs[name] for name in names[len(args) :] if name in kwargs)]


def _operator(packet: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name in dynamic.OPERATORS:
        return dynamic.OPERATORS[name](*args, **kwargs)
    given = _in_order(packet, args, kwargs)
    steps = _steps.get(tree_leaves(given)[0])
    if steps is not None and name == "relu6":
        return _quantized(given[0].clamp(0, 6), *steps)
    if steps is not None and name == "mul_scalar" and given[1] > 0:
        return _marked(given[0] * given[1], steps._replace(scale=steps.scale * given[1]))
    if steps is not None and name == "elu":
        return _quantized(F.elu(given[0], *given[3:4]), given[1], given[2], steps.dtype)
    function = _IN_FLOATS.get(name) or _IN_FLOATS.get(name.removesuffix("_relu"))
    if steps is None or function is None or len(given) < 3:
        raise _refusal(f"torch.ops.quantized.{name}")
    result = function(*given[:-2])
    return _quantized(result if name in _IN_FLOATS else result.relu(), given[-2], given[-1], steps.dtype)


def _of_quantized(function: Any, name: str, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    steps = _steps[x]
    if name in _QUESTIONS:
        return _QUESTIONS[name](x, steps)
    result = function(*args, **kwargs)
    if not any(isinstance(item, Tensor) and item.is_floating_point() for item in tree_leaves(result)):
        return result  # a size, a comparison or a position
    if name in _MOVING:
        return tree_map_only(Tensor, partial(_marked, steps=steps), result)
    if name in _FIXED_RANGES and steps.dtype is not torch.qint32:
        low, high = _FIXED_RANGES[name]
        steps = Steps((high - low) / 256, torch.iinfo(steps.dtype).min - 128 * low, steps.dtype)
    elif name not in _ROUNDING:
        raise _refusal(name)
    rounded = _quantized(result, *steps)
    return _marked(x.copy_(rounded), steps) if result is x else rounded


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


@contextmanager
def quantized_tensors(root: torch.nn.Module) -> Iterator[None]:
    plain = _Handler._override

    def override(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.quantize_per_tensor:
            return _quantized, args, kwargs
        if function in dynamic.FUNCTIONS:
            return dynamic.FUNCTIONS[function], args, kwargs
        if isinstance(function, torch._ops.OpOverloadPacket) and function._qualified_op_name.startswith("quantized::"):
            return partial(_operator, function, function.__name__), args, kwargs
        marked = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x in _steps] if _steps else []
        name = _name_of(function) if marked else ""
        function, args, kwargs = plain(handler, function, args, kwargs)
        return partial(_of_quantized, function, name, marked[0]) if marked else function, args, kwargs

    try:
        with patch.object(_Handler, "_override", override), root.register_forward_hook(_require_floats):
            yield
    finally:
        _steps.clear()


def _require_floats(module: torch.nn.Module, args: Any, result: Any) -> None:
    if _steps and any(isinstance(x, Tensor) and x in _steps for x in tree_leaves(result)):
        raise ExportError("it returns a quantised tensor. End it with a DeQuantStub, .dequantize() or .int_repr()")
