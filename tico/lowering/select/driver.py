"""Walks a Graph and gives each node to its rules, then to its decomposition, and last to the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tico.errors import TicoError
from tico.ir import Data, Graph, Node, Value, ops
from tico.ir.decompositions import decompose
from tico.ir.digits import is_short_product
from tico.lowering.fusion.caches.paging import is_paged
from tico.lowering.plan.schedule import final_downloads
from tico.lowering.rules.activation import separate_activation
from tico.lowering.rules.short_products import product_by_elements
from tico.lowering.select.formats import Formats
from tico.lowering.select.layouts import note_preferred_layouts
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.nonfinite import RESTORES
from tico.lowering.select.refusals import Refusals
from tico.lowering.select.registry import RULES, Rule
from tico.program.calls import Refused, refuse_unless, written_operand
from tico.program.sharding import LARGEST_SHARD
from tico.program.specs import TILE, Spec
from tico.program.steps import Call, DeviceTensor, HostTensor, Program
from tico.program.target import Target
from tico.rewrites.constants.folding import FoldingBuilder, folded
from tico.support.arguments import as_tuple

if TYPE_CHECKING:
    import torch

_DECOMPOSITION = Rule(lambda tt, *operands, **attrs: decompose(tt.g, tt.node), sharded=True)


def _restore_nan(tt: Lowerer, *operands: Value, **attrs: Any) -> Value:
    tt.formats.tested.remove(tt.result)  # or the operator would be restored again among its own pieces
    return RESTORES[tt.node.op](tt.g, tt.node)


def _is_alike(node: Node, other: Node) -> bool:
    is_same = node.op is other.op and node.attrs == other.attrs
    return is_same and [x.type for x in node.inputs] == [x.type for x in other.inputs]


class Driver:
    def __init__(self, formats: Formats, target: Target, refusals: Refusals) -> None:
        self.tt = Lowerer(formats, target, self._lower_pieces)
        self._refusals = refusals
        self._may_use_host = True
        self._applying: list[tuple[Rule, Node]] = []

    def run(self, graph: Graph, initial: Mapping[str, Data]) -> Program:
        tt = self.tt
        tt.node = graph.end
        for x in graph.inputs:
            tt.bind(x, tt.input(x.static_shape, str(x.dtype), x.name))
        states = {}
        for name, x in graph.state_before.items():
            spec = Spec(x.static_shape or (1,), tt.formats.of_state(x), TILE)
            states[name] = tt.state(name, partial(_initial_state, initial, name), spec, is_paged(x))
            tt.bind(x, states[name])
        self._lower_all(graph.nodes)
        tt.node, tt.source = graph.end, None
        tt.program.outputs = [tt.on_host(x) for x in graph.outputs]
        self._store(states, graph.state_after)
        return tt.program

    def _store(self, states: Mapping[str, DeviceTensor], after: Mapping[str, Value]) -> None:
        """Write each state's new value into its buffer, having first saved what is still to be read from those."""
        tt = self.tt
        new = {state: tt.tiles(after[name], dtype=state.dtype) for name, state in states.items()}
        in_place = {call.results[0]: written_operand(call) for call in tt.program.calls}
        changed = {state: tensor for state, tensor in new.items() if state not in (tensor, in_place.get(tensor))}
        if not changed:
            return

        def saved(tensor: DeviceTensor) -> DeviceTensor:
            return tt.clone(tensor) if tt.buffers.owner(tensor) in changed else tensor

        for download in final_downloads(tt.program):
            download.tensor = saved(download.tensor)
        for state, tensor in [(state, saved(tensor)) for state, tensor in changed.items()]:
            tt.copy(tensor, state)

    def _lower_all(self, nodes: Sequence[Node]) -> None:
        note_preferred_layouts(nodes, self.tt.preferred_layouts)
        for node in nodes:
            self._lower(node)
            self.tt.lowered.add(node)

    def _lower_pieces(self) -> None:
        """Lower the nodes that the current rule has made."""
        tt = self.tt
        pieces, tt.g.nodes = tt.g.nodes, []
        if tt.is_wide:
            tt.formats.wide.update(x for piece in pieces for x in piece.outputs if x.dtype.is_float)
        if not tt.formats.tested.isdisjoint(tt.node.outputs):
            tt.formats.tested.update(x for piece in pieces for x in piece.outputs if x.dtype.is_float)
        self._lower_all(pieces)

    def _rules_for(self, node: Node) -> list[Rule]:
        rules = [*RULES.get(node.op, ()), *[_DECOMPOSITION] * node.op.composite]
        if is_short_product(node) and node.output in self.tt.formats.digits.needed:
            return [Rule(product_by_elements), *rules]
        if self.tt.formats.tested.isdisjoint(node.outputs):
            return rules
        if node.attrs.get("activation", "NONE") != "NONE":
            return [Rule(separate_activation), *rules]
        return [Rule(_restore_nan), *rules] if node.op in RESTORES else rules

    def _lower(self, node: Node) -> None:
        if (constants := folded(node)) is not None:  # a piece of a decomposition
            for value, constant in zip(node.outputs, constants):
                value.data = constant.data
            return
        if node.op is not ops.TRIM and all(value.numel == 0 for value in node.outputs):
            for value in node.outputs:
                self.tt.bind(value, HostTensor(value.static_shape, str(value.dtype), constant=partial(_empty, value)))
            return
        rules = self._rules_for(node)
        if self._may_use_host and (known := self._refusals.of(node)) is not None:
            if node.op.name in ops.BY_NAME:
                return self._run_on_host(node, str(known), known.call)
            # The CPU has no fused operators. The last rule of each writes it in ordinary ones.
            rules = [Rule(separate_activation)] if "activation" in node.attrs else rules[-1:]
        reasons, calls = [], []
        for rule in rules:
            try:
                return self._apply(rule, node)
            except Refused as refusal:
                reasons.append(str(refusal))
                calls.append(refusal.call)
        reason = reasons[0] if reasons else f"ttnn has nothing like {node.op}"
        if node.op.composite and reasons[-1] != reason:
            reason += f", and in its decomposition {reasons[-1]}"
        if not self._may_use_host:
            raise Refused(reason)
        self._run_on_host(node, reason, calls[0] if calls else None)

    def _apply(self, rule: Rule, node: Node) -> None:
        tt = self.tt
        # Two rules may each hand an operator to the other, as those of GATHER do when neither can finish it.
        repeats = sum(earlier == rule and _is_alike(node, other) for earlier, other in self._applying)
        refuse_unless(repeats < 2, "its rules lead back to it")
        self._applying.append((rule, node))
        outer = tt.node, tt.source, tt.layout, tt.g, tt.serves, self._may_use_host
        tt.node, tt.source, tt.layout, tt.g = node, node.source, rule.layout, FoldingBuilder(node.source)
        tt.serves = node if self._may_use_host else tt.serves
        # One host step for the operator is better than several for its pieces, but the CPU has no fused operators.
        self._may_use_host &= node.op.name not in ops.BY_NAME
        try:
            with tt.attempt():
                if rule.sharded:
                    tt.make_room(LARGEST_SHARD)
                else:
                    tt.spill()
                results: Any = rule.apply(tt, *node.inputs, **node.attrs)
                results = as_tuple(results)
                for value, result in zip(node.outputs, results, strict=True):
                    if isinstance(result, Value) and value in tt.preferred_layouts:
                        tt.preferred_layouts.setdefault(result, tt.preferred_layouts[value])
                self._lower_pieces()
                for value, result in zip(node.outputs, results):
                    tt.bind(value, result)
        except Refused:
            tt.lowered.update(tt.g.nodes)
            raise
        finally:
            tt.node, tt.source, tt.layout, tt.g, tt.serves, self._may_use_host = outer
            self._applying.pop()

    def _run_on_host(self, node: Node, reason: str, refused: Call | None) -> None:
        tt = self.tt
        tt.source = node.source
        results = [HostTensor(value.static_shape, str(value.dtype)) for value in node.outputs]
        tt.host(node, [tt.on_host(x) for x in node.inputs], results, reason, refused)
        for value, result in zip(node.outputs, results):
            tt.bind(value, result)


def _initial_state(initial: Mapping[str, Data], name: str) -> torch.Tensor:
    if name not in initial:
        raise TicoError(f"The state {name} has no first value: pass the model's state to lower().")
    return initial[name].tensor()


def _empty(value: Value) -> torch.Tensor:
    import torch

    return torch.empty(value.static_shape, dtype=value.dtype.to_torch(), device="cpu")
