"""Lowering for a mesh. Every chip runs the same Program, on its own rows of the batch or with its own weights.

A Graph-to-Graph step gives the Graph of one chip, which is then lowered like any other.
"""

from tico.lowering.mesh.pipeline import MeshProgram, lower_for_mesh

__all__ = ["MeshProgram", "lower_for_mesh"]
