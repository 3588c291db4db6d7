"""Graph rewrites that turn several operators into what ttnn runs in one launch."""

from tico.ir import Graph, rewrite
from tico.lowering.constants import fold_lazily


def fuse(graph: Graph, precision: str) -> None:
    rewrite(graph, [fold_lazily])
