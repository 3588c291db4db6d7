"""Circle files: reading and writing them. Importing this imports neither torch nor the flatbuffer bindings."""

from typing import BinaryIO

from tico.circle.contents import FORMAT_VERSION
from tico.circle.reading.read import read_model
from tico.ir import Model

__all__ = ["FORMAT_VERSION", "read_model", "write_model"]


def write_model(model: Model, file: BinaryIO, *, tflite: bool = False) -> None:
    """`file` is empty and can seek."""
    from tico.circle.writing import write  # the bindings take longer to import than a file takes to open

    write.write_model(model, file, tflite=tflite)
