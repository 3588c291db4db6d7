"""From a Graph node to a Circle builtin with its operands and options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tico.circle.options import OPERAND_ATTRS
from tico.circle.writing.quantized import QuantizedOperand
from tico.ir import Builder, Node, Op, Value, ops
from tico.ir.ops.spatial import padding_mode


@dataclass
class Encoded:
    builtin: str
    operands: list[Any]
    """Each a Value, a QuantizedOperand, None if it is left out, or dimensions in nested tuples for an int32 tensor."""
    options: dict[str, Any] = field(default_factory=dict)


Encoder = Callable[..., Encoded]
_ENCODERS: dict[Op, Encoder] = {}


def _encodes(*encoded: Op) -> Callable[[Encoder], Encoder]:
    def register(function: Encoder) -> Encoder:
        _ENCODERS.update(dict.fromkeys(encoded, function))
        return function

    return register


def encode(node: Node) -> Encoded:
    """`node` is one that has no decomposition."""
    if node.op in _ENCODERS:
        return _ENCODERS[node.op](node, **node.attrs)
    options = dict(node.attrs)
    operands = [options.pop(name) for name in OPERAND_ATTRS.get(node.op, ())]
    return Encoded(node.op.name, [*node.inputs, *operands], options)


@_encodes(ops.CAST)
def _cast(node: Node, *, dtype: Any) -> Encoded:
    return Encoded("CAST", [*node.inputs], {"in_data_type": node.inputs[0].dtype, "out_data_type": dtype})


@_encodes(ops.DEQUANTIZE)
def _dequantize(node: Node, **_: int) -> Encoded:
    return Encoded("DEQUANTIZE", [QuantizedOperand(node)])


@_encodes(ops.SLICE)
def _slice(node: Node, *, begin: Any, size: Any, step: Any) -> Encoded:
    if all(stride == 1 for stride in step):
        return Encoded("SLICE", [*node.inputs, begin, size])
    end = tuple(
        first + (count - 1) * stride + 1 if count != 0 else first for first, count, stride in zip(begin, size, step)
    )
    return Encoded("STRIDED_SLICE", [*node.inputs, begin, end, step])


@_encodes(ops.TRIM)
def _trim(node: Node, *, axes: Any) -> Encoded:
    x, sizes = node.inputs
    return Encoded("SLICE", [x, (0,) * x.rank, sizes])


@_encodes(ops.PAD)
def _pad(node: Node, *, padding: Any, value: float) -> Encoded:
    if value == 0:
        return Encoded("PAD", [*node.inputs, padding])
    return Encoded("PADV2", [*node.inputs, padding, Builder().constant(value, node.output.dtype)])


@_encodes(ops.REVERSE_V2)
def _reverse(node: Node, *, axis: int) -> Encoded:
    return Encoded("REVERSE_V2", [*node.inputs, (axis,)])


@_encodes(ops.ARG_MAX, ops.ARG_MIN)
def _position(node: Node, *, axis: int, dtype: Any) -> Encoded:
    return Encoded(node.op.name, [*node.inputs, axis], {"output_type": dtype})


@_encodes(ops.FULLY_CONNECTED)
def _fully_connected(node: Node, *, activation: str) -> Encoded:
    operands: list[Value | None] = [*node.inputs, None]
    return Encoded("FULLY_CONNECTED", operands[:3], {"activation": activation, "keep_num_dims": node.output.rank != 2})


def _by_axis(pattern: str, numbers: tuple[int, ...]) -> dict[str, Any]:
    return {pattern.format(axis): number for axis, number in zip("dhw"[-len(numbers) :], numbers)}


@_encodes(ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.CONV_3D)
def _convolution(node: Node, *, stride: Any, dilation: Any, padding: Any, activation: str) -> Encoded:
    options = {"padding": padding_mode(node), "activation": activation}
    options |= _by_axis("stride_{}", stride) | _by_axis("dilation_{}_factor", dilation)
    if node.op is ops.DEPTHWISE_CONV_2D:
        options["depth_multiplier"] = node.output.shape[3] // node.inputs[0].shape[3]  # type: ignore[assignment]
    return Encoded(node.op.name, [*node.inputs], options)


@_encodes(ops.TRANSPOSE_CONV)
def _transpose_conv(node: Node, *, stride: Any, padding: Any, activation: str) -> Encoded:
    x, weight, bias = node.inputs
    options = {"padding": "VALID", "activation": activation, **_by_axis("stride_{}", stride)}
    return Encoded("TRANSPOSE_CONV", [node.output.shape, weight, x, bias], options)


@_encodes(ops.MAX_POOL_2D, ops.AVERAGE_POOL_2D)
def _pool(node: Node, *, kernel: Any, stride: Any, **_: Any) -> Encoded:
    options = {"padding": padding_mode(node), "filter_height": kernel[0], "filter_width": kernel[1]}
    return Encoded(node.op.name, [*node.inputs], options | _by_axis("stride_{}", stride))
