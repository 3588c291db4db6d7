from tico.ir import Builder, Node, Value, ops, rewrites


def only_moves_ones(transpose: Node) -> bool:
    """Whether a transpose leaves the elements in their order."""
    moved = [axis for axis in transpose.attrs["perm"] if transpose.inputs[0].shape[axis] != 1]
    return moved == sorted(moved)


def _unswapped(x: Value) -> Value | None:
    node = x.made_by(ops.TRANSPOSE)
    swap = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return node.inputs[0] if node and node.attrs["perm"] == swap else None


@rewrites(ops.RESHAPE, ops.BATCH_MATMUL)
def absorb_transposes(g: Builder, node: Node) -> Value | None:
    """Let the operator after a transpose do its work.

    Before: y = reshape(transpose(x: [1, 1, 1, 8], [0, 3, 1, 2]), [1, 8]);  z = matmul(a, transpose(b))
    After:  y = reshape(x, [1, 8]);                                         z = matmul(a, b, adjoint_rhs=True)
    """
    if node.op is ops.RESHAPE:
        inner = node.inputs[0].made_by(ops.TRANSPOSE)
        return g.reshape(inner.inputs[0], node.attrs["shape"]) if inner and only_moves_ones(inner) else None
    a, b = node.inputs
    if plain := _unswapped(a):
        return g.clone_with(node, plain, b, adjoint_lhs=not node.attrs["adjoint_lhs"])
    if plain := _unswapped(b):
        return g.clone_with(node, a, plain, adjoint_rhs=not node.attrs["adjoint_rhs"])
    return None
