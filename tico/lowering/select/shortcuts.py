"""Which layers can bear the shortcuts of `fast`, as far as their shapes and weights tell."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch import Tensor

from tico.ir import Graph, Node, Value, ops
from tico.lowering.fusion.activation import ACTIVATED
from tico.lowering.fusion.residual import RESIDUAL_NORM
from tico.lowering.select.overrides import matrices_in
from tico.program.gelu_table import gelu_from_table

_CONVOLUTIONS = (ops.CONV_2D, ACTIVATED[ops.CONV_2D], ops.CONV_3D, ops.TRANSPOSE_CONV)
_DEPTHWISE = (ops.DEPTHWISE_CONV_2D, ACTIVATED[ops.DEPTHWISE_CONV_2D])
_FEWEST_TAPS = 1 << 17
_MOST_ERROR_IN_A_LAYER, _MOST_ERROR_IN_THE_MEAN = 0.1, 0.045
_CHANNELS, _QUANTILES = 256, 64


def delicate_filters(graph: Graph) -> set[Hashable]:
    """The keys of small and of grouped filters. They are quick to read, and they are where a CNN loses most."""
    keys: set[Hashable] = set()
    for node in graph.nodes:
        if node.op in (*_CONVOLUTIONS, *_DEPTHWISE):
            x, filters = node.inputs[:2]
            is_grouped = node.op in _DEPTHWISE or (filters.rank == 4 and x.shape[3] != filters.shape[3])
            if is_grouped or int(filters.numel) < _FEWEST_TAPS:
                keys.update(matrices_in(filters.data))
    return keys


def layers_for_the_table(graph: Graph) -> set[Node]:
    """The products that may take GELU from its table.

    The table is off by a fixed amount near zero, so its harm depends on the size of its argument. That is known only
    after a norm. One layer's estimate is rough and the errors of all add up, so their mean has to be small too.
    """
    errors = {node: error for node in graph.nodes if (error := _table_error(node)) <= _MOST_ERROR_IN_A_LAYER}
    is_bearable = math.hypot(*errors.values()) <= _MOST_ERROR_IN_THE_MEAN * math.sqrt(len(errors))
    return set(errors) if is_bearable else set()


def _table_error(node: Node) -> float:
    """Relative to the layer's result, if what the norm makes is normally distributed."""
    if node.op is not ACTIVATED[ops.FULLY_CONNECTED] or node.attrs["activation"] not in ("GELU", "GELU_TANH"):
        return math.inf
    x, weight, *bias = node.inputs
    vectors = _vectors_of_the_norm(x)
    if vectors is None or any(value.data is None for value in (weight, *bias, *vectors)):
        return math.inf
    some = slice(None, None, math.ceil(weight.static_shape[0] / _CHANNELS))
    rows = _numbers(weight)[some].float()
    spread = (rows * _numbers(vectors[0]).float().flatten() if vectors else rows).norm(dim=1)
    mean = rows @ _numbers(vectors[1]).float().flatten() if vectors[1:] else torch.zeros_like(spread)
    mean += _numbers(bias[0]).flatten()[some].float() if bias else 0
    normal = torch.special.ndtri((torch.arange(_QUANTILES, dtype=torch.float32, device="cpu") + 0.5) / _QUANTILES)
    arguments = mean[:, None] + spread[:, None] * normal
    exact = torch.nn.functional.gelu(arguments)
    return float((gelu_from_table(arguments) - exact).norm() / exact.norm())


def _vectors_of_the_norm(x: Value) -> tuple[Value, ...] | None:
    """The weight and the bias, as far as it has them, of the norm that makes the rows of `x`."""
    while (reshape := x.made_by(ops.RESHAPE)) and reshape.inputs[0].shape[-1:] == x.shape[-1:]:
        x = reshape.inputs[0]
    norm = x.made_by(ops.LAYER_NORM, ops.RMS_NORM, RESIDUAL_NORM)
    return None if norm is None else norm.inputs[2 if norm.op is RESIDUAL_NORM else 1 :]


def _numbers(constant: Value) -> Tensor:
    assert constant.data is not None
    return constant.data.tensor().detach()
