from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.dims import surely_at_most

_SMALLEST_EXPERT = 1 << 12


@rewrites(ops.BATCH_MATMUL)
def multiply_experts_in_place(g: Builder, node: Node) -> Value | None:
    """A model that picks a matrix for each row would copy it for each row.

    Before: y = bmm(w[choices], x: [T, I, 1])
    After:  y = experts_in(x, choices, w)
    """
    adjoints = node.attrs["adjoint_lhs"], node.attrs["adjoint_rhs"]
    for side in (0, 1):
        gather, x = node.inputs[side].made_by(ops.GATHER, alone=True), node.inputs[1 - side]
        if gather is None or gather.attrs["axis"] or node.output.rank != 3 or node.output.shape[2 - side] != 1:
            continue
        weights, choices = gather.inputs
        if weights.data is None or (weights.rank, choices.rank, x.rank) != (3, 1, 3) or not x.dtype.is_float:
            continue
        experts, height, width = weights.static_shape
        # Every expert multiplies every row in the file's builtins, which must not cost more memory than the copies.
        is_mixture = height * width >= _SMALLEST_EXPERT and experts <= min(height, width)
        if is_mixture and x.shape[0] == choices.shape[0] and not surely_at_most(x.shape[0], 0):
            rows = g.reshape(x, (x.shape[0], x.shape[1] * x.shape[2]))
            result = g.op(ops.EXPERTS_IN, rows, g.unsqueeze(choices, 1), weights, transposed=adjoints[side] != side)
            return g.reshape(result, node.output.shape)
    return None
