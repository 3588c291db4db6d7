"""The entry point `step` has dynamic sizes and takes page tables. All that runs is made from it, for fixed sizes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tico.errors import FileFormatError
from tico.ir import Builder, Entry, Graph, GraphError, Model, Parameter, Tree, Value, ops
from tico.ir.data import ZeroData
from tico.ir.dims import as_linear
from tico.ir.graph import replace_uses
from tico.rewrites import simplify

STEP = "step"
ENCODE = "encode"
"""Only an encoder-decoder has it."""


def entry_of(graph: Graph) -> Entry:
    """Its parameters are the Graph's inputs, and its result is the logits."""
    parameters = [Parameter(x.name, Tree("tensor", place)) for place, x in enumerate(graph.inputs)]
    return Entry(graph, parameters, Tree("tensor", 0), ["output"])


def fixed(step: Entry, sequences: int, tokens: int, width: int, **constants: Any) -> Entry:
    """For so many sequences, tokens of each and columns of the page table. Inputs among `constants` are dropped."""
    inputs = {x.name: x for x in step.graph.inputs}
    dims = zip((*inputs["input_ids"].shape, inputs["pages"].shape[1]), (sequences, tokens, width))
    try:
        graph = step.graph.copy({linear[0].name: size for dim, size in dims if (linear := as_linear(dim))})
    except (GraphError, KeyError) as error:
        raise FileFormatError(f"The file cannot take {sequences} x {tokens} tokens: {error}.") from error
    for x in [x for x in graph.inputs if x.name in constants]:
        replace_uses(x, Builder().constant(constants[x.name], x.dtype))
        graph.inputs.remove(x)
    simplify(graph)
    return entry_of(graph)


def for_decoding(step: Entry, sequences: int, width: int, **constants: Any) -> Entry:
    return fixed(step, sequences, 1, width, last=[0] * sequences, **constants)


def with_pages(model: Model, count: int, page_size: int) -> Model:
    """The model with `encode` and `step` alone, over a cache of so many pages."""
    graphs = {key: model.entries[key].graph.copy() for key in (ENCODE, STEP) if key in model.entries}
    caches = [(name, x) for graph in graphs.values() for name, x in graph.state_before.items() if _is_paged(x)]
    for _, x in caches:
        x.shape = (count, x.shape[1], page_size, x.shape[3])
    zeros: Mapping[str, Any] = {name: ZeroData(x.static_shape, x.dtype) for name, x in caches}
    try:
        entries = {key: replace(model.entries[key], graph=graph.copy()) for key, graph in graphs.items()}
    except GraphError as error:
        raise FileFormatError(f"The file's cache cannot be resized: {error}. Export it again.") from error
    return replace(model, entries=entries, state={**model.state, **zeros})


def _is_paged(x: Value) -> bool:
    """A file for LiteRT casts a half cache first."""
    readers = (reader for node in x.uses for reader in (node.output.uses if node.op is ops.CAST else [node]))
    return x.rank == 4 and any(node.op in (ops.PAGED_WRITE, ops.PAGED_ATTENTION) for node in readers)
