"""Data parallel: the Graph for one chip's rows of the batch, where no row depends on another."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from tico.errors import DeviceError
from tico.ir import Graph, Node, Value, ops
from tico.lowering.mesh.axes import Split, operand_splits, reshaped
from tico.lowering.mesh.share import CannotSplit, Share
from tico.rewrites import simplify
from tico.rewrites.constants.folding import FoldingBuilder


@dataclass(frozen=True)
class Batch:
    """Where the rows of the batch lie in the whole model's inputs and outputs. None: every chip has all of it."""

    rows_per_chip: int
    inputs: list[Split | None]
    outputs: list[Split | None]


def split_batch(graph: Graph, chips: int) -> tuple[Graph, Batch]:
    """The batch is the first axis of the first input, and of every other input where that has the same size."""
    size = next((x.static_shape[0] for x in graph.inputs if x.rank), 1)
    if size < 2:
        return graph, Batch(size, [None] * len(graph.inputs), [None] * len(graph.outputs))
    rows = -(-size // chips)
    splits = {x: Split(0, 1, size) for x in graph.inputs if x.shape[:1] == (size,)}
    share = Share(rows, _is_alike_for_all_rows, partial(_first_rows, rows))
    for x, split in splits.items():
        share.made[x, split] = Value(split.resized(x.static_shape, rows), x.dtype, name=x.name)
    for node in graph.nodes:
        if splits.keys().isdisjoint(node.inputs):
            share.g.nodes.append(node)
            continue
        split = _result_split(node, splits)
        splits.update(dict.fromkeys(node.outputs, split))
        try:
            share.of(node.output, split)
        except CannotSplit as error:
            name = repr(error.value.name) if error.value.name else "a tensor"
            raise _refusal(f"{_place(node)} pairs each row with its own part of {name}, which is not split") from None
    after = graph.state_after
    for name, x in after.items():
        if x in splits:
            raise _refusal(f"the buffer {name!r} is computed from the batch, so the chips would disagree about it")
    inputs, outputs = ([share.of(x, splits.get(x)) for x in values] for values in (graph.inputs, graph.outputs))
    batch = Batch(rows, [splits.get(x) for x in graph.inputs], [splits.get(x) for x in graph.outputs])
    state = {name: (before, after[name]) for name, before in graph.state_before.items()}
    # The copy is free of the old nodes, which still count as readers of the values that both graphs have.
    local = Graph(inputs, share.g.nodes, outputs, state).copy()
    simplify(local)
    return local, batch


def _result_split(node: Node, splits: dict[Value, Split]) -> Split:
    """The split of the result that asks of each operand with rows just the split that it has."""
    if node.op.nests:
        raise _refusal(f"{_place(node)} reads the batch, and all chips have to take the same branches and steps")
    x = next(x for x in node.inputs if x in splits)
    if node.op is ops.RESHAPE:
        candidates = [reshaped(splits[x], x, node.output)]
    elif node.op in (ops.EXPERTS_IN, ops.EXPERTS_OUT) and (tokens := splits.get(node.inputs[1])):
        rows_a_token = node.output.static_shape[0] // node.inputs[1].static_shape[0]
        candidates = [replace(tokens, run=tokens.run * rows_a_token)]
    else:
        candidates = [replace(splits[x], axis=axis) for axis in range(node.output.rank)]
    for split in filter(None, candidates):
        asked = operand_splits(node, split)
        if asked is not None and all(splits.get(operand, part) == part for operand, part in zip(node.inputs, asked)):
            return split
    raise _refusal(f"{_place(node)} mixes rows of the batch, or moves them in a way that cannot be followed")


def _is_alike_for_all_rows(x: Value, split: Split) -> bool:
    """All chips get the same constants, so one that has a part for each row must repeat itself."""
    if x.data is None:
        return True
    parts = x.data.tensor().reshape(split.unfolded(x.static_shape))
    return bool((parts == parts[:, :1]).all())


def _first_rows(rows: int, x: Value, split: Split) -> Value | None:
    if x.data is None:
        return None
    g, shape = FoldingBuilder(), x.static_shape
    return g.reshape(g.narrow(g.reshape(x, split.unfolded(shape)), 1, 0, rows), split.resized(shape, rows))


def _place(node: Node) -> str:
    text = f" (`{node.source.text}`)" if node.source.text else ""
    return f"{node.op} at {node.source}{text}"


def _refusal(reason: str) -> DeviceError:
    return DeviceError(
        f"The batch cannot be split over the mesh: {reason}. The batch is taken to be the first axis of the inputs. "
        'Run on one chip, or split the weights with parallel="tensor".'
    )
