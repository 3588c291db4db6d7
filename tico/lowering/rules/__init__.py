"""How each operator becomes ttnn calls, by family.

A rule has the operator's own operands and attributes, after a `Lowerer`, and returns the result:

    @lowers(ops.SOFTMAX, layout=TILE)
    def softmax(tt: Lowerer, x: Value, *, beta: float) -> DeviceTensor:
        refuse_unless(beta == 1, "ttnn.softmax has no temperature")
        return tt.softmax(x, dim=-1, numeric_stable=True, compute_kernel_config=tt.formats.compute)

    @composes(ops.SOFTMAX)
    def tempered_softmax(g: Builder, x: Value, *, beta: float) -> Value:
        refuse_unless(beta != 1, "there is nothing to compose")
        return g.op(ops.SOFTMAX, g.mul(x, beta))

- A Value passed to a call arrives in the rule's layout, in DRAM, in its own shape and format. `tt.get`, `tt.tiles`,
  `tt.rows` and `tt.alike` give other forms; each is made once, from the nearest one.
- The result may have any layout, any format that holds it exactly, and any shape with the same elements in the same
  order. Its readers ask for what they need. Returning an operand says that the numbers are the same, and costs nothing.
- `tt.g` builds Graph values inside any rule. On constants it gives constants, computed when a device first needs them.
- A failed `refuse_unless`, in the rule or in a call's declaration, takes back all that the rule did. The operator's
  next rule is tried, then its decomposition, and last the host, with the first rule's reason.
- Rules release nothing and choose no destinations: the memory planner does.
"""

from tico.lowering.rules import collective, control, counted, matmul, norm, recurrent, reduction
from tico.lowering.rules.moves import indexing, long_rows, movement
from tico.lowering.rules.pointwise import angles, elementwise, powers
from tico.lowering.rules.spatial import conv, images, pool, resize
from tico.lowering.rules.transformer import attention, decoding, experts, paging

__all__ = [
    "angles",
    "attention",
    "collective",
    "control",
    "conv",
    "counted",
    "decoding",
    "elementwise",
    "experts",
    "images",
    "indexing",
    "long_rows",
    "matmul",
    "movement",
    "norm",
    "paging",
    "pool",
    "powers",
    "recurrent",
    "reduction",
    "resize",
]
