"""Decompositions: an operator written in simpler ones, where Circle has no builtin for it as it stands.

A decomposition has the operator's own signature, and returns None where the builtin will do. It sees only the types of
its operands. A file that holds an older decomposition still runs: the reader then leaves the builtins as they are.
"""

# ruff: noqa: F401 (they register)
from tico.ir.decompositions import elementwise, experts, indexing, network, paged, portable, recurrent, spatial
from tico.ir.decompositions.registry import Decomposer, decompose, decomposition_of

__all__ = ["Decomposer", "decompose", "decomposition_of"]
