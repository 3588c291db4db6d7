"""Products by a stack of experts. All rules ask for the weights in one form, so a model's Programs share one copy."""

from __future__ import annotations

import math
from dataclasses import replace

from tico.ir import Builder, Value
from tico.lowering.fusion.experts import CHOICES, EACH_EXPERT, LISTED_EXPERTS
from tico.lowering.place.stacks import dense_config, sparse_config
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import composes, lowers
from tico.program.calls import refuse_unless
from tico.program.cost.launches import cycles_of_call
from tico.program.specs import BFLOAT16, TILE, UINT16
from tico.program.steps import Call, DeviceTensor


@lowers(CHOICES, sharded=True)
def choices(tt: Lowerer, x: Value, *, experts: int) -> Value:
    return x


def _operands(tt: Lowerer, x: Value, weights: Value) -> tuple[DeviceTensor, DeviceTensor]:
    dtype = tt.format(weights) if tt.is_wide or weights.data is None else tt.formats.of_weight(tt.node)
    return tt.tiles(x, shape=(1, *x.shape)), tt.tiles(weights, shape=(1, *weights.shape), dtype=dtype)


def _sparse(tt: Lowerer, a: DeviceTensor, b: DeviceTensor, density: float, **which: DeviceTensor) -> Call:
    compute = tt.formats.compute_of_layer(tt.node)
    config = sparse_config(a.spec, b.spec, compute, tt.target)
    refuse_unless(config, "ttnn.sparse_matmul cannot hold so many rows in L1")
    has_lanes = a.shape[1] > 1 or None
    tt.sparse_matmul(a, b, **which, is_input_a_sparse=has_lanes, program_config=config, compute_kernel_config=compute)
    call = tt.program.steps[-1]
    assert isinstance(call, Call)
    call.density = density
    return call


def _dense_cycles(tt: Lowerer, a: DeviceTensor, b: DeviceTensor) -> float:
    compute = tt.formats.compute_of_layer(tt.node)
    rows = DeviceTensor(replace(a.spec, shape=(*b.shape[:2], *a.shape[2:])))
    result = DeviceTensor(replace(a.spec, shape=(*rows.shape[:3], b.shape[3])))
    options = {"compute_kernel_config": compute, "program_config": dense_config(a.spec, b.spec, compute, tt.target)}
    calls = [Call("ttnn.matmul", (rows, b), options, (result,))]
    if a.shape != rows.shape:
        calls.append(Call("ttnn.expand", (a, rows.shape), {}, (rows,)))
    return math.fsum(cycles_of_call(call, tt.target) for call in calls)


@lowers(EACH_EXPERT, layout=TILE)
def used_experts(tt: Lowerer, x: Value, weights: Value, uses: Value, *, density: float) -> DeviceTensor:
    """An expert that no token chose is not read. But one core sends all rows to the others, which suits only a few."""
    a, b = _operands(tt, x, weights)
    call = _sparse(tt, a, b, density, sparsity=tt.rows(uses, shape=(1, 1, 1, uses.numel), dtype=BFLOAT16))
    refuse_unless(cycles_of_call(call, tt.target) < _dense_cycles(tt, a, b), "computing all experts is as quick")
    return tt.reshape(call.results[0], tt.result.static_shape)


@lowers(EACH_EXPERT, layout=TILE)
def all_experts(tt: Lowerer, x: Value, weights: Value, uses: Value, *, density: float) -> DeviceTensor:
    (a, b), compute = _operands(tt, x, weights), tt.formats.compute_of_layer(tt.node)
    config, shape = dense_config(a.spec, b.spec, compute, tt.target), (*b.shape[:2], *a.shape[2:])
    rows = a if a.shape == shape else tt.once(("lanes", a, shape), lambda: tt.expand(a, list(shape)))
    return tt.matmul(rows, b, program_config=config, compute_kernel_config=compute)


@composes(EACH_EXPERT)
def as_batch(g: Builder, x: Value, weights: Value, uses: Value, *, density: float) -> Value:
    return g.matmul(x, weights)


@lowers(LISTED_EXPERTS, layout=TILE)
def listed_experts(tt: Lowerer, x: Value, weights: Value, listed: Value) -> DeviceTensor:
    (a, b), experts = _operands(tt, x, weights), weights.static_shape[0]
    unread = tt.rows(tt.g.full((1, 1, 1, experts), 1, x.dtype), dtype=BFLOAT16)  # ttnn wants it all the same
    indices = tt.rows(listed, shape=(1, listed.numel), dtype=UINT16)
    call = _sparse(tt, a, b, int(listed.numel) / experts, sparsity=unread, indices=indices)
    return tt.reshape(call.results[0], tt.result.static_shape)


@composes(LISTED_EXPERTS)
def as_gathered_batch(g: Builder, x: Value, weights: Value, listed: Value) -> Value:
    """It copies less than half of the experts."""
    return g.matmul(x, g.gather(weights, listed, 0))
