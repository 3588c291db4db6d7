"""From a decomposed ExportedProgram to a Graph, one converter a node."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tico.errors import ExportError
from tico.export.capture.sources import package_behind, source_of
from tico.export.conditions import conditions_of
from tico.export.control import CONTROL, as_flag
from tico.export.converters.complex_numbers import pairs
from tico.export.registry import CONVERTERS, Refusals, Unsupported, aten, dtype_of, require
from tico.export.signature import constant, parameters_of, tensor_names, to_tree
from tico.export.sizes.binding import bind_number, bind_shape
from tico.export.sizes.counts import Counting
from tico.export.sizes.padder import NotPaddable
from tico.export.sizes.rules import without_counts
from tico.export.sizes.selecting import selecting_converter
from tico.export.snapshots import Snapshots
from tico.export.symbols import DATA_DEPENDENT, Symbols
from tico.ir import (
    Data,
    DType,
    DynamicDimension,
    Entry,
    Graph,
    GraphError,
    Origin,
    Source,
    Sym,
    Tree,
    Type,
    Value,
)
from tico.ir.data import storage_key
from tico.ir.ops.declare import same_shape
from tico.ir.rewrite import set_origin
from tico.passes.core.editing import stored_tensor
from tico.passes.keep_numbers_in_tensors import READS_NUMBER
from tico.support.arguments import as_tuple
from tico.support.user_code import library_advice

_REFUSALS = (Unsupported, DynamicDimension, GraphError)
_MOVES_PARTS = (aten.index, aten.slice, aten.masked_select)
_STATE_CHANGES = ("BUFFER_MUTATION", "PARAMETER_MUTATION")


class _Missing:
    """The result of a call that was refused, where not even its type is known."""


class _Number:
    """A number that is converted only where a tensor depends on it, since only there a refusal matters."""


class _FollowsRefusal(Exception):
    pass


class _Importer:
    def __init__(self, program: ExportedProgram, snapshots: Snapshots) -> None:
        self.program, self.snapshots = program, snapshots
        self.g = Counting()
        self.callers: dict[Source, fx.Node] = {}
        self.symbols = Symbols(program)
        self.values: dict[fx.Node, Any] = {}
        self.refusals: list[tuple[fx.Node, str]] = []
        self.inputs: dict[str, Value] = {}
        self.input_leaves: list[Tree] = []
        self.state: dict[str, Value] = {}
        self.initial: dict[str, Data] = {}
        self.constants: dict[Data, Value] = {}
        specs = program.graph_signature.output_specs
        self.changed = {spec.target for spec in specs if spec.kind.name in _STATE_CHANGES}
        self.changed_memory = {storage_key(stored_tensor(program, str(name)))[0] for name in self.changed}

    def type_of(self, fake: Tensor) -> Type:
        require(fake.layout is torch.strided, "sparse tensors are not supported")
        return Type(tuple(map(self.symbols.dim, fake.shape)), dtype_of(fake.dtype.to_real()))

    def placeholder(self, node: fx.Node, spec: Any) -> Any:
        fake = node.meta.get("val")
        if spec.kind is InputKind.TOKEN:  # it only orders calls with side effects, and those are refused
            return None
        if spec.kind is not InputKind.USER_INPUT:
            require(isinstance(fake, Tensor) and spec.target, "only tensors can be stored")
            return self.stored(spec.target) if node.users or spec.target in self.changed else None
        if not isinstance(fake, Tensor):
            require(not isinstance(fake, torch.SymInt), "an int argument cannot be dynamic; pass it as a tensor")
            self.input_leaves.append(constant(getattr(spec.arg, "value", fake)))
            return self.input_leaves[-1].value
        require(not fake.is_complex(), pairs.COMPLEX_INPUT)
        self.input_leaves.append(Tree("tensor", len(self.inputs)))
        self.inputs[node.name] = Value(tuple(map(self.symbols.declare, fake.shape)), dtype_of(fake.dtype))
        return self.inputs[node.name]

    def stored(self, name: str) -> Value | pairs.Complex:
        tensor = stored_tensor(self.program, name)
        if not tensor.is_complex():
            return self.stored_real(name, tensor)
        require(storage_key(tensor)[0] not in self.changed_memory, pairs.COMPLEX_STATE)
        whole = tensor.detach().resolve_conj()
        return pairs.Complex(self.stored_real(f"{name}.real", whole.real), self.stored_real(f"{name}.imag", whole.imag))

    def stored_real(self, name: str, tensor: Tensor) -> Value:
        data = self.snapshots.of(tensor)
        if name not in self.changed:
            is_shared = storage_key(tensor)[0] in self.changed_memory
            require(not is_shared, "it shares memory with a buffer that forward() changes")
            return self.constants.setdefault(data, Value.constant(data, name))
        self.initial[name], self.state[name] = data, Value(data.shape, data.dtype, name=name)
        return self.state[name]

    def argument(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self.argument(part) for part in item]
        if isinstance(item, torch.dtype):
            return dtype_of(item.to_real())
        value = self.values[item] if isinstance(item, fx.Node) else item
        if value is _Missing:
            raise _FollowsRefusal
        return self.number(item.meta["val"]) if value is _Number else value

    def call(self, node: fx.Node) -> Any:
        fake: Any = node.meta.get("val")
        if node.target is operator.getitem:
            return self.argument(node.args[0])[node.args[1]]
        if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            if node.target in READS_NUMBER:
                self.g.source = source_of(node)
                bind_number(self.g, self.symbols, fake, self.argument(node.args[0]))
            return _Number
        target: Any = node.target
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() in CONTROL:
            return self.control(node, CONTROL[target.name()])
        if target not in CONVERTERS:
            raise Unsupported(why_missing(target))
        args, kwargs = [], {}
        for place, parameter in enumerate(target._schema.arguments):
            item = (
                node.args[place] if place < len(node.args) else node.kwargs.get(parameter.name, parameter.default_value)
            )
            if parameter.kwarg_only:
                kwargs[parameter.name] = self.argument(item)
            else:
                args.append(self.argument(item))
        several = isinstance(fake, list | tuple)
        self.g.call, self.g.source = node, self.source(node, args)
        self.callers[self.g.source] = node
        if (selecting := selecting_converter(node)) is not None:
            return self.selected(selecting, fake, args, kwargs)
        self.g.results = [self.type_of(x) if isinstance(x, Tensor) else None for x in as_tuple(fake)]
        made = pairs.converter_of(node)(self.g, *args, **kwargs)
        for place, (value, expected) in enumerate(zip(made if several else [made], self.g.results, strict=True)):
            if expected is not None and (not several or self.g.wanted(place)):
                fits = pairs.is_complex(value) == pairs.is_complex(as_tuple(fake)[place]) and all(
                    isinstance(part, Value) and part.dtype is expected.dtype and same_shape(part.shape, expected.shape)
                    for part in pairs.real_parts(value)
                )
                if not fits:
                    raise Unsupported(f"PyTorch gives {expected}, and its converter {getattr(value, 'type', value)}")
        return made

    def control(self, node: fx.Node, converter: Callable[..., Any]) -> Any:
        """A branch or a loop. After a refusal in one of its graphs, the other is searched for more."""
        self.g.call, self.g.source = node, source_of(node)
        operands = list(map(self.as_operand, node.args))
        try:
            return converter(self.g, self.symbols, self.nested, *operands)
        except _FollowsRefusal:
            for module in operands:
                if isinstance(module, fx.GraphModule) and module.graph.output_node().prev not in self.values:
                    given = [self.stand_in(x.meta.get("val")) for x in module.graph.find_nodes(op="placeholder")]
                    with suppress(_FollowsRefusal), self.symbols.scope():
                        self.nested(Counting(self.g.source, self.g), module, given)
            raise

    def selected(self, converter: Callable[..., Any], fake: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of an operator that makes new counts."""
        if isinstance(args[0], pairs.Complex):
            require(self.g.call.target.overloadpacket in _MOVES_PARTS, "it takes no complex numbers")  # type: ignore[union-attr]
            return args[0].map(lambda part: self.selected(converter, fake, [part, *args[1:]], kwargs))
        made = converter(self.g, *args, **kwargs)
        if isinstance(made, Value):
            return bind_shape(self.g, self.symbols, fake, made, args[0])
        wanted = (self.g.wanted(place) for place in range(len(made)))
        return [bind_shape(self.g, self.symbols, *pair, args[0]) if next(wanted) else None for pair in zip(fake, made)]

    def as_operand(self, item: Any) -> Any:
        """As `argument`, for a result or a predicate. There a test of numbers, or a float's `.item()`, is a tensor."""
        fake = item.meta.get("val") if isinstance(item, fx.Node) else None
        if isinstance(fake, torch.SymBool):
            return as_flag(self.g, fake.node.expr, self.symbols)
        if isinstance(fake, torch.SymFloat) and fake.node.expr in self.symbols.floats:
            return self.symbols.floats[fake.node.expr]
        return self.argument(item)

    def source(self, node: fx.Node, args: Sequence[Any]) -> Source:
        """torch does not record the modules that a branch calls, so there a layer is known by its weight."""
        source = source_of(node)
        weights = (x.name for x in args if isinstance(x, Value) and x.data is not None and x.rank > 1)
        module = next(weights, "").rpartition(".")[0] if node.graph is not self.program.graph else ""
        return replace(source, module=module) if module else source

    def nested(self, g: Counting, module: fx.GraphModule, operands: Sequence[Any]) -> Sequence[Any]:
        outer, self.g, refusals = self.g, g, len(self.refusals)
        try:
            self.values.update(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
            self.convert_calls(module.graph)
            if len(self.refusals) > refusals:
                raise _FollowsRefusal
            return list(map(self.as_operand, as_tuple(module.graph.output_node().args[0])))
        finally:
            self.g = outer

    def number(self, fake: Any) -> Any:
        if isinstance(fake, int | float | torch.SymInt):
            return self.symbols.dim(fake) if isinstance(fake, torch.SymInt) else fake
        known = not torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(fake)
        raise Unsupported("it computes a float or a bool from a dynamic size" if known else DATA_DEPENDENT)

    def stand_in(self, fake: Any) -> Any:
        """A placeholder for a refused call's result, so that conversion goes on and finds every refusal."""
        try:
            if isinstance(fake, list | tuple):
                return [self.stand_in(part) for part in fake]
            return Value(*self.type_of(fake)) if isinstance(fake, Tensor) and not fake.is_complex() else _Missing
        except Unsupported:
            return _Missing

    def convert(self, node: fx.Node, make: Callable[[fx.Node], Any]) -> None:
        try:
            self.values[node] = make(node)
        except (*_REFUSALS, _FollowsRefusal) as refusal:
            if not isinstance(refusal, _FollowsRefusal):
                is_inside = isinstance(refusal, NotPaddable)
                self.refusals.append(self.unpadded(refusal, node) if is_inside else (node, str(refusal)))
            self.values[node] = self.stand_in(node.meta.get("val"))

    def unpadded(self, refusal: Any, otherwise: fx.Node) -> tuple[fx.Node, str]:
        return self.callers.get(refusal.node.source, otherwise), str(refusal)

    def convert_calls(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node.op == "get_attr":
                self.values[node] = getattr(graph.owning_module, str(node.target))
            elif node.op == "call_function":
                self.convert(node, self.call)
                if isinstance(value := self.values[node], Value) and graph is self.program.graph:
                    set_origin(value, Origin(node.name))

    def convert_nodes(self) -> None:
        graph = self.program.graph
        for node, spec in zip(graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs):
            self.convert(node, partial(self.placeholder, spec=spec))
        self.convert_calls(graph)
        node = graph.output_node()
        returned = [item for item in node.all_input_nodes if isinstance(self.values[item], pairs.Complex)]
        self.refusals += [(item, pairs.COMPLEX_RESULT) for item in returned]
        if self.refusals:
            raise Refusals(_listing(self.refusals), self.refusals)

    def entry(self, positional: Sequence[str]) -> Entry:
        outputs: list[Value] = []
        leaves, written, after = [], {}, {}
        (end,) = self.program.graph.find_nodes(op="output")
        for spec, item in zip(self.program.graph_signature.output_specs, end.args[0]):
            value, is_number = self.as_operand(item), isinstance(item, fx.Node) and self.values[item] is _Number
            if spec.kind is OutputKind.USER_OUTPUT and isinstance(value, Value | Sym):
                leaves.append(Tree("tensor" if isinstance(value, Value) and not is_number else "number", len(outputs)))
                outputs.append(value if isinstance(value, Value) else self.g.constant(value, DType.INT64))
            elif spec.kind is OutputKind.USER_OUTPUT:
                leaves.append(constant(value))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                written[spec.target] = self.assigned(self.inputs[spec.target], value)
            else:
                require(spec.kind.name in _STATE_CHANGES, f"The program has a {spec.kind.name} output, as in training.")
                after[spec.target] = self.assigned(self.state[spec.target], value)

        parameters = parameters_of(self.program, self.input_leaves, positional)
        inputs = list(self.inputs.values())
        for place, name in tensor_names([(p.name, p.tree) for p in parameters]).items():
            inputs[place].name = name
        result = to_tree(self.program.call_spec.out_spec, iter(leaves))
        names = list(tensor_names([("" if result.keys else "output", result)]).values())
        names += [f"written:{self.inputs[name].name}" for name in written]
        numbers = {name: place for place, name in enumerate(self.inputs)}
        places = {numbers[name]: len(outputs) + i for i, name in enumerate(written)}
        try:
            nodes, results = without_counts(self.g, [*outputs, *written.values(), *map(after.__getitem__, self.state)])
        except NotPaddable as refusal:
            raise ExportError(_listing([self.unpadded(refusal, end)])) from refusal
        count = len(results) - len(self.state)
        graph = Graph(inputs, nodes, results[:count], dict(zip(self.state, zip(self.state.values(), results[count:]))))
        return Entry(graph, parameters, result, names, places, conditions_of(self.program, self.symbols))

    def assigned(self, old: Value, new: Value) -> Value:
        """The value that `old.copy_(new)` would leave in `old`."""
        try:
            return self.g.broadcast_to(self.g.cast(new, old.dtype), old.shape)
        except GraphError as error:
            raise ExportError(
                f"forward() changes the shape of an input or a buffer in place, from {list(old.shape)} to "
                f"{list(new.shape)}. Use the operator without the underscore, such as t() for t_()."
            ) from error


def why_missing(target: Any) -> str:
    tags = getattr(target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return "it draws random numbers; pass them in as an input, or call .eval() to switch dropout off"
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        return DATA_DEPENDENT
    if getattr(target, "__name__", "").startswith("auto_functionalized"):
        return "it stands for a custom operator that writes to an argument; let that return a new tensor"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return "a file has nothing like it; use torch.cond or torch.while_loop"
    return "it has no converter"


def _reason_and_line(node: fx.Node, reason: str) -> tuple[str, str]:
    """What follows a reason's semicolon says how to rewrite the line, which is of no use inside a library."""
    source = source_of(node)
    if package_behind(node) and ".eval()" not in reason:
        reason = reason.partition("; ")[0]
    layer = f" (in {source.module})" if source.module and package_behind(node) else ""
    return f"{source.op}: {reason}", f"{source}: {source.text}".rstrip(": ") + layer


def _listing(refusals: list[tuple[fx.Node, str]]) -> str:
    groups: dict[Any, list[tuple[fx.Node, str]]] = defaultdict(list)
    for node, reason in refusals:
        source = source_of(node)
        groups[source.op, reason, str(source)].append((node, reason))
    lines = [f"The model cannot be exported, for {len(groups)} {'reason' if len(groups) == 1 else 'reasons'}:"]
    for group in groups.values():
        reason, line = _reason_and_line(*group[0])
        lines += [f"  {reason}{f' ({len(group)} times)' if len(group) > 1 else ''}", f"    {line}"]
    packages = dict.fromkeys(package_behind(node) for node, _ in refusals)
    if "" in packages:
        own = "these lines" if len(packages) == 1 else "your own lines"
        lines += [f"Write {own} with operators that `tt-export ops` lists, or register your own through tico.extend."]
    if libraries := " and ".join(filter(None, packages)):
        lines += [f"{library_advice(libraries)} tico.extend adds a missing operator."]
    return "\n".join(lines)


def import_program(
    program: ExportedProgram, snapshots: Snapshots, positional: Sequence[str] = ()
) -> tuple[Entry, dict[str, Data]]:
    """The entry point, and the first value of each state. Raises one ExportError that lists every refusal."""
    importer = _Importer(program, snapshots)
    importer.convert_nodes()
    return importer.entry(positional), importer.initial
