"""From a subgraph's tensors and operators to Values and Nodes."""

import math
from collections.abc import Sequence
from typing import Any

from tico.circle.contents import Contents
from tico.circle.flat import Table
from tico.circle.limits import LIMITS, within
from tico.circle.notes import origin_from_name
from tico.circle.options import enum_names, get_options
from tico.circle.reading import quantized
from tico.circle.reading.decode import DECODERS
from tico.circle.reading.sizes import SizeBuilder
from tico.circle.reading.spans import fold_span
from tico.errors import FileFormatError
from tico.ir import Data, DType, GraphError, Source, Sym, Type, Value, ops
from tico.ir.data import BytesData
from tico.ir.decompositions import Decomposer
from tico.ir.dims import is_static, symbol
from tico.ir.ops.declare import expect
from tico.ir.packed import Unpacked, packed_bytes
from tico.support.arguments import as_tuple

DYNAMIC = symbol("dynamic")
"""Stands for -1 in a declared shape."""

# A decoder assumes well-formed operands and shapes, so malformed ones raise one of these.
_MISFITS = (LookupError, ValueError, TypeError, ArithmeticError)

_DTYPES = {number: DType[name] for number, name in enum_names("TensorType").items() if name in DType.__members__}
_DTYPES |= {number: dtype for number, (dtype, _) in quantized.PACKED.items()}
_KEEPING_STEPS = {
    *(
        "RESHAPE",
        "TRANSPOSE",
        "SQUEEZE",
        "EXPAND_DIMS",
        "SLICE",
        "STRIDED_SLICE",
        "SPLIT_V",
        "UNPACK",
        "GATHER",
        "TILE",
    ),
    *("BROADCAST_TO", "PAD", "MIRROR_PAD", "RESIZE_NEAREST_NEIGHBOR", "REDUCE_MAX", "REDUCE_MIN", "RELU", "QUANTIZE"),
}
"""Their results lie on the steps of their first operand."""
_SAMSUNG_DESCRIPTION = "circle"
_LAST_BYTE_CODE = 127


def _builtin(code: Table) -> str:
    # ONE goes by the old field below 127, and TFLite by the larger of the two. Either may be left at 0.
    old, new = code["deprecated_builtin_code"], code["builtin_code"]
    differ = old and new and old != min(new, _LAST_BYTE_CODE)
    expect(not differ, f"an operator has the two codes {old} and {new}")
    name = enum_names("BuiltinOperator").get(new or old, f"number {new or old}")
    return name if name in DECODERS else f"{name} {code['custom_code']:.80}".strip()


def builtins_of(root: Table) -> list[str]:
    """The name of each operator code."""
    within("operators", len(root["operator_codes"]))
    return [_builtin(code) for code in root["operator_codes"]]


def subgraph_notes(notes: dict[str, Any]) -> list[dict[str, Any]]:
    """The entry points come first, and then the subgraphs that IF and WHILE call."""
    return [*notes["entries"], *notes.get("subgraphs", ())]


def stored_data(contents: Contents, buffer: int, shape: tuple[int, ...], dtype: DType, name: str) -> Data:
    within("rank", len(shape), name)
    if buffer >= len(contents.blobs):
        raise GraphError(f"{name} is in buffer {buffer}, and there is none")
    data = BytesData(blob := contents.blobs[buffer], shape, dtype)
    if min(shape, default=0) < 0 or data.nbytes != blob.nbytes:
        raise GraphError(f"{name} is {Type(shape, dtype)}, and its buffer has {blob.nbytes} bytes")
    return data


class OperatorReader:
    def __init__(
        self, contents: Contents, index: int, name: str, builtins: list[str], decomposer: Decomposer | None
    ) -> None:
        self.contents, self.name, self.builtins, self.decomposer = contents, name, builtins, decomposer
        self.table = contents.root["subgraphs"][index]
        self.notes = subgraph_notes(contents.notes)[index] if contents.notes else None
        self.decoders = DECODERS
        within("tensors", len(self.table["tensors"]))
        within("operators", len(self.table["operators"]))
        self.tensors = list(self.table["tensors"])
        highest = max((tensor["buffer"] for tensor in self.tensors), default=-1)
        expect(highest < len(contents.blobs), f"a tensor is in buffer {highest}, and there is none")
        self.g = SizeBuilder(from_samsung=contents.root["description"] == _SAMSUNG_DESCRIPTION)
        self.values: dict[int, Value] = {}
        self._types: dict[Any, Type] = {}
        self._steps: dict[int, quantized.Steps] = {}
        integers = (index for index, tensor in enumerate(self.tensors) if quantized.is_quantized(tensor))
        self._quantized = {index for index in integers if self.declared(index).dtype.is_integer}
        """The tensors that the Graph has in float32."""

    def unsupported(self, what: str) -> FileFormatError:
        return FileFormatError(f"{self.name} {what}. Export the PyTorch model with tt-export instead.")

    def tensor(self, index: int) -> Table:
        if not 0 <= index < len(self.tensors):
            raise GraphError(f"there is no tensor {index}")
        return self.tensors[index]

    def declared(self, index: int) -> Type:
        tensor = self.tensor(index)
        key = shape, signature, number = tensor["shape"], tensor["shape_signature"], tensor["type"]
        if (
            number not in _DTYPES
            or tensor["sparsity"] is not None
            or tensor["is_variable"]
            or tensor["compression_type"]
            or quantized.has_unknown_scheme(tensor, self.contents.flat)
        ):
            kinds = "sparse, compressed, variable or unknown"
            raise self.unsupported(f"has a {kinds} kind of tensor, {tensor['name']!r:.80}")
        if key not in self._types:
            sizes = signature or shape
            within("rank", max(len(shape), len(signature)), f"tensor {index}")
            expect(min(sizes, default=0) >= -1, f"tensor {index} has a negative size")
            self._types[key] = Type(tuple(DYNAMIC if n == -1 else n for n in sizes), _DTYPES[number])
        return self._types[key]

    def _constant(self, index: int) -> Value:
        kind, tensor, label = self.declared(index), self.tensors[index], f"tensor {index}"
        if not self.contents.blobs[tensor["buffer"]].nbytes and 0 not in kind.shape:
            raise GraphError(f"{label} is read before anything writes it")
        shape, bits = tensor["shape"], quantized.bits_of(tensor, kind.dtype)
        if bits < 8:
            expect(min(shape, default=0) >= 0, f"{label} has a negative size")
            size = packed_bytes(math.prod(shape), bits)
            raw = stored_data(self.contents, tensor["buffer"], (size,), DType.UINT8, f"{label}, when packed,")
            data: Data = Unpacked(raw, shape, kind.dtype, bits)
        else:
            data = stored_data(self.contents, tensor["buffer"], shape, kind.dtype, label)
        name = tensor["name"][: LIMITS["name"].most]  # a listing shows it at each use
        return Value.constant(data, "" if name[:1] == "%" else name)

    def _steps_of(self, index: int, kind: Type | None = None) -> quantized.Steps:
        if index not in self._steps:
            tensor, label = self.tensors[index], f"tensor {index}"
            self._steps[index] = quantized.steps_of(tensor, kind or self.declared(index), self.contents.flat, label)
        return self._steps[index]

    def received(self, index: int, stored: Value) -> Value:
        """What operators read, given the numbers that a constant or an input holds."""
        if index not in self._quantized:
            return stored
        table, bits = self.tensors[index]["quantization"], quantized.bits_of(self.tensors[index], stored.dtype)
        if not table["details_type"] or stored.data is None:
            return quantized.from_codes(self.g, stored, self._steps_of(index, stored.type), bits)
        expect(table["details"], f"tensor {index} is quantised in blocks, and does not say how")
        details = self.contents.flat.table(table["details"], "BlockwiseQuantization")
        if details["block_shape"] or details["zero_points"] > 0 or table["quantized_dimension"]:
            raise self.unsupported("has blocks of weights with zero points, or along another axis than the last")
        return quantized.from_blocks(
            self.g, stored, self._constant(details["scales"]), details, bits, f"tensor {index}"
        )

    def value(self, index: int) -> Value:
        value = self.values.get(index)
        if value is None:
            value = self.values[index] = self.received(index, self._constant(index))
        return value

    def returned(self, index: int) -> Value:
        """An output, in the dtype that the file declares."""
        value = self.value(index)
        if index not in self._quantized:
            return value
        return quantized.to_codes(self.g, value, self._steps_of(index), self.declared(index).dtype, f"tensor {index}")

    def computed(self, index: int) -> Type:
        kind = self.declared(index)
        return Type(kind.shape, DType.FLOAT32) if index in self._quantized else kind

    def _rounded(self, builtin: str, first: int | None, index: int, value: Value) -> Value:
        """The quantised result `index` of an operator whose first operand is the tensor `first`."""
        steps, known = self._steps_of(index, Type(value.shape, self.declared(index).dtype)), self._steps
        if builtin in _KEEPING_STEPS and first in known and steps.is_like(known[first]):
            return value
        rounded = quantized.rounded_mean if builtin == "AVERAGE_POOL_2D" else quantized.rounded
        return rounded(self.g, value, steps, f"tensor {index}")

    def check_type(self, builtin: str, value: Value, declared: Type) -> None:
        pairs = list(zip(value.shape, declared.shape))
        fits = all(a == b or isinstance(a, Sym) or b is DYNAMIC for a, b in pairs)
        if not fits or value.dtype is not declared.dtype or value.rank != len(declared.shape):
            raise GraphError(f"{builtin} gives {value.type}, and the file says {declared}")
        if self.g.from_samsung and any(is_static(a) and b is DYNAMIC for a, b in pairs):
            raise self.unsupported(f"has a {builtin} that fixes a dimension which the file calls dynamic")

    def _operator(self, operator: Table) -> None:
        code, indices, results = operator["opcode_index"], list(operator["inputs"]), operator["outputs"]
        if code >= len(self.builtins):
            raise GraphError(f"there is no operator code {code}")
        if (builtin := self.builtins[code]) not in DECODERS:
            raise self.unsupported(f"uses the operator {builtin}, which this release cannot run")
        while indices and indices[-1] == -1:
            indices.pop()
        g, operands = self.g, [self.value(index) for index in indices]
        g.declared = [self.computed(index) for index in results]
        if builtin == "CAST" and not self._quantized.isdisjoint((*indices, *results)):
            raise self.unsupported("casts a quantised tensor, which runtimes do in different ways")
        try:
            made = self.decoders[builtin](g, *operands, **get_options(self.contents.flat, operator, builtin))
        except _MISFITS as error:
            raise GraphError(f"{builtin} has operands or options that it does not take ({error})") from error
        values = as_tuple(made)
        if len(values) != len(results):
            raise GraphError(f"{builtin} has {len(values)} results, and the file says {len(results)}")
        for index, value, declared in zip(results, values, g.declared):
            if index in self.values:
                raise GraphError(f"tensor {index} is written twice, or after it was read")
            if value.shape != declared.shape or value.dtype is not declared.dtype:
                self.check_type(builtin, value, declared)
            if index in self._quantized:
                value = self._rounded(builtin, indices[0] if indices else None, index, value)
            self.values[index] = value = self._as_sizes(value) if g.symbols else value
            if self.notes and value.node is not None and value.origin is None:
                value.origin = origin_from_name(self.tensors[index]["name"])

    def _as_sizes(self, value: Value) -> Value:
        """Turn a vector that shape arithmetic computed back into the one DIMS node that it was written from."""
        known = self.g.known(value) if value.node and value.node.op is not ops.CAST else None
        if known is None or known.ndim != 1 or value.dtype is not DType.INT32 or is_static(tuple(known)):
            return value
        return self.g.vector(known)

    def _fold(self, span: Sequence[Any], length: int) -> None:
        name, attrs, operands, results = span
        read, given = ([self.value(index) for index in indices] for indices in (results, operands))
        node = fold_span(self.g, self.decomposer, name, attrs, given, read, length) if self.decomposer else None
        for index, old, new in zip(results, read, node.outputs if node else ()):
            self.values[index], new.origin = new, old.origin

    def read_operators(self, sources: list[Source]) -> None:
        operators, spans, places = self.table["operators"], {}, []
        if self.notes:
            places = self.notes["sources"]
            fit = len(places) == len(operators) and max(places, default=-1) < len(sources)
            expect(fit, "its metadata does not have a source line for each operator")
            for span in self.notes["spans"]:
                if not span[3] or max(span[2] + span[3]) >= len(self.tensors):
                    raise GraphError(f"a span of {span[0]:.80} names tensors that there are not")
                # Tensors are numbered as they are made, so a span ends with the operator that writes its last result.
                spans[max(span[3])] = span
        start = 0
        for place, operator in enumerate(operators):
            if places:
                self.g.source = sources[places[place]]
            self._operator(operator)
            for index in operator["outputs"]:
                if index in spans:
                    self._fold(spans[index], place + 1 - start)
                    start = place + 1
