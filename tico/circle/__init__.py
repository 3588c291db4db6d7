"""Circle files: reading and writing them. Importing this does not import torch."""

from tico.circle.container import FORMAT_VERSION
from tico.circle.read import read_model
from tico.circle.write import write_model

__all__ = ["FORMAT_VERSION", "read_model", "write_model"]
