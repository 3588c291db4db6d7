"""Inputs as people type them: `NAME=1x3x224x224:float32`."""

import re
from dataclasses import dataclass

import torch

from tico.errors import InputError
from tico.ir import DType

_DTYPES = {dtype.value: dtype.value for dtype in DType} | {
    "fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16",
    "half": "float16", "fp64": "float64", "double": "float64", "long": "int64", "i64": "int64", "i32": "int32",
}  # fmt: skip
_FORM = "Write it as NAME=1x3x224x224:float32."


def parse_dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"{text!r} is no dtype. Choose one of: {', '.join(dtype.value for dtype in DType)}.")
    return getattr(torch, _DTYPES[name])


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @staticmethod
    def parse(text: str) -> "InputSpec":
        name, equals, rest = (part.strip() for part in text.partition("="))
        shape, colon, dtype = rest.partition(":")
        sizes = re.split(r"\s*[xX\u00d7,]\s*|\s+", shape.strip("[]() ,")) if shape.strip("[]() ") else []
        if not equals or not name or not shape.strip() or not all(size.isdecimal() for size in sizes):
            raise InputError(f"Cannot read the input {text!r}. {_FORM}")
        return InputSpec(name, tuple(map(int, sizes)), parse_dtype(dtype) if colon else None)

    def example(self, default: torch.dtype = torch.float32, limit: int = 2) -> torch.Tensor:
        """Seeded values. Integers stay below `limit`, which any table holds by default, and a mask hides nothing."""
        dtype, seeded = self.dtype or default, torch.Generator().manual_seed(sum(self.name.encode()))
        try:
            if "mask" in self.name:
                return torch.ones(self.shape, dtype=dtype)
            if dtype.is_floating_point:
                return torch.randn(self.shape, generator=seeded).to(dtype)
            return torch.randint(limit, self.shape, generator=seeded).to(dtype)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The input {self.name} of shape {list(self.shape)} does not fit in memory.") from error
