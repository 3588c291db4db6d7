"""From a file to a Model. Weights stay where they are mapped, and nothing in the file is ever run as code."""

from dataclasses import replace
from typing import Any

from tico.circle.contents import CIRCLE, TFLITE, Contents, damaged, read_contents
from tico.circle.flat import Table
from tico.circle.limits import BeyondLimit, within
from tico.circle.reading.control import Subgraphs
from tico.circle.reading.foreign import what_it_is
from tico.circle.reading.interface import check_trimmed, read_entry
from tico.circle.reading.memory import peak_bytes
from tico.circle.reading.operands import check_operands
from tico.circle.reading.operators import OperatorReader, builtins_of, stored_data, subgraph_notes
from tico.errors import FileFormatError, TicoError
from tico.ir import Data, DType, Model, Source
from tico.ir.data import SMALL_BYTES, ZeroData
from tico.ir.decompositions import Decomposer
from tico.ir.model import DEFAULT_ENTRY
from tico.ir.ops.declare import expect
from tico.support.gc_tuning import few_collections


def _signatures(contents: Contents) -> dict[int, Table]:
    """The signatures, by the index of their subgraph."""
    signatures, count = contents.root["signature_defs"], len(contents.root["subgraphs"])
    within("subgraphs", max(count, len(signatures)))
    expect(count, "it holds no graph")
    found: dict[int, Table] = {}
    for signature in signatures:
        index = signature["subgraph_index"]
        expect(index < count, f"a signature is of subgraph {index}, and there is none")
        found.setdefault(index, signature)
    if contents.notes:
        fits = len(subgraph_notes(contents.notes)) == count
        fits &= sorted(found) == list(range(len(contents.notes["entries"]))) and 0 in found
        expect(fits, "its metadata is not for its subgraphs")
    return found


def _sources(notes: dict[str, Any]) -> list[Source]:
    sources = [Source(*fields) for fields in notes.get("sources", ())]
    for place in notes.get("float32", ()):
        expect(place < len(sources), "its metadata asks for float32 at a source line that there is not")
        sources[place] = replace(sources[place], needs_float32=True)
    return sources


def _stored(contents: Contents, named: dict[str, Any]) -> dict[str, Data]:
    return {
        key: stored_data(contents, at, tuple(shape), DType(dtype), key) for key, (at, dtype, shape) in named.items()
    }


def _check_state(model: Model) -> None:
    for entry in model.entries.values():
        for key, value in entry.graph.state_before.items():
            first = model.state.get(key)
            expect(first is not None, f"the state {key} has no first value")
            assert first is not None
            expect(value.type == (first.shape, first.dtype), f"the state {key} has a first value of another type")


def _check_memory(model: Model, size: int) -> None:
    """Weights count only as far as they exceed the file, which happens if many tensors name the same bytes."""
    state = sum(data.nbytes for data in model.state.values())
    for entry in model.entries.values():
        weights = sum(value.data.nbytes for value in entry.graph.constants() if value.data)
        others = state - sum(value.nbytes for value in entry.graph.state_before.values())
        within("memory", peak_bytes(entry.graph) + others + max(weights - size, 0))


@few_collections()
def model_of(contents: Contents, name: str, *, fold: bool = True) -> Model:
    notes, decomposer = contents.notes or {}, Decomposer() if fold else None
    sources = _sources(notes)
    within("name", max((len(path) for source in sources for path in (source.file, source.module)), default=0))
    signatures, builtins = _signatures(contents), builtins_of(contents.root)
    model = Model({}, settings=notes.get("settings", {}))
    model.state, model.assets = (_stored(contents, notes.get(topic, {})) for topic in ("state", "assets"))
    nested = range(len(notes.get("entries", ())), len(contents.root["subgraphs"]))
    subgraphs = Subgraphs(lambda index: OperatorReader(contents, index, name, builtins, decomposer), nested, sources)
    for key, (dtype, shape) in notes.get("zeros", {}).items():
        within("rank", len(shape))
        expect(key not in model.state, f"the state {key} has two first values")
        model.state[key] = ZeroData(tuple(shape), DType(dtype))
    for index in sorted({0, *signatures}):
        key = signatures[index]["signature_key"] if index in signatures else DEFAULT_ENTRY
        expect(key not in model.entries, f"it has two signatures named {key!r}")
        model.entries[key] = read_entry(reader := subgraphs.reader(index), signatures.get(index), sources)
        check_trimmed(model.entries[key], reader.notes)
        check_operands(model.entries[key].graph, SMALL_BYTES)
    _check_state(model)
    _check_memory(model, contents.size)
    return model


def read_model(content: memoryview, name: str, *, fold: bool = True) -> Model:
    """`name` is for messages. Without `fold`, decomposed operators stay the builtins that other runtimes see."""
    if content[4:8] not in (CIRCLE, TFLITE):
        raise FileFormatError(f"{name} is {what_it_is(content)}.")
    try:
        return model_of(read_contents(content, name), name, fold=fold)
    except FileFormatError:
        raise
    except BeyondLimit as error:
        raise FileFormatError(
            f"{name} is too large or too complex: {error}. If it is not damaged, export a smaller model."
        ) from error
    except TicoError as error:
        raise damaged(name, str(error)) from error
