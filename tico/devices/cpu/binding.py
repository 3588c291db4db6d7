"""A node with the kernel that was chosen for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tico.devices.cpu.weights import PackedWeights
from tico.devices.host import HostState
from tico.ir import Node, Value
from tico.kernels import bind


class Context(NamedTuple):
    """What the schedules of one session share."""

    weights: PackedWeights
    state: HostState


class BoundKernel(NamedTuple):
    node: Node
    kernel: Callable[..., Any]
    operands: Sequence[Value]
    """The values that are passed to the kernel. It has captured the node's other inputs, such as weights."""


def bind_plainly(node: Node) -> BoundKernel:
    return BoundKernel(node, bind(node), node.inputs)
