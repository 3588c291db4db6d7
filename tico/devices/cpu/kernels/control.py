"""Branches and loops, with a schedule for each of their Graphs. Their results share memory with nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tico.devices.cpu.binding import BoundKernel
from tico.devices.cpu.schedule import Schedule
from tico.devices.cpu.weights import dense_copy
from tico.ir import Graph, Node, ops
from tico.kernels.control import as_result, repeat


def bind_control(node: Node, schedule: Callable[[Graph], Schedule]) -> BoundKernel:
    run = {name: schedule(graph.copy()).run for name, graph in node.attrs.items()}

    def branch(predicate: Tensor, *operands: Tensor) -> Any:
        return as_result(run["then_branch" if predicate else "else_branch"](operands))

    def loop(*operands: Tensor) -> Any:
        last = repeat(run["condition"], run["body"], operands, node.source)
        carried = last[: len(node.outputs)]
        return as_result([*map(dense_copy, carried)] if last is operands else carried)

    return BoundKernel(node, branch if node.op is ops.IF else loop, node.inputs)
