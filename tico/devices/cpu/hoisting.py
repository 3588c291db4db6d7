"""Which nodes a device on the host folds: those that export left, such as a mask that was too large to store."""

from collections.abc import Collection

from tico.ir import Builder, Node, Op, Rewrite, Value, ops
from tico.rewrites.constants.folding import recipes

_MOST_BYTES = 32 << 20


def hoisting(packing: Collection[Op] = ()) -> Rewrite:
    """A transpose is left where an operator in `packing` reads it, since packing transposes once for all shapes."""
    room = _MOST_BYTES

    def hoist(g: Builder, node: Node) -> list[Value] | None:
        nonlocal room
        if not (results := recipes(node)):
            return None
        if node.op is ops.TRANSPOSE and any(reader.op in packing for reader in node.output.uses):
            return None
        if (size := sum(value.nbytes for value in node.outputs)) > room:
            return None
        room -= size
        return [g.tensor(recipe.tensor()) for recipe in results]

    return Rewrite("hoist", None, hoist)
