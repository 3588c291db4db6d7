"""The operand of a DEQUANTIZE, as a quantised tensor."""

from typing import Any, NamedTuple

import numpy as np

from tico.circle.options import tensor_type
from tico.ir import Data, Node
from tico.ir.packed import nibbles_of
from tico_schema import circle as schema


class QuantizedOperand(NamedTuple):
    node: Node

    @property
    def stored(self) -> Data:
        codes = self.node.inputs[0].data
        assert codes is not None
        return nibbles_of(codes) if self.node.attrs["bits"] == 4 else codes

    def describe(self, tensor: Any) -> None:
        """Give one of the bindings' tensors its type and its scales."""
        codes, scales = self.node.inputs
        assert scales.data is not None
        tensor.type = schema.TensorType.INT4 if self.node.attrs["bits"] == 4 else tensor_type(codes.dtype)
        numbers = scales.data.array().reshape(-1)
        tensor.quantization = schema.QuantizationParametersT(
            scale=numbers,
            zeroPoint=np.full(len(numbers), self.node.attrs["zero_point"], np.int64),
            quantizedDimension=next((axis for axis, count in enumerate(scales.shape) if count != 1), 0),
        )
