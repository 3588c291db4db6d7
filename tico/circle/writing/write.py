"""From a Model to a file."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, BinaryIO

from tico.circle.notes import to_json, tree_to_json
from tico.circle.writing.container import CIRCLE, TFLITE, Buffers, write_container
from tico.circle.writing.halves import half_edges, widened
from tico.circle.writing.subgraph import Subgraph
from tico.ir import Data, Entry, Model, Source, ops
from tico.ir.data import ZeroData
from tico.ir.decompositions import Decomposer
from tico.support.gc_tuning import few_collections
from tico_schema import circle as schema

STATE_PREFIX = "state:"
_SCHEMA_VERSION = 3  # LiteRT insists on it, and Circle's readers ignore it
_LAST_BYTE_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES


def _numbered(table: dict[Any, int], key: Hashable) -> int:
    return table.setdefault(key, len(table))


def _operator_code(builtin: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, builtin)
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, _LAST_BYTE_CODE), version=version, builtinCode=code)


def _signature(name: str, index: int, entry: Entry, table: Any) -> Any:
    state = [STATE_PREFIX + key for key in entry.graph.state_before]
    inputs = map(schema.TensorMapT, [*(value.name for value in entry.graph.inputs), *state], table.inputs)
    outputs = map(schema.TensorMapT, [*entry.output_names, *state], table.outputs)
    return schema.SignatureDefT(list(inputs), list(outputs), name, index)


def _operator_notes(subgraph: Subgraph, sources: dict[Source, int]) -> dict[str, Any]:
    return {"spans": subgraph.spans, "sources": [_numbered(sources, source) for source in subgraph.sources]}


def _entry_notes(entry: Entry, subgraph: Subgraph, sources: dict[Source, int]) -> dict[str, Any]:
    trimmed = [place for place, value in enumerate(entry.graph.outputs) if value.made_by(ops.TRIM)]
    return {
        "parameters": [[p.name, tree_to_json(p.tree), p.keyword_only] for p in entry.parameters],
        "result": tree_to_json(entry.result),
        "shapes": [to_json(value.shape) for value in entry.graph.inputs],
        "conditions": to_json(entry.conditions),
        "written_inputs": sorted(entry.written_inputs.items()),
        "state": list(entry.graph.state_before),
        **_operator_notes(subgraph, sources),
        **({"defaults": sorted(entry.defaults.items())} if entry.defaults else {}),
        **({"trimmed": trimmed} if trimmed else {}),
    }


@few_collections()
def write_model(model: Model, file: BinaryIO, *, tflite: bool = False) -> None:
    """`file` is empty and can seek."""
    buffers, decomposer = Buffers(), Decomposer()
    codes: dict[tuple[str, int], int] = {}
    sources: dict[Source, int] = {}
    flat = schema.ModelT(version=_SCHEMA_VERSION, signatureDefs=[])
    entries = []
    subgraphs: list[Subgraph] = []
    subgraphs += [Subgraph(buffers, decomposer, lambda *code: _numbered(codes, code), subgraphs) for _ in model.entries]
    for index, (name, entry) in enumerate(model.entries.items()):
        subgraph = subgraphs[index]
        edges = {"halves": half_edges(entry.graph)} if tflite else {}
        entry = replace(entry, graph=widened(entry.graph)) if tflite else entry
        flat.signatureDefs.append(_signature(name, index, entry, subgraph.write(name, entry.graph, STATE_PREFIX)))
        entries.append(_entry_notes(entry, subgraph, sources) | edges)
    called = [_operator_notes(subgraph, sources) for subgraph in subgraphs[len(entries) :]]
    flat.subgraphs = [subgraph.table for subgraph in subgraphs]
    flat.operatorCodes = [_operator_code(*code) for code in codes]

    def stored(named: dict[str, Data]) -> dict[str, Any]:
        return {name: [buffers.add(data), data.dtype.value, data.shape] for name, data in named.items()}

    zeros = {name: [data.dtype.value, data.shape] for name, data in model.state.items() if isinstance(data, ZeroData)}
    notes = {
        "entries": entries,
        **({"subgraphs": called} if called else {}),
        "sources": [[s.file, s.line, s.text, s.module, s.op] for s in sources],
        "state": stored({name: data for name, data in model.state.items() if name not in zeros}),
        "assets": stored(model.assets),
        "settings": model.settings,
        **({"zeros": zeros} if zeros else {}),
    }
    if exact := [place for source, place in sources.items() if source.needs_float32]:
        notes["float32"] = exact
    if any(builtin == "DEQUANTIZE" for builtin, _ in codes):
        notes["quantized"] = True
    write_container(file, flat, buffers, notes, TFLITE if tflite else CIRCLE)
