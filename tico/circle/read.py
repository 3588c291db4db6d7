"""From a file to a Model. Weights stay where they are mapped, and nothing in the file is ever run as code."""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

from tico.circle.container import CIRCLE, TFLITE, Container, damaged, read_container
from tico.circle.decode import DECODERS
from tico.circle.notes import dim_from_json, origin_from_name, tree_from_json
from tico.circle.options import enum_names, get_options
from tico.circle.sizes import SizeBuilder
from tico.circle.spans import fold_span
from tico.errors import FileFormatError, TicoError
from tico.ir import Data, DType, Entry, Graph, GraphError, Model, Parameter, Source, Tree, Type, Value, ops
from tico.ir.data import Blob, BytesData
from tico.ir.dims import is_static, symbol
from tico.ir.model import DEFAULT_ENTRY
from tico.ir.ops.declare import expect, same_shape
from tico.ir.spellings import Speller
from tico_schema import circle as schema

Item = TypeVar("Item")

# The bindings check nothing, so a bad offset or a malformed note surfaces as any of these.
_MALFORMED = (struct.error, LookupError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError)

_SAMSUNG_DESCRIPTION, _SAMSUNG_INPUT_PREFIX = b"circle", "tico::"

_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
    b"PK\x03\x04": "a zip archive, such as a .pt2 or a checkpoint. Export it first: tt-export MODEL -o model.circle",
    b"\x08": "not a Circle file, and may be ONNX. Export the PyTorch model itself: tt-export MODEL -o model.circle",
    b"": "not a Circle file. Make one with: tt-export MODEL -o model.circle",
}


def _at(items: Sequence[Item] | None, index: int, what: str) -> Item:
    expect(items is not None and 0 <= index < len(items), f"there is no {what} {index}")
    assert items is not None
    return items[index]


def _numbers(vector: Any) -> list[int]:
    return [] if vector is None else vector.tolist()


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _data(blob: Blob, shape: Sequence[int], dtype: DType) -> Data:
    data = BytesData(blob, tuple(shape), dtype)
    expect(
        min(shape, default=0) >= 0 and data.nbytes == blob.nbytes,
        f"{blob.nbytes} bytes are no {Type(data.shape, dtype)}",
    )
    return data


class _SubgraphReader:
    def __init__(self, container: Container, index: int, name: str, speller: Speller | None) -> None:
        self.container, self.name, self.speller = container, name, speller
        self.table = container.model.subgraphs[index]
        self.notes = container.notes["entries"][index] if container.notes else None
        signatures = (s for s in container.model.signatureDefs or () if s.subgraphIndex == index)
        self.signature = next(signatures, None)
        self.g = SizeBuilder(from_samsung=container.model.description == _SAMSUNG_DESCRIPTION)
        self.values: dict[int, Value] = {}

    def declared(self, index: int) -> Type:
        """With a new symbol for each dynamic dimension."""
        tensor = _at(self.table.tensors, index, "tensor")
        kind = enum_names(schema.TensorType).get(tensor.type)
        if (
            tensor.sparsity
            or tensor.isVariable
            or kind is None
            or (tensor.quantization and _numbers(tensor.quantization.scale))
        ):
            raise FileFormatError(
                f"{self.name} has a quantised, sparse, variable or unknown kind of tensor, {_text(tensor.name)!r}. "
                "Export the float model instead."
            )
        sizes = _numbers(tensor.shapeSignature) or _numbers(tensor.shape)
        expect(min(sizes, default=0) >= -1, f"tensor {index} has a negative size")
        return Type(tuple(symbol(f"s{index}_{axis}") if n == -1 else n for axis, n in enumerate(sizes)), DType[kind])

    def value(self, index: int) -> Value:
        if index not in self.values:
            kind, tensor = self.declared(index), self.table.tensors[index]
            blob = _at(self.container.blobs, tensor.buffer, "buffer")
            expect(blob.nbytes or 0 in kind.shape, f"tensor {index} is read before anything writes it")
            name = _text(tensor.name)
            self.values[index] = Value.constant(
                _data(blob, _numbers(tensor.shape), kind.dtype), "" if name[:1] == "%" else name
            )
        return self.values[index]

    def names(self, side: str) -> list[str]:
        """Of the inputs or the outputs."""
        signed = {item.tensorIndex: item.name for item in getattr(self.signature, side, None) or ()}
        indices = _numbers(getattr(self.table, side))
        return [_text(signed.get(index) or _at(self.table.tensors, index, "tensor").name) for index in indices]

    def halves(self, side: str) -> dict[int, DType]:
        """The inputs or outputs that a file for LiteRT has in float32, with the dtypes that the model has."""
        noted = (self.notes or {}).get("halves", {}).get(side, ())
        return {place: DType(name) for place, name in noted}

    def inputs(self) -> list[Value]:
        indices = _numbers(self.table.inputs)
        expect(len(set(indices)) == len(indices), "an input is listed twice")
        shapes = [tuple(map(dim_from_json, shape)) for shape in self.notes["shapes"]] if self.notes else []
        inputs, halves = [], self.halves("inputs")
        for place, (index, name) in enumerate(zip(indices, self.names("inputs"))):
            shape, dtype = self.declared(index)
            shape = shapes[place] if place < len(shapes) else shape
            label = name if self.notes else name.removeprefix(_SAMSUNG_INPUT_PREFIX)
            inputs.append(Value(shape, halves.get(place, dtype), name=label or f"input_{place}"))
            self.values[index] = self.g.cast(inputs[-1], dtype)
        return inputs

    def builtin(self, operator: Any) -> str:
        code = _at(self.container.model.operatorCodes, operator.opcodeIndex, "operator code")
        number = code.builtinCode or code.deprecatedBuiltinCode
        builtin = enum_names(schema.BuiltinOperator).get(number, f"number {number}")
        if builtin not in DECODERS:
            label = f"{builtin} {_text(code.customCode)}".strip()
            raise FileFormatError(
                f"{self.name} uses the operator {label}, which this release cannot run. "
                "Export the PyTorch model with tt-export instead."
            )
        return builtin

    def operator(self, operator: Any) -> None:
        builtin, indices, results = self.builtin(operator), _numbers(operator.inputs), _numbers(operator.outputs)
        while indices and indices[-1] == -1:
            indices.pop()
        self.g.declared = [self.declared(index) for index in results]
        try:
            made = DECODERS[builtin](self.g, *map(self.value, indices), **get_options(operator, builtin))
        except _MALFORMED as error:
            raise GraphError(f"{builtin} has operands or options that it does not take ({error})") from error
        assert made is not None
        for index, value, declared in zip(
            results, [made] if isinstance(made, Value) else made, self.g.declared, strict=True
        ):
            expect(index not in self.values, f"tensor {index} is written twice")
            fits = value.dtype is declared.dtype and same_shape(value.shape, declared.shape)
            expect(fits, f"{builtin} gives {value.type}, and the file says {declared}")
            if self.g.from_samsung and any(
                is_static(a) and not is_static(b) for a, b in zip(value.shape, declared.shape)
            ):
                raise FileFormatError(
                    f"{self.name} has a {builtin} that fixes a dimension which the file calls dynamic. "
                    "Export the PyTorch model with tt-export instead."
                )
            self.values[index] = value = self.as_sizes(value)
            if self.notes and value.node is not None and value.origin is None:
                value.origin = origin_from_name(_text(self.table.tensors[index].name))

    def as_sizes(self, value: Value) -> Value:
        """A vector that shape arithmetic computed, as the one DIMS that it was written from."""
        known = self.g.known(value) if value.node and value.node.op is not ops.CAST else None
        if known is None or known.ndim != 1 or value.dtype is not DType.INT32 or is_static(tuple(known)):
            return value
        return self.g.vector(known)

    def fold(self, name: str, attrs: dict[str, Any], operands: list[int], results: list[int]) -> None:
        assert self.speller is not None
        read = [self.value(index) for index in results]
        node = fold_span(self.g, self.speller, name, attrs, [self.value(index) for index in operands], read)
        for index, old, new in zip(results, read, node.outputs if node else ()):
            self.values[index], new.origin = new, old.origin

    def operators(self, sources: list[Source]) -> None:
        # Tensors are numbered as they are made, so a span ends with the operator that writes its highest result.
        spans = {max(span[3]): span for span in self.notes["spans"]} if self.notes and self.speller else {}
        for place, operator in enumerate(self.table.operators or ()):
            if self.notes:
                self.g.source = sources[self.notes["sources"][place]]
            self.operator(operator)
            for index in _numbers(operator.outputs):
                if index in spans:
                    self.fold(*spans[index])

    def entry(self, sources: list[Source]) -> Entry:
        inputs = self.inputs()
        self.operators(sources)
        outputs = [self.value(index) for index in _numbers(self.table.outputs)]
        for place, dtype in self.halves("outputs").items():
            outputs[place] = self.g.cast(outputs[place], dtype)
        if self.notes is None:
            leaves = tuple(Tree("tensor", place) for place in range(len(outputs)))
            parameters = [Parameter(value.name, Tree("tensor", place)) for place, value in enumerate(inputs)]
            result = leaves[0] if len(leaves) == 1 else Tree("tuple", children=leaves)
            return Entry(Graph(inputs, self.g.nodes, outputs), parameters, result, self.names("outputs"))
        names = self.notes["state"]
        given, returned = len(inputs) - len(names), len(outputs) - len(names)
        state = dict(zip(names, zip(inputs[given:], outputs[returned:]), strict=True))
        return Entry(
            Graph(inputs[:given], self.g.nodes, outputs[:returned], state),
            [Parameter(name, tree_from_json(tree), only) for name, tree, only in self.notes["parameters"]],
            tree_from_json(self.notes["result"]),
            self.names("outputs")[:returned],
            dict(self.notes["written_inputs"]),
            [dim_from_json(condition) for condition in self.notes["conditions"]],
        )


def _read(content: memoryview, name: str, fold: bool) -> Model:
    container = read_container(content, name)
    notes, speller = container.notes or {}, Speller() if fold else None
    sources = [Source(*fields) for fields in notes.get("sources", ())]
    entries = {}
    for index in range(len(container.model.subgraphs)):
        reader = _SubgraphReader(container, index, name, speller)
        if reader.signature or not index:
            key = _text(reader.signature.signatureKey) if reader.signature else DEFAULT_ENTRY
            entries[key] = reader.entry(sources)
    expect(entries, "it holds no graph")

    def stored(topic: str) -> dict[str, Data]:
        named = notes.get(topic, {}).items()
        return {
            key: _data(_at(container.blobs, at, "buffer"), shape, DType(dtype)) for key, (at, dtype, shape) in named
        }

    return Model(entries, stored("state"), notes.get("settings", {}), stored("assets"))


def read_model(content: memoryview, name: str, *, fold: bool = True) -> Model:
    """`name` is for messages. Without `fold`, spelled-out operators stay the builtins that other runtimes see."""
    if not content.nbytes:
        raise FileFormatError(f"{name} is empty. Copy or export it again.")
    if content[4:8] not in (CIRCLE, TFLITE):
        what = next(what for start, what in _OTHER_FILES.items() if content[: len(start)] == start)
        raise FileFormatError(f"{name} is {what}.")
    try:
        return _read(content, name, fold)
    except FileFormatError:
        raise
    except TicoError as error:
        raise damaged(name, str(error)) from error
    except _MALFORMED as error:
        raise damaged(name, f"it is cut short or its tables are malformed ({error})") from error
