"""Branches and loops."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from tico.errors import DeviceError
from tico.ir import Graph, Source, ops
from tico.kernels.registry import kernel, run_node

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)
"""When loops end, and the timeout that this came from."""


@contextmanager
def loops_end_after(seconds: float) -> Iterator[None]:
    token = _deadline.set((time.monotonic() + seconds, seconds))
    try:
        yield
    finally:
        _deadline.reset(token)


def repeat(condition: Run, body: Run, operands: Sequence[Tensor], source: Source) -> Sequence[Tensor]:
    """All the operands after the last step of a WHILE."""
    deadline, steps = _deadline.get(), 0
    while condition(operands)[0]:
        if deadline is not None and time.monotonic() > deadline[0]:
            raise DeviceError(
                f"The run timed out after {deadline[1]:g} s, in step {steps + 1:,} of the loop at {source}. "
                "If the loop is only long, raise the timeout."
            )
        carried = body(operands)
        operands, steps = [*carried, *operands[len(carried) :]], steps + 1
    return operands


def as_result(tensors: Sequence[Tensor]) -> Any:
    """A kernel returns one result by itself."""
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _run_graph(graph: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
    held = dict(zip(graph.inputs, operands))
    for node in (*graph.nodes, graph.end):
        given = [held[x] if x.data is None else x.data.tensor() for x in node.inputs]
        if node is not graph.end:
            held.update(zip(node.outputs, run_node(node, given)))
    return given


@kernel(ops.IF)
def branch(predicate: Tensor, *operands: Tensor, then_branch: Graph, else_branch: Graph) -> Any:
    return as_result(_run_graph(then_branch if predicate else else_branch, operands))


@kernel(ops.WHILE)
def loop(*operands: Tensor, condition: Graph, body: Graph) -> Any:
    source = next((node.source for node in (*condition.nodes, *body.nodes)), Source())
    last = repeat(partial(_run_graph, condition), partial(_run_graph, body), operands, source)
    return as_result(last[: len(body.outputs)])
