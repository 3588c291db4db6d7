"""How each kind of checkpoint lays out one layer. A layout gets the layer's tensors by name, and takes its own out."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tico.export.quantized.weights import QuantizedWeight
from tico.ir import DType
from tico.ir.packed import unpack

Config = Mapping[str, Any]
Parts = dict[str, Tensor]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in its word each of eight neighbours lies."""
_FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
_FLOAT4_TABLE = torch.cat([_FLOAT4, -_FLOAT4])


class Unreadable(Exception):
    """The checkpoint has a variant that we do not read, or tensors that contradict each other."""


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise Unreadable(complaint)


def _signed(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, read from the lowest bit on, less half their range."""
    _require(words.ndim == 2 and words.dtype in (torch.int32, torch.uint8), "its codes are no matrix of packed words")
    raw = words.contiguous().view(torch.uint8).numpy()
    _require(
        0 <= 8 * raw.shape[1] - count * bits < 32, f"{raw.shape[1]} bytes do not hold {count} codes of {bits} bits"
    )
    if 8 % bits == 0:
        fields = unpack(raw.reshape(-1), bits, DType.UINT8).reshape(len(raw), -1)[:, :count]
    else:
        stream = np.unpackbits(raw, axis=1, count=count * bits, bitorder="little").reshape(len(raw), count, bits)
        fields = np.packbits(stream, axis=2, bitorder="little")[..., 0]
    return torch.from_numpy((fields - np.uint8(1 << (bits - 1))).view(np.int8))


def _block(shape: Iterable[int], scales: Tensor, named: Iterable[Any]) -> list[int]:
    """The last block may be short, and then only the lengths that the configuration names tell."""
    lengths, block = [length for length in named if isinstance(length, int) and length > 0], []
    for size, count in zip(shape, scales.shape, strict=True):
        fitting = [length for length in (*lengths, size // count or 1) if math.ceil(size / length) == count]
        _require(fitting, f"{count} scales do not fit a size of {size}")
        block.append(size // count if size % count == 0 and size // count in lengths else fitting[0])
    return block


def _weight(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, lengths: Iterable[Any], groups: Tensor | None = None
) -> QuantizedWeight:
    """`groups` has the group of each column, which activation order shuffles."""
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    _require(codes.ndim == 2 and codes.numel() and scales.numel(), "its weight is no matrix")
    _require(scales.isfinite().all(), "a scale is not finite")
    _require(zeros is None or zeros.numel() == scales.numel(), "it does not have a zero point for each scale")
    block, columns = _block(codes.shape, scales, lengths), None
    if groups is not None:
        ordered, order = groups.long().sort(stable=True)
        plain = torch.arange(codes.shape[1], device="cpu") // block[1]
        _require(torch.equal(ordered, plain), "its g_idx does not give each group the same number of columns")
        if not torch.equal(groups.long(), plain):
            codes, columns = codes[:, order], order.argsort().int()
    return QuantizedWeight(codes, scales, zeros, block, columns=columns)


def _gptq(parts: Parts, config: Config) -> QuantizedWeight:
    variant = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    _require(variant in ("gptq", "gptq_v2") and not config.get("is_marlin_format"), f"its format is {variant}")
    words, zeros, scales, groups = *map(parts.pop, ("qweight", "qzeros", "scales")), parts.pop("g_idx", None)
    bits = (
        32 * zeros.shape[1] // scales.shape[1] if scales.shape[1] % 32 == 0 else config["bits"]
    )  # it may vary by layer
    _require(bits in (2, 3, 4, 8), f"it has {bits} bits")
    if variant == "gptq" and bits != 3:  # 1 was taken from each zero point, with a borrow where that was 0
        zeros = (zeros.long() + sum(1 << place for place in range(0, 32, bits))).int()
    zeros = _signed(zeros, bits, scales.shape[1]) + (variant == "gptq" and bits == 3)
    codes = _signed(words.T, bits, len(words) * 32 // bits if groups is None else len(groups))
    return _weight(codes, scales.T, zeros.T, [config.get("group_size")], groups)


def _awq(parts: Parts, config: Config) -> QuantizedWeight:
    variant = str(config.get("version") or config.get("format") or "gemm").lower()
    _require(variant == "gemm" and config.get("bits", 4) == 4, f"its layout is {variant}, and we read gemm with 4 bits")
    scales = parts.pop("scales")
    codes, zeros = (
        _signed(parts.pop(name), 4, scales.shape[1]).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _weight(codes, scales.T, zeros, [config.get("group_size")])


def _scales(stored: Tensor) -> Tensor:
    """A byte is an exponent alone, or an fp8. bfloat16 holds either."""
    if stored.dtype is torch.uint8:
        return (stored.float() - 127).exp2().bfloat16()
    return stored.bfloat16() if stored.itemsize == 1 else stored


def _fp8(parts: Parts, config: Config) -> QuantizedWeight:
    """`weight_scale_inv` is a factor too, whatever its name."""
    codes, scales = (
        parts.pop("weight"),
        parts.pop("weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"),
    )
    _require(codes.is_floating_point() and codes.itemsize == 1, f"its weight is {codes.dtype}, and not fp8")
    return _weight(codes, _scales(scales), None, config.get("weight_block_size") or ())


def _compressed(parts: Parts, config: Config) -> QuantizedWeight:
    _require(not config.get("transform_config"), "it has transforms, such as rotations, around its layers")
    _require((config.get("sparsity_config") or {}).get("format", "dense") == "dense", "it is stored sparse")
    schemes = [group["weights"] for group in config["config_groups"].values() if group.get("weights")]
    lengths = [n for scheme in schemes for n in (scheme.get("group_size"), *(scheme.get("block_structure") or ()))]
    scales, zeros = _scales(parts.pop("weight_scale")), parts.pop("weight_zero_point", None)
    if "weight_global_scale" in parts:
        scales = scales.float() / parts.pop("weight_global_scale")
    if "weight_packed" not in parts:
        codes = parts.pop("weight")
        _require(codes.itemsize == 1, "its weights are not compressed. Save it with save_compressed=True")
        zeros = None if codes.is_floating_point() else zeros
    elif (words := parts.pop("weight_packed")).dtype is torch.uint8:
        codes = _signed(words, 4, 2 * words.shape[1])
        _require(all((s["type"], s["num_bits"]) == ("float", 4) for s in schemes if s["num_bits"] < 8), "it is no fp4")
        return QuantizedWeight(codes, scales, None, _block(codes.shape, scales, lengths), _FLOAT4_TABLE)
    else:
        rows, count = parts.pop("weight_shape").tolist()
        widths = {s["num_bits"] for s in schemes if math.ceil(count * s["num_bits"] / 32) == words.shape[-1]}
        _require(len(widths) == 1 and rows == len(words), "its packed weight does not fit its shape")
        codes = _signed(words, bits := widths.pop(), count)
        if zeros is not None and zeros.dtype is torch.int32:
            zeros = _signed(zeros.T, bits, rows).T
    return _weight(codes, scales, zeros, lengths, parts.pop("weight_g_idx", None))


class Layout(NamedTuple):
    marks: tuple[str, ...]
    """A layer is quantised if it has a tensor with one of these names."""
    read: Callable[[Parts, Config], QuantizedWeight]
    rounds_activations: Callable[[Config], bool]


def _rounds_in_compressed(config: Config) -> bool:
    groups = config["config_groups"].values()
    return bool(config.get("kv_cache_scheme")) or any(
        group.get("input_activations") or group.get("output_activations") for group in groups
    )


_FP8 = Layout(("weight_scale", "weight_scale_inv"), _fp8, lambda config: True)
LAYOUTS = {
    "gptq": Layout(("qweight",), _gptq, lambda config: False),
    "awq": Layout(("qweight",), _awq, lambda config: False),
    "compressed-tensors": Layout(("weight_scale",), _compressed, _rounds_in_compressed),
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
}
"""By the `quant_method` of the configuration."""
