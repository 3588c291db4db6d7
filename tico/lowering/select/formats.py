"""Which number format each value has on the device, and how the matrix engine computes."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from functools import cached_property

from tico.ir import Graph, Node, Value, ops
from tico.ir.digits import ANGLES, COMPARISONS, PRODUCTS, RANKINGS, ROUNDINGS, Digits
from tico.lowering.fusion.activation import ACTIVATED
from tico.lowering.fusion.caches.paging import is_paged
from tico.lowering.fusion.experts import CHOICES
from tico.lowering.select.nonfinite import tested_values
from tico.lowering.select.overrides import Overrides, matrices_in
from tico.lowering.select.shortcuts import delicate_filters, layers_for_the_table
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOAT32, INT32, DataType, TtnnObject, compute_config
from tico.program.target import Target

WEIGHT_FORMATS = {"fp32": FLOAT32, "bf16": BFLOAT16, "bfp8": BFLOAT8_B, "fast": BFLOAT8_B, "bfp4": BFLOAT4_B}
FAST_COMPUTE = compute_config("HiFi2")
"""Two passes multiply all of a bfp8 matrix, by all but the last bit of a bfloat16 activation."""
_BFP4_COMPUTE = compute_config("LoFi")
"""One pass does the same for a bfp4 matrix."""

_NEED_EVERY_DIGIT = {*ANGLES, *RANKINGS, *ROUNDINGS, *COMPARISONS}
_ROUTERS = {*PRODUCTS, ACTIVATED[ops.FULLY_CONNECTED]}


class Formats:
    """Integers are int32. Floats follow the precision, and so do booleans, as 0 and 1."""

    def __init__(
        self,
        graph: Graph,
        precision: str,
        target: Target,
        overrides: Overrides | None = None,
        float32_state: Collection[str] | None = None,
        reads_weights: bool = True,
    ) -> None:
        self.reads_weights = reads_weights
        """False where chips with other shares of the weights have to make the same calls."""
        self.precision = precision
        self._overrides = overrides
        self._graph = graph
        self.float = FLOAT32 if precision == "fp32" else BFLOAT16
        self.tested = tested_values(graph)
        """The values whose NaNs and infinities have to be kept."""
        self.counted = _counted(graph)
        """The floats that are computed from integers and masks alone."""
        self.wide = _index_arithmetic(graph, self.counted) | self.tested
        """The values that are float32 at any precision."""
        if overrides and precision != "fp32":
            asked = [node for node in graph.nodes if overrides.of(node) == "fp32"]
            self.wide.update(value for node in asked for value in node.outputs if value.dtype.is_float)
        self.digits = Digits(graph, float32_state or ())
        self.wide |= _routing(graph, self.digits)
        self._rounded_for_layers = self.digits.needed - self.wide
        self.wide |= self.digits.needed
        if float32_state is not None:
            self.wide -= {x for name, x in graph.state_before.items() if name not in float32_state}
        self.compute = compute_config(target.best_fidelity)
        self.narrow_compute = compute_config("HiFi4", fp32_dest_acc_en=False)
        """For a kernel that needs the whole destination register, of which float32 accumulation leaves half."""

    def of(self, value: Value) -> DataType:
        if value.dtype.is_integer:
            return INT32
        return FLOAT32 if value in self.wide else self.float

    def of_state(self, x: Value) -> DataType:
        """A decode step reads all of a sequence's keys and values, so `fast` keeps those in block floats too."""
        is_small = self.precision == "fast" and is_paged(x) and self.of(x) is BFLOAT16
        return BFLOAT8_B if is_small else self.of(x)

    def is_wide(self, node: Node) -> bool:
        """Whether the node computes in float32 at any precision. A layer does not just because it reads coordinates."""
        touched = [x for x in (*node.inputs, *node.outputs) if x in self.wide]
        return bool(touched) and (self.digits.is_cheap(node) or not self._rounded_for_layers.issuperset(touched))

    def at(self, node: Node, value: Value) -> DataType:
        """The format in which `node` reads or makes `value`."""
        if value.dtype.is_float and self.is_wide(node):
            return FLOAT32
        return self.float if value in self._rounded_for_layers else self.of(value)

    def of_weight(self, node: Node) -> DataType:
        """The format of a product's constant matrix."""
        return WEIGHT_FORMATS[self._precision_of(node)]

    def is_fast(self, node: Node) -> bool:
        """Whether a layer may take fewer passes of the matrix engine, and a rough exp."""
        return self._precision_of(node) == "fast" and self.float is BFLOAT16 and not self.is_wide(node)

    def takes_table(self, node: Node) -> bool:
        """Whether a layer's GELU comes from a table."""
        return self.is_fast(node) and self.reads_weights and node in self._layers_for_the_table

    def compute_of_layer(self, node: Node, matrix: DataType | None = None) -> TtnnObject:
        """The compute config of a product, a convolution or attention. `matrix` is the format of a constant one."""
        if matrix is BFLOAT4_B and self.float is BFLOAT16:
            return _BFP4_COMPUTE
        return FAST_COMPUTE if self.is_fast(node) else self.compute

    def _precision_of(self, node: Node) -> str:
        asked = self._overrides.of(node) if self._overrides else self.precision
        weights = node.inputs[1:2] if asked == "fast" else ()
        return "bf16" if any(self._delicate.intersection(matrices_in(x.data)) for x in weights) else asked

    @cached_property
    def _delicate(self) -> set[Hashable]:
        return delicate_filters(self._graph)

    @cached_property
    def _layers_for_the_table(self) -> set[Node]:
        return layers_for_the_table(self._graph)


def _counted(graph: Graph) -> set[Value]:
    counted: set[Value] = set()
    for node in graph.nodes:
        varying = [x for x in node.inputs if x.data is None]
        from_integers = node.op is ops.CAST and not node.inputs[0].dtype.is_float
        from_counted = any(x in counted for x in varying) and all(x in counted or not x.dtype.is_float for x in varying)
        if from_integers or from_counted:
            counted.update(value for value in node.outputs if value.dtype.is_float)
    return counted


def _index_arithmetic(graph: Graph, counted: set[Value]) -> set[Value]:
    """The counted floats on their way to an index, a comparison or an angle.

    bfloat16 counts only to 256, so position 1001 times a rotary frequency would be off by whole radians.
    """
    wide: set[Value] = set()
    for node in reversed(graph.nodes):
        if _needs_every_digit(node) or any(value in wide for value in node.outputs):
            wide.update(x for x in node.inputs if x in counted)
    return wide


def _routing(graph: Graph, digits: Digits) -> set[Value]:
    """The floats from a router's product to its choice of experts. In bfloat16 the best scores are often equal."""
    reached = {node.inputs[0] for node in graph.nodes if node.op is CHOICES}
    wide: set[Value] = set()
    for node in reversed(graph.nodes):
        is_product = node.op in _ROUTERS
        if not reached.isdisjoint(node.outputs) and (is_product or digits.is_cheap(node) or node.op is ops.SOFTMAX):
            wide.update(x for x in node.outputs if x in reached and x.dtype.is_float)
            reached.update(() if is_product else node.inputs)
    return wide


def _needs_every_digit(node: Node) -> bool:
    return node.op in _NEED_EVERY_DIGIT or (node.op is ops.CAST and node.output.dtype.is_integer)
