"""Operators and attributes that a Circle file may hold, but that few modules export to."""

import numpy as np
import pytest
import torch

from tico.devices.backend import Options
from tico.devices.ttnn.backend import EmulatorBackend, MockBackend
from tico.ir import Builder, DType, Graph, Model, Value, ops

X = torch.arange(120.0).reshape(4, 5, 6)
PLACES = torch.tensor([[4, 0], [1, 1], [2, 3], [0, 4]])


def updated(first, update):
    result = X.clone()
    result[tuple(slice(start, start + size) for start, size in zip(first, update.shape))] = update
    return result


def update_case(shape, start, clamped):
    update = -1 - torch.arange(float(np.prod(shape))).reshape(shape)
    return ops.DYNAMIC_UPDATE_SLICE, (X, update, torch.tensor(start)), {}, updated(clamped, update)


def batch_case(axis):
    expected = torch.stack([x.index_select(axis - 1, places) for x, places in zip(X, PLACES)])
    return ops.GATHER, (X, PLACES), {"axis": axis, "batch_dims": 1}, expected


PADDING = ((0, 1), (5, 0), (2, 2))
CASES = {
    "update one row": update_case((4, 1, 6), [0, 3, 0], [0, 3, 0]),
    "update a block": update_case((2, 5, 3), [1, 0, 2], [1, 0, 2]),
    "update beyond the edges": update_case((2, 2, 3), [9, -4, 4], [2, 0, 3]),
    "update all": update_case((4, 5, 6), [1, 1, 1], [0, 0, 0]),
    "gather rows in batches": batch_case(1),
    "gather columns in batches": batch_case(2),
    "gather by coordinates": (ops.GATHER_ND, (X, PLACES[1:]), {}, X[PLACES[1:, 0], PLACES[1:, 1]]),
    "symmetric pad": (
        ops.MIRROR_PAD,
        (X,),
        {"padding": PADDING, "mode": "SYMMETRIC"},
        torch.from_numpy(np.pad(X.numpy(), PADDING, "symmetric")),
    ),
}


@pytest.mark.parametrize("backend", [EmulatorBackend, pytest.param(MockBackend, marks=pytest.mark.ttnn)])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("name", CASES)
def test_runs_on_the_device(name, precision, backend):
    op, inputs, attrs, expected = CASES[name]
    g, operands = Builder(), [Value(tuple(x.shape), DType.from_torch(x.dtype)) for x in inputs]
    output = g.op(op, *operands, **attrs)
    device = backend(Model({}), Options(precision=precision, fallback=False))
    try:
        (result,) = device.prepare(Graph(operands, g.nodes, [output]))(inputs)
    finally:
        device.close()
    assert result.shape == expected.shape if result.is_meta else torch.equal(result, expected)
