"""`tico.quantize`: a model's matrices as int8 or int4. Activations stay floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tico.calibration.rounding import Rounded, round_weight
from tico.calibration.search import flat_sample
from tico.devices.backend import Observer
from tico.errors import InputError
from tico.ir import Builder, Data, Entry, Graph, Model, Node, Op, Value, ops
from tico.ir.graph import replace_uses
from tico.ir.quantized import BITS, TOPIC, dequantized
from tico.ir.spool import Spool
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.loaded import LoadedModel
from tico.support.terminal import doing

GROUP_SIZE = 32
_FEWEST_NUMBERS = 1024
"""A smaller matrix saves less than its operators take in the file."""


class _Use(NamedTuple):
    """A layer's weight, and the axes of it that the layer sums over."""

    weight: Value
    axes: range


def _matmul_use(node: Node) -> _Use:
    weight = node.inputs[1]
    axis = weight.rank - (1 if node.attrs["adjoint_rhs"] else 2)
    return _Use(weight, range(axis, axis + 1))


def _experts_use(place: int, node: Node) -> _Use:
    return _Use(node.inputs[place], range(1, 2) if node.attrs["transposed"] else range(2, 3))


_USES: dict[Op, Callable[[Node], _Use | None]] = {
    ops.FULLY_CONNECTED: lambda node: _Use(node.inputs[1], range(1, 2)),
    ops.BATCH_MATMUL: _matmul_use,
    ops.CONV_2D: lambda node: _Use(node.inputs[1], range(1, 4)),
    ops.TRANSPOSE_CONV: lambda node: _Use(node.inputs[1], range(1, 4)),
    ops.CONV_3D: lambda node: _Use(node.inputs[1], range(4)),
    ops.EXPERTS_IN: partial(_experts_use, 2),
    ops.EXPERTS_OUT: partial(_experts_use, 3),
    # Other tables hold angles or masks, which need their digits.
    ops.GATHER: lambda node: _Use(node.inputs[0], range(1, 2)) if "embedding" in node.source.op else None,
}


def _use_by(node: Node) -> _Use | None:
    """The stored matrix that `node` multiplies by or looks up in. A tied one may lie behind a transpose."""
    use = _USES[node.op](node) if node.op in _USES and not node.source.needs_float32 else None
    if use and use.weight.rank == 2 and (transpose := use.weight.made_by(ops.TRANSPOSE)):
        use = _Use(transpose.inputs[0], range(1 - use.axes.start, 2 - use.axes.start))
    if use is None or use.weight.data is None or not use.weight.name:  # a nameless one was computed, as a DFT's is
        return None
    is_large = use.weight.rank >= use.axes.stop and int(use.weight.numel) >= _FEWEST_NUMBERS
    return use if is_large and use.weight.dtype.is_float else None


def _key(data: Data | None) -> Hashable:
    assert data is not None
    return data.key, data.shape, data.dtype


class _Calibrating(LoadedModel):
    """The float model on cpu. It sums the squares of what each weight's columns are multiplied by."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, "cpu")
        self.squares: dict[Hashable, Tensor] = {}

    def runner_for(self, entry: Entry, inputs: Sequence[Tensor]) -> tuple[Any, dict[str, int]]:
        runner, sizes = super().runner_for(entry, inputs)

        def watched(inputs: Sequence[Tensor], observer: Observer | None = None) -> list[Tensor]:
            return runner(inputs, self._observe)

        return watched, sizes

    def _observe(self, value: Value, tensor: Tensor) -> None:
        for node in value.uses:
            use = _use_by(node) if node.inputs[0] is value and not node.attrs.get("adjoint_lhs") else None
            if use and tensor.numel() and use.weight.shape[use.axes[-1]] == tensor.shape[-1]:
                key, squares = (_key(use.weight.data), use.axes), tensor.float().square().reshape(-1, tensor.shape[-1])
                self.squares[key] = self.squares.get(key, 0) + squares.sum(0)


def _importance(squares: Tensor | None, use: _Use) -> Tensor | None:
    """Coarse, so that the last bits of a kernel do not decide a file's bytes. No column counts for nothing."""
    if squares is None or not 0 < squares.mean() < math.inf:
        return None
    shares = (squares / squares.mean() + 0.25).log2().round().exp2()
    return shares.repeat(math.prod(use.weight.static_shape[axis] for axis in use.axes[:-1]))


def _graphs(model: Model) -> Iterator[Graph]:
    return (graph for entry in model.entries.values() for graph in entry.graph.graphs())


def _rounded_weights(
    model: Model, bits: int, group_size: int, squares: Mapping[Hashable, Tensor]
) -> dict[Hashable, Rounded]:
    uses: dict[Hashable, _Use] = {}
    for use in filter(None, (_use_by(node) for graph in _graphs(model) for node in graph.nodes)):
        uses.setdefault(_key(use.weight.data), use)
    made, spool = {}, Spool()
    for count, (key, use) in enumerate(uses.items(), 1):
        doing(f"Quantising weight {count} of {len(uses)}")
        assert use.weight.data
        if all(bound.isfinite() for bound in use.weight.data.tensor().aminmax()):
            importance = _importance(squares.get((key, use.axes)), use)
            made[key] = round_weight(use.weight.data, use.axes, bits, group_size, importance, spool)
    return made


def _put_in(graph: Graph, weights: Mapping[Hashable, Rounded]) -> None:
    """Every reader of a weight gets the rounded one, so that the file holds no second copy."""
    g = Builder()
    for node in (*graph.nodes, graph.end):
        for old in dict.fromkeys(node.inputs):
            if old.data is not None and (found := weights.get(_key(old.data))):
                g.source = node.source
                codes, scales = Value.constant(found.codes, old.name), Value.constant(found.scales)
                replace_uses(
                    old, g.cast(g.reshape(dequantized(g, codes, scales, bits=found.bits), old.shape), old.dtype)
                )
        g.nodes.append(node)
    graph.nodes = g.nodes[:-1]


def quantized(model: Model, name: str, group_size: int, calibrate: Callable[[LoadedModel], object] | None) -> Model:
    """A new Model. `calibrate` makes some typical calls, which show the columns whose rounding would hurt most."""
    if not isinstance(name, str) or name not in BITS:
        raise InputError(f"The weights' format is {name!r}. Choose one of: {', '.join(BITS)}.")
    if type(group_size) is not int or group_size < 0 or 0 < group_size < 8:
        raise InputError(f"The group size is {group_size!r}. Give 8 or more, or 0 for one scale for each channel.")
    if not any(_use_by(node) for graph in _graphs(model) for node in graph.nodes):
        raise InputError(
            f"The model has no float matrix of {_FEWEST_NUMBERS} numbers or more, so there is nothing to quantise: it "
            "is quantised already, or very small. Export it as it is."
        )
    with torch.no_grad():
        squares = {}
        if calibrate is not None:
            doing("Calibrating")
            with (loaded := _Calibrating(model)):
                calibrate(loaded)
            squares = loaded.squares
        weights = _rounded_weights(model, BITS[name], group_size, squares)
    entries = {key: replace(entry, graph=entry.graph.copy()) for key, entry in model.entries.items()}
    made = replace(model, entries=entries, settings={**deepcopy(model.settings), TOPIC: {"format": name}})
    for graph in list(_graphs(made)):
        _put_in(graph, weights)
    return made


def calls_of(samples: Sequence[Sequence[Tensor]]) -> Callable[[LoadedModel], list[list[Tensor]]]:
    """What runs the first entry point on each of these flat inputs."""
    return lambda loaded: [loaded.run(loaded.model.main, sample) for sample in samples]


def quantize(
    model: CircleModel, weights: str = "int8", calibration: Iterable[Any] = (), *, group_size: int = GROUP_SIZE
) -> CircleModel:
    """A copy of `model` whose matrices, filters and embedding tables are stored as small integers.

    Args:
        weights: `int8` or `int4`.
        calibration: As in `tico.choose_precision`. It is optional, and makes the rounding spare what matters most.
        group_size: How many neighbours in a row share a scale. 0 gives one scale for each output channel.
    """
    if not isinstance(model, CircleModel):
        raise InputError(f"Expected a CircleModel, got {type(model).__name__}. Call tico.convert() first.")
    if isinstance(calibration, Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise InputError("calibration is a list with one item for each call of the model. Put a single one in a list.")
    opened = open_model(model)
    samples = [flat_sample(opened, item) for item in calibration]
    return CircleModel(quantized(opened, weights, group_size, calls_of(samples) if samples else None))
