"""The top k of a router. Circle takes the first among equals, and PyTorch whichever its algorithm leaves."""

import torch
from torch import Tensor

from tico.devices.cpu.aliases import Aliases
from tico.devices.cpu.binding import BoundKernel, Context, bind_plainly
from tico.ir import Node, Value, ops


def _chooses_experts(indices: Value) -> bool:
    return any(
        reader.op is ops.EXPERTS_IN or (reader.op in (ops.CAST, ops.RESHAPE) and _chooses_experts(reader.output))
        for reader in indices.uses
    )


def bind_top_k(node: Node, context: Context, aliases: Aliases) -> BoundKernel:
    """A router's bfloat16 scores are often equal. Among those it takes the experts that PyTorch takes."""

    def top_k(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = torch.topk(x, node.attrs["k"])
        return values, indices.int()

    return BoundKernel(node, top_k, node.inputs) if _chooses_experts(node.outputs[1]) else bind_plainly(node)
