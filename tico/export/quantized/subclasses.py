"""torchao's weights, which are tensor subclasses. As they are, they trace to integer kernels that vary by processor."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tico.errors import ExportError
from tico.export.quantized.weights import QuantizedWeight, store_weight

_KNOWN = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")


def _round_input(weight: Any, stored: nn.Module, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """What the subclass does to a layer's input: int8 by row or by tensor, with a fixed scale or one for each call."""
    ao, options = sys.modules["torchao.quantization"], getattr(weight, "act_quant_kwargs", None)
    x = args[0] if stored.act_pre_scale is None else args[0] * stored.act_pre_scale
    if options is None and getattr(weight, "activation_quantization", None) is None:
        return x, *args[1:]
    is_whole = options is not None and isinstance(options.granularity, ao.PerTensor)
    block = list(x.shape) if is_whole else [*[1] * (x.ndim - 1), x.shape[-1]]
    limits = (-64, 63) if getattr(options, "reduce_range", False) else (-128, 127)
    scale, zero = stored.act_quant_scale, stored.act_quant_zero_point
    if scale is None:
        mapping = options.mapping_type if options else ao.MappingType.ASYMMETRIC
        exact = {"scale_dtype": torch.float32, "eps": torch.finfo(torch.float32).eps} if options else {}
        scale, zero = ao.choose_qparams_affine(x, mapping, block, torch.int8, *limits, **exact)
    codes = ao.quantize_affine(x, block, scale, zero, torch.int8, *limits)
    return ao.dequantize_affine(codes, block, scale, zero, torch.int8, *limits, output_dtype=x.dtype), *args[1:]


def _stand_in(name: str, weight: Any) -> QuantizedWeight:
    kind = type(weight).__name__
    if kind not in _KNOWN or (kind == "Float8Tensor" and weight.act_quant_kwargs is not None):
        raise ExportError(
            f"{name} is a {kind} of torchao, which is made for one kind of kernel. Quantise with IntxWeightOnlyConfig, "
            "Float8WeightOnlyConfig or one of the Int8 configs, or export the float model with --quantize."
        )
    stored = QuantizedWeight(weight.qdata, weight.scale, getattr(weight, "zero_point", None), weight.block_size)
    for part in ("act_pre_scale", "act_quant_scale", "act_quant_zero_point"):
        stored.register_buffer(part, getattr(weight, part, None))
    return stored


def _is_torchao(weight: Tensor | None) -> bool:
    return type(weight).__module__.startswith("torchao.")


@contextmanager
def plain_weights(root: nn.Module) -> Iterator[bool]:
    """While it lasts, each such weight is a QuantizedWeight. Yields whether there is any."""
    found = [
        (f"{path}.{name}".lstrip("."), module, name, weight)
        for path, module in root.named_modules()
        for name, weight in module._parameters.items()
        if _is_torchao(weight)
    ]
    stored = {id(weight): _stand_in(path, weight) for path, _, _, weight in found}
    with ExitStack() as undo:
        for _, module, name, weight in found:
            assert weight is not None
            undo.callback(setattr, module, "__class__", type(module))
            for registry in (module._parameters, module._modules):
                undo.enter_context(patch.dict(registry))
            store_weight(module, name, stored[id(weight)], weight.dtype)
            if not isinstance(module, nn.Embedding):
                undo.enter_context(module.register_forward_pre_hook(partial(_round_input, weight, stored[id(weight)])))
        yield bool(found)
