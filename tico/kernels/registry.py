"""The table of kernels. A kernel has its operator's signature, with tensors for values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tico.errors import InputError
from tico.ir import Node, Op, ops
from tico.support.arguments import as_tuple

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

KERNELS: dict[Op, Callable[..., Any]] = {}

KERNEL_ERRORS = (IndexError, RuntimeError)
"""What torch raises for an index out of range, an integer division by zero, or too little memory."""


def kernel(op: Op) -> Callable[[Kernel], Kernel]:
    def register(function: Kernel) -> Kernel:
        KERNELS[op] = function
        return function

    return register


def activated(result: Tensor, activation: str) -> Tensor:
    """Apply a fused activation, in place, to a result that the kernel has just made."""
    if activation == "NONE":
        return result
    low, high = ops.ACTIVATIONS[activation]
    return result.clamp_(*(None if bound is None else int(bound) for bound in (low, high)))


def bind(node: Node) -> Callable[..., Any]:
    """A function from the node's operands to its result, or to a tuple where it has several."""
    function = KERNELS[node.op]
    return partial(function, **node.attrs) if node.attrs else function


def failure(node: Node, error: Exception) -> InputError:
    return InputError(f"{node.op} at {node.source} cannot compute with these values: {error}")


def run_node(node: Node, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The results of a node whose shapes are concrete."""
    try:
        with torch.autocast("cpu", enabled=False):
            result = bind(node)(*operands)
    except KERNEL_ERRORS as error:
        raise failure(node, error) from error
    return as_tuple(result)
