"""The Graph: operators in Circle's vocabulary over typed tensors, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tico.errors import TicoError
from tico.ir.data import Data
from tico.ir.dims import Dim, Shape, product, substitute
from tico.ir.dtypes import DType, Type

_MANY_INPUTS = 64


class GraphError(TicoError):
    """Operands or attributes that an operator does not take, or a graph that is not well formed."""


@dataclass(frozen=True)
class Source:
    """Where in the user's model an operator came from."""

    file: str = ""
    line: int = 0
    text: str = ""
    module: str = ""
    """The path of the submodule, as in `named_modules()`."""
    op: str = ""
    """The ATen overload."""
    needs_float32: bool = False
    """On the example, bfloat16 spoiled this arithmetic. It is noted here since every rewrite keeps a node's source."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.module or "(no source)"


class Origin(NamedTuple):
    """The tensor of the ExportedProgram that a value holds: `node.permute(perm)`, in row-major order."""

    node: str
    perm: tuple[int, ...] | None = None
    reshaped: bool = False


class Op:
    """An operator. `infer` takes the operands and the attributes, checks them, and gives the results' types."""

    def __init__(
        self,
        name: str,
        infer: Callable[..., Type | list[Type]],
        *,
        composite: bool = False,
        may_overflow: bool = False,
        nests: bool = False,
        folds: bool = True,
        indices: Callable[[Node], tuple[Value, tuple[int, ...]]] | None = None,
    ) -> None:
        self.name = name
        self.infer = infer
        self.composite = composite
        """Circle has no such builtin, so a file holds its decomposition."""
        self.may_overflow = may_overflow
        """An integer result may need more bits than the operands have."""
        self.nests = nests
        """Its attributes are Graphs, which it runs."""
        self.folds = folds and not nests
        """Whether it may be computed in advance from constant operands. A loop need not end."""
        self.indices = indices
        """For a node with concrete shapes, the operand that holds indices, and the sizes of the indexed axes."""
        self.defaults: dict[str, Any] = getattr(infer, "__kwdefaults__", None) or {}

    def __repr__(self) -> str:
        return self.name


class Value:
    """A tensor: the result of `node`, a constant with `data`, or else an input of its graph."""

    __slots__ = ("data", "dtype", "name", "node", "origin", "shape", "uses")

    def __init__(self, shape: Shape, dtype: DType, *, name: str = "", data: Data | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.name = name
        """An input's name, or the parameter's that a constant came from."""
        self.data = data
        self.node: Node | None = None
        self.origin: Origin | None = None
        self.uses: dict[Node, int] = {}
        """The nodes that read it, and how often. Being an output of the graph counts."""

    @staticmethod
    def constant(data: Data, name: str = "") -> Value:
        return Value(data.shape, data.dtype, name=name, data=data)

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> int:
        """Raises `DynamicDimension` where the shape has a symbol."""
        return int(self.numel) * self.dtype.itemsize

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape as integers; raises `DynamicDimension` where it has a symbol."""
        return tuple(map(int, self.shape))

    @property
    def scalar(self) -> Any:
        """The number, if this is a constant with one element, or else None."""
        return self.data.array().item() if self.data is not None and self.numel == 1 else None

    def made_by(self, *ops: Op, alone: bool = False) -> Node | None:
        """The producer, if it is one of `ops`. With `alone`, only if just one node reads this value."""
        if self.node is None or self.node.op not in ops or (alone and len(self.uses) != 1):
            return None
        return self.node

    def __repr__(self) -> str:
        return f"<{self.name or (self.node.op if self.node else 'value')}: {self.type}>"


class Node:
    """One use of an operator. Optional operands come last and are simply left out."""

    __slots__ = ("attrs", "inputs", "live", "op", "outputs", "source")

    def __new__(cls, op: Op | None = None, inputs: Sequence[Value] = (), *_: Any, **__: Any) -> Node:
        return object.__new__(_WideNode if len(inputs) > _MANY_INPUTS else cls)

    def __init__(self, op: Op, inputs: Sequence[Value], attrs: Mapping[str, Any], source: Source) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = {**op.defaults, **attrs}
        self.source = source
        self.live = True
        self.outputs = tuple(Value(*result) for result in self.infer())
        for value in self.outputs:
            value.node = self
        for value in self.inputs:
            value.uses[self] = value.uses.get(self, 0) + 1

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The branches of an IF, or the condition and the body of a WHILE."""
        return tuple(self.attrs.values()) if self.op.nests else ()

    def infer(self) -> list[Type]:
        try:
            results = self.op.infer(*self.inputs, **self.attrs)
        except GraphError as error:
            operands = ", ".join(str(value.type) for value in self.inputs)
            raise GraphError(f"{self.op}({operands}): {error}") from None
        return [results] if isinstance(results, Type) else results

    def _swap(self, old: Value, new: Value) -> None:
        self.inputs = tuple([new if value is old else value for value in self.inputs])

    def replace_input(self, old: Value, new: Value) -> None:
        self._swap(old, new)
        new.uses[self] = new.uses.get(self, 0) + old.uses.pop(self)

    def remove(self) -> None:
        """Take this node out, and with it whatever only it needed."""
        pending = [self]
        while pending:
            node = pending.pop()
            node.live = False
            for value in dict.fromkeys(node.inputs):
                value.uses.pop(node, None)
                if value.node is not None and value.node.live and value.node.unused:
                    pending.append(value.node)

    @property
    def unused(self) -> bool:
        return not any(value.uses for value in self.outputs)

    def __repr__(self) -> str:
        return f"<{self.op} at {self.source}>"


class _WideNode(Node):
    """A node with many operands. It swaps one in constant time, or rewriting a concatenation would be quadratic."""

    __slots__ = ("_operands", "_places", "_tuple")
    _tuple: tuple[Value, ...]

    @property
    def inputs(self) -> tuple[Value, ...]:
        self._tuple = self._tuple or tuple(self._operands)
        return self._tuple

    @inputs.setter
    def inputs(self, values: tuple[Value, ...]) -> None:
        self._operands = list(values)
        self._tuple = values
        self._places: dict[Value, list[int]] = {}
        for place, value in enumerate(values):
            self._places.setdefault(value, []).append(place)

    def _swap(self, old: Value, new: Value) -> None:
        places, self._tuple = self._places.pop(old), ()
        self._places.setdefault(new, []).extend(places)
        for place in places:
            self._operands[place] = new


def replace_uses(old: Value, new: Value) -> None:
    for node, count in old.uses.items():
        node._swap(old, new)
        new.uses[node] = new.uses.get(node, 0) + count
    old.uses = {}


RETURN = Op("RETURN", lambda *results: [])
"""`Graph.end` has this operator. It reads the results so that they count as used, and is not in `Graph.nodes`."""


class Graph:
    """A function from inputs and state to outputs and new state.

    `state` maps a name to the value before the call and the value after it. Graphs of one model share state by name.
    """

    def __init__(
        self,
        inputs: Sequence[Value],
        nodes: Iterable[Node],
        outputs: Sequence[Value],
        state: Mapping[str, tuple[Value, Value]] | None = None,
    ) -> None:
        state = state or {}
        self.inputs = list(inputs)
        self.nodes = list(nodes)
        self.state_before = {name: before for name, (before, _) in state.items()}
        self.end = Node(RETURN, [*outputs, *(after for _, after in state.values())], {}, Source())
        self._output_count = len(outputs)
        self.prune()

    @property
    def outputs(self) -> list[Value]:
        return list(self.end.inputs[: self._output_count])

    @property
    def state_after(self) -> dict[str, Value]:
        return dict(zip(self.state_before, self.end.inputs[self._output_count :]))

    def graphs(self) -> Iterator[Graph]:
        """This Graph, and those of its branches and loops at any depth."""
        yield self
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.graphs()

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs() for node in graph.nodes)

    def state_replaced_by(self, node: Node) -> str | None:
        """The state whose new value `node` makes from its first operand, if nothing else reads that old value."""
        old = node.inputs[0]
        if old.node is not None or old.uses != {node: 1}:
            return None
        pairs = zip(self.state_before.items(), self.end.inputs[self._output_count :])
        return next((name for (name, before), after in pairs if before is old and after is node.output), None)

    def constants(self) -> Iterator[Value]:
        """Those of nested Graphs too."""
        read = dict.fromkeys(x for graph in self.graphs() for node in (*graph.nodes, graph.end) for x in node.inputs)
        return (value for value in read if value.data is not None)

    def prune(self) -> None:
        """Drop the nodes that no result needs."""
        for node in reversed(self.nodes):
            if node.live and node.unused:
                node.remove()
        self.nodes = [node for node in self.nodes if node.live]

    def copy(self, sizes: Mapping[str, Dim] | None = None) -> Graph:
        """An independent graph over the same constant data. With `sizes`, the symbols become those numbers."""
        copies: dict[Value, Value] = {}

        def sized(item: Any) -> Any:
            return item if sizes is None else substitute(item, sizes)

        def copied(value: Value) -> Value:
            if value not in copies:
                copies[value] = Value(sized(value.shape), value.dtype, name=value.name, data=value.data)
                copies[value].origin = value.origin
            return copies[value]

        nodes = []
        for node in self.nodes:
            attrs = {name: item.copy(sizes) if node.op.nests else sized(item) for name, item in node.attrs.items()}
            nodes.append(Node(node.op, [copied(value) for value in node.inputs], attrs, node.source))
            for old, new in zip(node.outputs, nodes[-1].outputs):
                copies[old], new.origin = new, old.origin
        after = self.state_after
        state = {name: (copied(before), copied(after[name])) for name, before in self.state_before.items()}
        return Graph([copied(v) for v in self.inputs], nodes, [copied(v) for v in self.outputs], state)
