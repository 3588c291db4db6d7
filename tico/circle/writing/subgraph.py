"""From a Graph to a Circle subgraph: decomposing operators, and computing dynamic sizes from SHAPE."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import reduce
from typing import Any

from tico.circle.notes import origin_to_name, to_json
from tico.circle.options import set_options, tensor_type
from tico.circle.writing.container import Buffers
from tico.circle.writing.encode import encode
from tico.circle.writing.quantized import QuantizedOperand
from tico.circle.writing.versions import version_of
from tico.errors import ExportError
from tico.ir import Dim, DType, Graph, Node, Source, Type, Value, ops
from tico.ir.data import literal
from tico.ir.decompositions import Decomposer
from tico.ir.dims import Apply, Atom, Symbol, as_linear, is_static
from tico_schema import circle as schema

Indices = dict[Value, int]

_INT32_RANGE = range(-(2**31), 2**31)
_BUILTIN_OF_FUNCTION = {"floordiv": "FLOOR_DIV", "max": "MAXIMUM", "min": "MINIMUM"}
_SIZE = Type((1,), DType.INT32)
_SUBGRAPH_OPTIONS = {
    "then_branch": "then_subgraph_index",
    "else_branch": "else_subgraph_index",
    "condition": "cond_subgraph_index",
    "body": "body_subgraph_index",
}


class Subgraph:
    """`others` has all subgraphs of the file, in order. Those that this one calls are added to it."""

    def __init__(
        self, buffers: Buffers, decomposer: Decomposer, opcode: Callable[[str, int], int], others: list["Subgraph"]
    ) -> None:
        self.spans: list[Any] = []
        self.sources: list[Source] = []
        """One for each operator."""
        self._buffers, self._decomposer, self._opcode, self._others = buffers, decomposer, opcode, others
        self.table = schema.SubGraphT(tensors=[], operators=[])
        self._source = Source()
        self._made: dict[Hashable, int] = {}
        self._symbols: dict[Symbol, tuple[int, Value, int]] = {}
        self._given_symbols: Sequence[Symbol] = ()

    def write(self, name: str, graph: Graph, state_prefix: str) -> Any:
        names = {value: value.name for value in graph.inputs}
        names |= {value: state_prefix + key for key, value in graph.state_before.items()}
        indices = {value: self._tensor(value.type, label) for value, label in names.items()}
        for value in graph.inputs:
            for axis, dim in enumerate(value.shape):
                if linear := as_linear(dim):
                    self._symbols.setdefault(linear[0], (indices[value], value, axis))
        self.table.name, self.table.inputs = name, [indices[value] for value in names]
        self._write_nodes(graph, indices)
        return self.table

    def _write_called(self, name: str, graph: Graph, symbols: Sequence[Symbol]) -> None:
        """The dynamic sizes are further inputs, since the operands' shapes need not give them."""
        indices = {value: self._tensor(value.type, value.name) for value in graph.inputs}
        self._made |= {each: self._tensor(_SIZE, each.name) for each in symbols}
        self._given_symbols = symbols
        self.table.name, self.table.inputs = name, list(range(len(self.table.tensors)))
        varying = set(graph.inputs)
        for node in graph.nodes:
            varying.update(() if varying.isdisjoint(node.inputs) else node.outputs)
        self._write_nodes(graph, indices, set(graph.outputs) - varying)

    def _write_nodes(self, graph: Graph, indices: Indices, fixed: Collection[Value] = ()) -> None:
        """LiteRT computes the `fixed` outputs when it opens the file, and its IF and WHILE then free them twice."""
        for node in graph.nodes:
            self._source = node.source
            self._node(node, indices)
        self.table.outputs = []
        edges = set(self.table.inputs)
        for value in graph.end.inputs:
            index = self._index(value, indices)
            if value in fixed:  # it never computes a SELECT_V2 in advance
                flag = self._index(Value.constant(literal(True, DType.BOOL)), {})
                index = self._single("SELECT_V2", [flag, index, index], value.type)
            elif index in edges and value.node is not None and value.node.op is ops.TRIM:
                self._builtin(value.node, indices)
                index = indices[value]
            elif index in edges or (self._is_constant(index) and not value.made_by(ops.TRIM)):
                # Runtimes expect each output to be a tensor of its own that an operator writes.
                index = self._single("RESHAPE", [index, self._integers(value.shape)], value.type)
            self.table.outputs.append(index)
            edges.add(index)

    def _control(self, node: Node, indices: Indices) -> None:
        symbols, options = [*self._symbols, *self._given_symbols], {}
        for name, graph in node.attrs.items():
            index = options[_SUBGRAPH_OPTIONS[name]] = len(self._others)
            self._others.append(called := Subgraph(self._buffers, self._decomposer, self._opcode, self._others))
            called._source = self._source
            called._write_called(f"{name}_{index}", graph, symbols)
            if name == "body":  # it returns every operand
                called.table.outputs += called.table.inputs[len(node.outputs) :]
        operands = [*(self._index(value, indices) for value in node.inputs), *map(self._factor, symbols)]
        types = [value.type for value in (node.outputs if node.op is ops.IF else node.inputs)]
        results = [self._tensor(kind) for kind in types + [_SIZE] * len(symbols) * (node.op is ops.WHILE)]
        indices.update(zip(node.outputs, results))
        self._operator(node.op.name, operands, results, options, 1)

    def _is_constant(self, index: int) -> bool:
        tensor = self.table.tensors[index]
        return tensor.buffer != 0 or 0 in tensor.shape

    def _tensor(self, kind: Type, name: str = "", buffer: int = 0) -> int:
        index = len(self.table.tensors)
        shape = [dim if isinstance(dim, int) else 1 for dim in kind.shape]
        if any(dim not in _INT32_RANGE for dim in shape):
            raise ExportError(f"A tensor at {self._source} is {kind}, and Circle's dimensions end at 2**31. Split it.")
        tensor = schema.TensorT(shape, tensor_type(kind.dtype), buffer, name or f"%{index}", hasRank=True)
        if not is_static(kind.shape):
            tensor.shapeSignature = [dim if isinstance(dim, int) else -1 for dim in kind.shape]
        self.table.tensors.append(tensor)
        return index

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _index(self, value: Value, indices: Indices) -> int:
        if value.data is None:
            return indices[value]
        buffer = self._buffers.add(value.data)
        return self._once((buffer, value.type), lambda: self._tensor(value.type, value.name, buffer))

    def _operator(
        self, builtin: str, inputs: list[int], outputs: list[int], options: dict[str, Any], version: int
    ) -> None:
        operator = schema.OperatorT(self._opcode(builtin, version), inputs, outputs)
        set_options(operator, builtin, options)
        self.table.operators.append(operator)
        self.sources.append(self._source)

    def _single(self, builtin: str, inputs: list[int], result: Type, **options: Any) -> int:
        index = self._tensor(result)
        self._operator(builtin, inputs, [index], options, 1)
        return index

    def _node(self, node: Node, indices: Indices) -> None:
        first_new = len(self.table.tensors)
        decomposition = self._decomposer(node)
        if node.op.nests:
            self._control(node, indices)
        elif decomposition is None:
            self._builtin(node, indices)
        else:
            operands = [self._index(value, indices) for value in node.inputs]
            first_new, inner = len(self.table.tensors), dict(zip(decomposition.inputs, operands))
            for part in decomposition.nodes:
                (self._control if part.op.nests else self._builtin)(part, inner)
            results = [self._index(value, inner) for value in decomposition.outputs]
            indices.update(zip(node.outputs, results))
            attrs = {key: to_json(item) for key, item in node.attrs.items()}
            self.spans.append([node.op.name, attrs, operands, results])
        for value in node.outputs:
            if value.origin and indices[value] >= first_new and not self._is_constant(indices[value]):
                self.table.tensors[indices[value]].name = origin_to_name(value.origin)

    def _operand(self, item: Any, indices: Indices) -> int:
        if isinstance(item, QuantizedOperand):
            codes = item.node.inputs[0]
            index = self._tensor(codes.type, codes.name, self._buffers.add(item.stored))
            item.describe(self.table.tensors[index])
            return index
        return -1 if item is None else self._index(item, indices) if isinstance(item, Value) else self._integers(item)

    def _builtin(self, node: Node, indices: Indices) -> None:
        if node.op is ops.DIMS:
            indices[node.output] = self._integers(node.attrs["values"])
            return
        encoded = encode(node)
        operands = [self._operand(item, indices) for item in encoded.operands]
        results = [self._tensor(value.type) for value in node.outputs]
        if node.op is ops.TRIM:
            tensor = self.table.tensors[results[0]]
            sizes = enumerate(tensor.shapeSignature or tensor.shape)
            tensor.shapeSignature = [-1 if axis in node.attrs["axes"] else size for axis, size in sizes]
        indices.update(zip(node.outputs, results))
        self._operator(encoded.builtin, operands, results, encoded.options, version_of(encoded.builtin, node))

    # Sizes as int32 tensors. Each dimension is computed once, as a vector of one element.

    def _integers(self, item: Any) -> int:
        return self._once(("integers", item), lambda: self._make_integers(item))

    def _make_integers(self, item: Any) -> int:
        if is_static(item):
            data = literal(item, DType.INT64)
            if data.nbytes and int(abs(data.array()).max()) not in _INT32_RANGE:
                raise ExportError(f"A size at {self._source} is beyond Circle's int32: {item}.")
            return self._index(Value.constant(literal(item, DType.INT32)), {})
        if not isinstance(item, tuple):
            return self._single("RESHAPE", [self._integers((item,)), self._integers(())], Type((), DType.INT32))
        if isinstance(item[0], tuple):
            shape = (len(item), len(item[0]))
            return self._single(
                "RESHAPE", [self._integers(sum(item, ())), self._integers(shape)], Type(shape, DType.INT32)
            )
        if len(item) > 1:
            parts = [self._integers((dim,)) for dim in item]
            return self._single("CONCATENATION", parts, Type((len(item),), DType.INT32), axis=0)
        return self._combined("ADD", [self._term(atoms, n) for atoms, n in item[0].terms])

    def _combined(self, builtin: str, sizes: Sequence[int]) -> int:
        return reduce(lambda a, b: self._once((builtin, a, b), lambda: self._single(builtin, [a, b], _SIZE)), sizes)

    def _term(self, atoms: Sequence[Atom], coefficient: int) -> int:
        factors = list(map(self._factor, atoms))
        return self._combined("MUL", factors if atoms and coefficient == 1 else [*factors, self._size(coefficient)])

    def _factor(self, atom: Atom) -> int:
        return self._once(atom, lambda: self._atom(atom))

    def _size(self, dim: Dim) -> int:
        return self._integers((dim,))

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Apply):
            return self._combined(_BUILTIN_OF_FUNCTION[atom.function], [self._size(atom.left), self._size(atom.right)])
        index, value, axis = self._symbols[atom]
        _, scale, offset = as_linear(value.shape[axis]) or (atom, 1, 0)
        kind = Type((value.rank,), DType.INT32)
        shape = self._once(("shape", index), lambda: self._single("SHAPE", [index], kind, out_type=DType.INT32))
        size = self._single("SLICE", [shape, self._size(axis), self._size(1)], _SIZE)
        if offset:
            size = self._combined("SUB", [size, self._size(offset)])
        return size if scale == 1 else self._combined("FLOOR_DIV", [size, self._size(scale)])
