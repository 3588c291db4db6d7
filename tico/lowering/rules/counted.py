"""The host's part in sizes that depend on values. These steps follow a download, and are no fallback."""

from __future__ import annotations

from tico.ir import Node, Value, ops
from tico.lowering.select.lowerer import Lowerer
from tico.lowering.select.registry import lowers
from tico.program.steps import HostStep, HostTensor


@lowers(ops.TRIM, sharded=True)
def trim(tt: Lowerer, x: Value, sizes: Value, *, axes: tuple[int, ...]) -> HostTensor:
    result, operands = HostTensor(x.static_shape, str(x.dtype)), (tt.on_host(x), tt.on_host(sizes))
    tt.program.steps.append(HostStep(tt.node, operands, (result,), "", tt.source, is_fallback=False))
    return result


@lowers(ops.CHECK, sharded=True)
def check(tt: Lowerer, x: Value, holds: Value, *, complaint: str) -> Value:
    """Only the condition comes to the host."""
    flag, on_host = Value(*holds.type), tt.on_host(holds)
    node = Node(ops.CHECK, [flag, flag], tt.node.attrs, tt.node.source)
    tt.program.steps.append(HostStep(node, (on_host, on_host), (), "", tt.source, is_fallback=False))
    return x
