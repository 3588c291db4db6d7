"""How a subgraph is called: its inputs, outputs, state, conditions and Python structure."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tico.circle.flat import Table
from tico.circle.limits import within
from tico.circle.notes import dim_from_json, tree_from_json
from tico.circle.reading.memory import peak_bytes
from tico.circle.reading.operands import check_operands
from tico.circle.reading.operators import DYNAMIC, OperatorReader
from tico.ir import Dim, DType, Entry, Graph, GraphError, Parameter, Shape, Source, Sym, Tree, Value, ops
from tico.ir.dims import Apply, as_linear, maximum, surely_at_most, symbol
from tico.ir.ops.declare import expect, same_shape

_SAMSUNG_INPUT_PREFIX = "tico::"


class _CheckedGraph(Graph):
    """A Graph that is checked again when it is prepared to run, since only then are all sizes and weights known."""

    def copy(self, sizes: Mapping[str, Dim] | None = None) -> Graph:
        try:
            graph = super().copy(sizes)
        except ZeroDivisionError:
            raise GraphError("a size is divided by zero") from None
        if sizes:
            within("memory", peak_bytes(graph))
        if sizes is not None:
            check_operands(graph, math.inf)
        return graph


def _distinct(names: Iterable[str], side: str) -> list[str]:
    """Refuse duplicate names, since arguments and saved results go by name."""
    taken: dict[str, None] = {}
    for place, name in enumerate(names):
        name = name or f"{side}_{place}"
        while name in taken:
            name += f"_{place}"
        taken[name] = None
    return list(taken)


def _names(reader: OperatorReader, signature: Table | None, side: str) -> list[str]:
    """The names of the inputs or of the outputs."""
    signed = {item["tensor_index"]: item["name"] for item in signature[side]} if signature else {}
    expect(signed.keys() <= set(reader.table[side]), f"a signature names a tensor that is not among the {side}")
    return [signed.get(index) or reader.tensor(index)["name"] for index in reader.table[side]]


def _halves(reader: OperatorReader, side: str) -> dict[int, DType]:
    """The inputs or outputs that a file for LiteRT has in float32, with the dtypes that the model has."""
    halves = {place: DType(name) for place, name in (reader.notes or {}).get("halves", {}).get(side, ())}
    indices = reader.table[side]
    for place, dtype in halves.items():
        fits = place < len(indices) and dtype.is_half and reader.declared(indices[place]).dtype is DType.FLOAT32
        expect(fits, f"its metadata calls one of the {side} a half float that is none")
    return halves


def _input_shapes(reader: OperatorReader) -> list[Shape]:
    indices = reader.table["inputs"]
    declared = [reader.declared(index).shape for index in indices]
    if reader.notes is None:
        return [
            tuple(symbol(f"s{index}_{axis}") if dim is DYNAMIC else dim for axis, dim in enumerate(shape))
            for index, shape in zip(indices, declared)
        ]
    noted, state = reader.notes["shapes"], len(reader.notes["state"])
    expect(len(noted) + state == len(indices), "its metadata does not have a shape for each input")
    expect(all(len(a) == len(b) for a, b in zip(noted, declared)), "its metadata gives an input another rank")
    shapes = [tuple(dim_from_json(dim, reader.g.expressions) for dim in shape) for shape in noted]
    shapes += declared[len(noted) :]
    marked = [tuple(DYNAMIC if isinstance(dim, Sym) else dim for dim in shape) for shape in shapes]
    expect(marked == declared, "its metadata gives an input another shape")
    expect(all(dim is not DYNAMIC for shape in shapes for dim in shape), "a state has a dynamic dimension")
    return shapes


def _inputs(reader: OperatorReader, signature: Table | None) -> list[Value]:
    g, indices = reader.g, reader.table["inputs"]
    expect(len(set(indices)) == len(indices), "an input is listed twice")
    shapes, halves = _input_shapes(reader), _halves(reader, "inputs")
    g.symbols = frozenset(linear[0] for shape in shapes for dim in shape if (linear := as_linear(dim)))
    expect(len({each.name for each in g.symbols}) == len(g.symbols), "a dynamic dimension has two ranges")
    names = _names(reader, signature, "inputs")
    if reader.notes is None:
        names = [name.removeprefix(_SAMSUNG_INPUT_PREFIX) for name in names]
    inputs = []
    for place, (index, shape, name) in enumerate(zip(indices, shapes, _distinct(names, "input"))):
        expect(g.can_compute(shape), f"the shape of {name} has a symbol that no input gives")
        g.expressions.check_product(shape)
        dtype = reader.declared(index).dtype
        inputs.append(Value(shape, halves.get(place, dtype), name=name))
        reader.values[index] = reader.received(index, g.cast(inputs[-1], dtype))
    return inputs


def _divisors(dim: Dim) -> Iterator[Dim]:
    """The divisors in `dim` that may be 0, the innermost first."""
    for atom in (atom for atoms, _ in (dim.terms if isinstance(dim, Sym) else ()) for atom in atoms):
        if isinstance(atom, Apply):
            yield from (*_divisors(atom.left), *_divisors(atom.right))
            if atom.function == "floordiv" and not surely_at_most(1, atom.right):
                yield atom.right


def _guarded(conditions: Iterable[Dim]) -> list[Dim]:
    """The conditions, each after new ones that keep it from dividing by zero."""
    guarded: list[Dim] = []
    for condition in conditions:
        guarded += [*(maximum(divisor, -divisor) - 1 for divisor in _divisors(condition)), condition]
    return list(dict.fromkeys(guarded))


def _check_structure(entry: Entry) -> None:
    inputs, outputs = entry.graph.inputs, entry.graph.outputs
    expect(len({p.name for p in entry.parameters}) == len(entry.parameters), "two arguments have one name")
    leaves = [leaf for p in entry.parameters for leaf in p.tree.leaves() if leaf.kind != "constant"]
    places = sorted(leaf.value if leaf.kind == "tensor" else -1 for leaf in leaves)
    expect(places == list(range(len(inputs))), "its arguments do not hold each input once")
    for leaf in entry.result.leaves():
        if leaf.kind != "constant":
            expect(leaf.value < len(outputs), f"its result holds output {leaf.value}, and there is none")
            expect(leaf.kind == "tensor" or not outputs[leaf.value].rank, "a number in its result is a tensor")
    for old, new in entry.written_inputs.items():
        expect(old < len(inputs) and new < len(outputs), "it writes to an input, or from an output, that there is not")
    whole = {p.tree.value for p in entry.parameters if p.tree.kind == "tensor"}
    expect(entry.defaults.keys() <= whole, "it has a default for an input that is no argument")
    expect(all(map(entry.can_size, entry.defaults)), "an optional input has a size that no other input gives")


def _replacing(entry: Entry) -> Iterator[Dim]:
    """Conditions under which each written input and each state gets a value of its own type."""
    graph, outputs = entry.graph, entry.graph.outputs
    written = [(graph.inputs[old], outputs[new]) for old, new in entry.written_inputs.items()]
    for old, new in (*written, *zip(graph.state_before.values(), graph.state_after.values())):
        if old.dtype is not new.dtype or not same_shape(old.shape, new.shape):
            raise GraphError(f"it writes {new.type} to {old.name}, which is {old.type}")
        yield from (margin for a, b in zip(old.shape, new.shape) if a != b for margin in (a - b, b - a))


def check_trimmed(entry: Entry, notes: dict[str, Any] | None) -> None:
    """Only the caller may get a tensor whose size is computed from data, since its type is just a bound."""
    graph, places = entry.graph, (notes or {}).get("trimmed", ())
    expect(all(place < len(graph.outputs) for place in places), "its metadata trims an output that there is not")
    kept = {*graph.state_after.values(), *(graph.outputs[place] for place in entry.written_inputs.values())}
    for node in (node for node in graph.all_nodes() if node.op is ops.TRIM):
        is_result = list(node.output.uses) == [graph.end] and node.output not in kept
        expect(is_result, "an operand that fixes a shape is computed from data, and not just for a result")


def read_entry(reader: OperatorReader, signature: Table | None, sources: list[Source]) -> Entry:
    g, notes = reader.g, reader.notes
    inputs = _inputs(reader, signature)
    reader.read_operators(sources)
    outputs = [reader.returned(index) for index in reader.table["outputs"]]
    for place, dtype in _halves(reader, "outputs").items():
        if (trim := outputs[place].made_by(ops.TRIM)) is None:
            outputs[place] = g.cast(outputs[place], dtype)
        else:
            outputs[place] = g.clone_with(trim, g.cast(trim.inputs[0], dtype), trim.inputs[1])
    names = _distinct(_names(reader, signature, "outputs"), "output")
    if notes is None:
        expect(outputs, "its graph has no outputs")
        leaves = tuple(Tree("tensor", place) for place in range(len(outputs)))
        parameters = [Parameter(value.name, Tree("tensor", place)) for place, value in enumerate(inputs)]
        result = leaves[0] if len(leaves) == 1 else Tree("tuple", children=leaves)
        return Entry(_CheckedGraph(inputs, g.nodes, outputs), parameters, result, names)
    given, returned = len(notes["shapes"]), len(outputs) - len(notes["state"])
    state = dict(zip(notes["state"], zip(inputs[given:], outputs[max(returned, 0) :])))
    expect(len(state) == len(notes["state"]), "a state is listed twice, or has no output")
    entry = Entry(
        _CheckedGraph(inputs[:given], g.nodes, outputs[:returned], state),
        [Parameter(name, tree_from_json(tree), only) for name, tree, only in notes["parameters"]],
        tree_from_json(notes["result"]),
        names[:returned],
        dict(notes["written_inputs"]),
        defaults=dict(notes.get("defaults", ())),
    )
    _check_structure(entry)
    conditions = tuple(dim_from_json(item, g.expressions) for item in notes["conditions"])
    expect(g.can_compute(conditions), "a condition has a symbol that no input gives")
    entry.conditions = _guarded([*conditions, *_replacing(entry)])
    return entry
