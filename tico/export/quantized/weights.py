"""A quantised weight as a PyTorch module, for models whose own form of one cannot be captured or needs a GPU."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from tico.export.quantized.affine import in_blocks
from tico.export.registry import Converting, converts, require
from tico.ir import DType, TensorData, Value
from tico.ir.packed import Unpacked, pack_nibbles
from tico.ir.quantized import dequantized, looked_up


@torch.library.custom_op("tico::dequantize", mutates_args=())
def _dequantize(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, table: Tensor | None, shape: Sequence[int], bits: int
) -> Tensor:
    if bits == 4:
        codes = Unpacked(TensorData(codes), tuple(shape), DType.INT8, 4).tensor()
    lowest = -(1 << (bits - 1)) if codes.dtype is torch.int8 else 0
    numbers = (codes.float() if table is None else table[codes.int() - lowest]).view(shape)
    return (numbers if zeros is None else numbers.sub_(zeros)).mul_(scales)


@_dequantize.register_fake
def _result(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, table: Tensor | None, shape: Sequence[int], bits: int
) -> Tensor:
    return scales.new_empty(shape, dtype=torch.float32)


@converts(torch.ops.tico.dequantize.default)
def _converter(
    g: Converting, codes: Value, scales: Value, zeros: Value | None, table: Value | None, shape: list[int], bits: int
) -> Value:
    require(codes.data, "the model changes a quantised weight")
    assert codes.data
    data = Unpacked(codes.data, tuple(shape), DType.INT8, 4) if bits == 4 else codes.data.reshaped(tuple(shape))
    codes = Value.constant(data, codes.name)
    if table is None:
        return dequantized(g, codes, scales, zeros, bits)
    return g.mul(looked_up(g, codes, table, bits), g.cast(scales, DType.FLOAT32))


@cache
def _float8_table(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def _are_nibbles(numbers: Tensor | None) -> bool:
    if numbers is None or numbers.is_floating_point():
        return True
    return numbers.dtype is torch.int8 and numbers.numel() > 0 and int(numbers.min()) >= -8 and int(numbers.max()) <= 7


class QuantizedWeight(nn.Module):
    """`(codes - zeros) * scales`, where each scale and zero point serves one `block` of the codes.

    The codes are bytes or fp8, or else `table` has the numbers that the codes from -8 to 7 stand for. Blocks may
    overhang the edges. `columns` picks the weight's columns from those of the codes.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    table: Tensor | None
    columns: Tensor | None

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        block: Sequence[int],
        table: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        super().__init__()
        if codes.is_floating_point():
            codes, table = codes.view(torch.uint8), _float8_table(codes.dtype)
        self.size, self.bits = tuple(codes.shape), 4 if _are_nibbles(codes) and _are_nibbles(zeros) else 8
        block = [min(pair) for pair in zip(block, self.size, strict=True)]
        self.padded = tuple(math.ceil(size / length) * length for size, length in zip(self.size, block))
        blocks, shape = in_blocks(self.padded, block)
        self.blocks, sizes = tuple(map(int, blocks)), tuple(map(int, shape))
        if self.padded != self.size:
            codes = nn.functional.pad(
                codes, [n for a, b in zip(self.size[::-1], self.padded[::-1]) for n in (0, b - a)]
            )
        if self.bits == 4:
            codes = torch.from_numpy(pack_nibbles(codes.contiguous().view(-1).numpy())).clone()
        zeros = zeros.reshape(sizes).contiguous() if zeros is not None and zeros.any() else None
        parts = {"codes": codes.contiguous(), "scales": scales.reshape(sizes).contiguous(), "zeros": zeros}
        for name, part in (parts | {"table": table, "columns": columns}).items():
            self.register_buffer(name, part)
        self.eval()

    def dequantize(self) -> Tensor:
        """In float32."""
        weight = _dequantize(self.codes, self.scales, self.zeros, self.table, self.blocks, self.bits).view(self.padded)
        if self.padded != self.size:
            weight = weight[tuple(map(slice, self.size))]
        return weight if self.columns is None else weight.index_select(-1, self.columns)


@cache
def _with_property(kind: type, name: str, dtype: torch.dtype) -> type:
    def weight(module: nn.Module) -> Tensor:
        return getattr(module, f"quantized_{name}").dequantize().to(dtype)

    return type(kind.__name__, (kind,), {name: property(weight), "__module__": kind.__module__})


def store_weight(module: nn.Module, name: str, stored: QuantizedWeight, dtype: torch.dtype) -> None:
    """Replace a parameter. Reading the attribute then dequantises it, so the module's own code stays as it is."""
    del module._parameters[name]
    module.add_module(f"quantized_{name}", stored)
    kind: Any = type(module)
    module.__class__ = _with_property(kind, name, dtype)
