"""IF and WHILE, and the subgraphs that they call. A subgraph is read with the types of its caller's operands."""

from collections.abc import Callable, Sequence

from tico.circle.limits import within
from tico.circle.reading.operators import OperatorReader
from tico.circle.reading.sizes import SizeBuilder
from tico.ir import Builder, GraphError, Source, Value, ops
from tico.ir.control import Build, branch, loop
from tico.ir.ops.declare import expect


def _uncopied(x: Value) -> Value:
    """The writer copies an output that depends on no input, by choosing between it and itself."""
    copy = x.made_by(ops.SELECT_V2)
    return copy.inputs[1] if copy and copy.inputs[1] is copy.inputs[2] and copy.inputs[1].shape == x.shape else x


class Subgraphs:
    """Decodes the calls of one file. `open_subgraph` gives a new reader for an index."""

    def __init__(self, open_subgraph: Callable[[int], OperatorReader], callable_: range, sources: list[Source]) -> None:
        self._open, self._callable, self._sources = open_subgraph, callable_, sources
        self._callers: list[int] = []
        self._calls = 0

    def reader(self, index: int) -> OperatorReader:
        """The reader of an entry point."""
        self._callers = [index]
        return self._with_calls(self._open(index))

    def _with_calls(self, reader: OperatorReader) -> OperatorReader:
        reader.decoders = {**reader.decoders, "IF": self._branch, "WHILE": self._loop}
        return reader

    def _called(self, index: int, operands: int) -> OperatorReader:
        expect(index not in self._callers, f"subgraph {index} calls itself")
        expect(index in self._callable, f"an operator calls subgraph {index}, and there is none that it may call")
        self._calls += 1  # each call is read by itself, so a few subgraphs could otherwise stand for millions
        within("calls", self._calls)
        within("nesting", len(self._callers))
        reader = self._with_calls(self._open(index))
        inputs = reader.table["inputs"]
        fits = len(inputs) == len(set(inputs)) == operands
        expect(fits, f"subgraph {index} does not have an input for each operand of its caller")
        return reader

    def _build(self, caller: SizeBuilder, index: int, reader: OperatorReader, order: Sequence[int]) -> Build:
        """`order` has the place among the subgraph's inputs of each Value that the result is called with."""

        def build(g: Builder, *operands: Value) -> list[Value]:
            reader.g.symbols, reader.g.expressions, reader.g.nodes = caller.symbols, caller.expressions, g.nodes
            for place, x in zip(order, operands):
                tensor = reader.table["inputs"][place]
                reader.check_type(f"the caller of subgraph {index}", x, reader.computed(tensor))
                reader.values[tensor] = reader.g.clone_with(x.node) if x.node else x  # so that it follows sizes
            self._callers.append(index)
            reader.read_operators(self._sources)
            self._callers.pop()
            return [_uncopied(reader.value(tensor)) for tensor in reader.table["outputs"]]

        return build

    def _branch(
        self, g: SizeBuilder, predicate: Value, *operands: Value, then_subgraph_index: int, else_subgraph_index: int
    ) -> Sequence[Value]:
        order = range(len(operands))
        indices = then_subgraph_index, else_subgraph_index
        return branch(g, predicate, operands, *(self._build(g, i, self._called(i, len(order)), order) for i in indices))

    def _loop(
        self, g: SizeBuilder, *operands: Value, cond_subgraph_index: int, body_subgraph_index: int
    ) -> Sequence[Value]:
        """A file's body returns every operand. Those that it returns as they came are not carried in the Graph."""
        condition, body = (self._called(index, len(operands)) for index in (cond_subgraph_index, body_subgraph_index))
        inputs, outputs = body.table["inputs"], body.table["outputs"]
        if len(inputs) != len(outputs):
            raise GraphError(f"subgraph {body_subgraph_index} is a loop's body, and does not return each operand")
        carried = [place for place in range(len(inputs)) if inputs[place] != outputs[place]]
        shared = [place for place in range(len(inputs)) if inputs[place] == outputs[place]]
        step = self._build(g, body_subgraph_index, body, [*carried, *shared])

        def changed(inner: Builder, *given: Value) -> list[Value]:
            returned = step(inner, *given)
            return [returned[place] for place in carried]

        test = self._build(g, cond_subgraph_index, condition, [*carried, *shared])
        made = loop(g, [operands[place] for place in carried], [operands[place] for place in shared], test, changed)
        results = dict(zip(carried, made))
        return [results.get(place, x) for place, x in enumerate(operands)]
