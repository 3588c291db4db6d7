"""The Graph of a branch or a loop as a Program, whose operands and results stay on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tico.ir import Builder, Data, Graph, Source, Type, Value
from tico.ir.control import inline
from tico.ir.ops.declare import fused
from tico.lowering.select.driver import Driver
from tico.lowering.select.registry import lowers
from tico.program.specs import FLOAT32, Spec
from tico.program.steps import DeviceTensor, Program, Yield


@fused()
def WIDE_RESULT(x: Value, *, keeps_nan: bool) -> Type:
    """`x`. It stands for the readers outside, which need its digits, and with `keeps_nan` test it for NaN."""
    return x.type


lowers(WIDE_RESULT, sharded=True)(lambda tt, x, keeps_nan: x)


@dataclass(frozen=True)
class Boundary:
    operands: Sequence[Spec | None]
    """None for one that comes from the host."""
    results: Sequence[Spec] = ()
    """With none, the outputs go to the host, as a loop's condition does."""
    keeps_nan: bool = False

    @property
    def float32_state(self) -> frozenset[str]:
        return frozenset(str(place) for place, spec in enumerate(self.operands) if spec and spec.dtype is FLOAT32)

    def around(self, graph: Graph, source: Source) -> Graph:
        """A copy of `graph` to lower. An operand on the device is a state there, which it leaves unchanged."""
        g = Builder(replace(source, needs_float32=True))
        operands = [Value(*x.type, name=x.name) for x in graph.inputs]
        outputs = inline(g, graph, operands)
        for place, (x, spec) in enumerate(zip(outputs, self.results)):
            if spec.dtype is FLOAT32 and x.dtype.is_float:
                outputs[place] = g.op(WIDE_RESULT, x, keeps_nan=self.keeps_nan)
        state = {str(place): (x, x) for place, x in enumerate(operands) if self.operands[place]}
        return Graph([x for x, spec in zip(operands, self.operands) if not spec], g.nodes, outputs, state)


class NestedDriver(Driver):
    def __init__(self, boundary: Boundary, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.boundary = boundary

    def run(self, graph: Graph, initial: Mapping[str, Data]) -> Program:
        tt, program = self.tt, self.tt.program
        tt.node = graph.end
        for x in graph.inputs:
            tt.bind(x, tt.input(x.static_shape, str(x.dtype)))
        for x, spec in zip(graph.state_before.values(), filter(None, self.boundary.operands), strict=True):
            program.arguments.append(DeviceTensor(replace(spec, fill=None)))
            tt.bind(x, program.arguments[-1])
        self._lower_all(graph.nodes)
        tt.node, tt.source = graph.end, None
        if self.boundary.results:
            self._yield(graph.outputs)
        else:
            program.outputs = [tt.on_host(x) for x in graph.outputs]
        return program

    def _yield(self, outputs: Sequence[Value]) -> None:
        """The caller frees each result, so each needs a buffer of its own."""
        tt, results = self.tt, []
        wanted = zip(outputs, self.boundary.results)
        tensors = [tt.get(x, spec.layout, shape=spec.shape, dtype=spec.dtype) for x, spec in wanted]
        taken = {*tt.program.arguments, *(weight.tensor for weight in tt.program.weights)}
        for tensor in tensors:
            results.append(tt.clone(tensor) if tt.buffers.owner(tensor) in taken else tensor)
            taken.add(tt.buffers.owner(results[-1]))
        tt.program.steps.append(Yield(tuple(results)))
