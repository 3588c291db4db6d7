"""Faster forms of the commonest kernels: they work in place, and look at shapes and attributes only once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context
from tico.ir import DType, Node, Op, ops
from tico.kernels import bind
from tico.kernels.registry import activated

Kernel = Callable[..., Any]

_ARITHMETIC: dict[Op, tuple[Kernel, Kernel]] = {
    ops.ADD: (torch.add, Tensor.add_),
    ops.SUB: (torch.sub, Tensor.sub_),
    ops.MUL: (torch.mul, Tensor.mul_),
    ops.DIV: (torch.div, Tensor.div_),
}
_LONGEST_ROW = 1 << 13
"""vector_norm sums in a few running totals, which lose digits on longer rows."""
_COMMUTATIVE = (ops.ADD, ops.MUL)
_IN_PLACE: dict[Op, Kernel] = {
    ops.RELU: Tensor.relu_,
    ops.RELU6: lambda x: x.clamp_(0, 6),
    ops.RELU_N1_TO_1: lambda x: x.clamp_(-1, 1),
    ops.SILU: lambda x: F.silu(x, inplace=True),
    ops.HARD_SWISH: lambda x: F.hardswish(x, inplace=True),
    ops.LOGISTIC: Tensor.sigmoid_,
    ops.TANH: Tensor.tanh_,
    ops.EXP: Tensor.exp_,
    ops.NEG: Tensor.neg_,
    ops.SQRT: Tensor.sqrt_,
    ops.RSQRT: Tensor.rsqrt_,
}


def _arithmetic(node: Node, aliases: Aliases) -> BoundKernel:
    (kernel, in_place), operands, activation = _ARITHMETIC[node.op], node.inputs, node.attrs["activation"]
    for order in (operands, operands[::-1])[: 1 + (node.op in _COMMUTATIVE)]:
        if aliases.may_overwrite(node, order[0]):
            kernel, operands = in_place, order
            break
    return BoundKernel(
        node, kernel if activation == "NONE" else lambda a, b: activated(kernel(a, b), activation), operands
    )


def _reshape(node: Node) -> Kernel:
    shape = node.attrs["shape"]
    return (lambda x: x.reshape(*shape)) if shape else bind(node)


def _transpose(node: Node) -> Kernel:
    perm = node.attrs["perm"]
    moved = [axis for place, axis in enumerate(perm) if axis != place]
    return (lambda x: x.transpose(*moved)) if len(moved) == 2 else lambda x: x.permute(perm)


def _slice(node: Node) -> Kernel:
    begin, size = node.attrs["begin"], node.attrs["size"]
    cut = [axis for axis, count in enumerate(size) if count != node.inputs[0].shape[axis]]
    if len(cut) != 1 or not node.output.numel or set(node.attrs["step"]) != {1}:
        return bind(node)
    bounds = cut[0], begin[cut[0]], size[cut[0]]
    return lambda x: x.narrow(*bounds)


def _gather(node: Node) -> Kernel:
    plain = bind(node)

    def embedding(table: Tensor, indices: Tensor) -> Tensor:
        try:
            return torch.embedding(table, indices)
        except (IndexError, RuntimeError):
            return plain(table, indices)  # its error says which index is out of range

    return embedding if node.attrs["axis"] == 0 and node.inputs[0].rank == 2 and node.output.numel else plain


def _layer_norm(node: Node) -> Kernel:
    row, epsilon = node.output.static_shape[-1:], node.attrs["epsilon"]
    return lambda x, weight=None, bias=None: torch.layer_norm(x, row, weight, bias, epsilon)


def _rms_norm(node: Node) -> Kernel:
    if node.output.dtype is not DType.FLOAT32 or not node.output.numel:
        return bind(node)
    epsilon = torch.tensor(node.attrs["epsilon"], dtype=torch.float32, device="cpu")
    share = 1 / node.output.static_shape[-1]

    def rms_norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
        """torch's own kernel allocates four temporaries as large as `x`."""
        length = torch.linalg.vector_norm(x, 2, -1, True)
        result = torch.mul(x, torch.addcmul(epsilon, length, length, value=share).rsqrt_())
        return result if weight is None else result.mul_(weight)

    return rms_norm if node.output.static_shape[-1] <= _LONGEST_ROW else bind(node)


_KERNELS: dict[Op, Callable[[Node], Kernel]] = {
    ops.RESHAPE: _reshape,
    ops.TRANSPOSE: _transpose,
    ops.SLICE: _slice,
    ops.GATHER: _gather,
    ops.LAYER_NORM: _layer_norm,
    ops.RMS_NORM: _rms_norm,
}


def bind_directly(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    if node.op in _ARITHMETIC and node.output.dtype.is_float:
        return _arithmetic(node, aliases)
    if node.op in _IN_PLACE and aliases.may_overwrite(node, node.inputs[0]):
        return BoundKernel(node, _IN_PLACE[node.op], node.inputs)
    return BoundKernel(node, _KERNELS.get(node.op, bind)(node), node.inputs)
