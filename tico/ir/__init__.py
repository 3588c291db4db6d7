"""The Graph and what works on any Graph. Importing this does not import torch."""

from tico.ir import ops
from tico.ir.builder import Builder, Operand
from tico.ir.check import check_graph
from tico.ir.data import Data, TensorData
from tico.ir.dims import Dim, DynamicDimension, Shape, Sym
from tico.ir.dtypes import DType, Type
from tico.ir.graph import Graph, GraphError, Node, Op, Origin, Source, Value
from tico.ir.model import Entry, Model, Parameter, Tree
from tico.ir.rewrite import Rewrite, Rewriter, rewrite, rewrites
from tico.ir.text import graph_text

__all__ = [
    "Builder",
    "DType",
    "Data",
    "Dim",
    "DynamicDimension",
    "Entry",
    "Graph",
    "GraphError",
    "Model",
    "Node",
    "Op",
    "Operand",
    "Origin",
    "Parameter",
    "Rewrite",
    "Rewriter",
    "Shape",
    "Source",
    "Sym",
    "TensorData",
    "Tree",
    "Type",
    "Value",
    "check_graph",
    "graph_text",
    "ops",
    "rewrite",
    "rewrites",
]
