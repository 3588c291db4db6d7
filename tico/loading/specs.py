"""Inputs as people type them: `NAME=1x3x224x224:float32`."""

import re
from dataclasses import dataclass

import torch

from tico.errors import InputError
from tico.ir import DType

_DTYPES = {dtype.value: dtype.value for dtype in DType} | {
    "fp32": "float32", "f32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16",
    "half": "float16", "fp64": "float64", "double": "float64", "long": "int64", "i64": "int64", "i32": "int32",
    "f64": "float64", "int": "int32", "short": "int16", "i16": "int16", "i8": "int8", "u8": "uint8", "boolean": "bool",
}  # fmt: skip
_FORM = "Write it as NAME=1x3x224x224:float32."
_TYPE_FIRST = re.compile(r"(?P<dtype>[a-zA-Z][\w.]*)\s*(?P<shape>\[.*\])")


def parse_dtype(text: str) -> torch.dtype:
    name = re.sub(r"^(torch|numpy|np)\.", "", text.strip().lower())
    if name not in _DTYPES:
        raise InputError(f"{text!r} is no dtype. Choose one of: {', '.join(dtype.value for dtype in DType)}.")
    return getattr(torch, _DTYPES[name])


def split_numbers(text: str) -> list[str]:
    """The items of `1x3`, `1, 3`, `[1 3]` or `(1,)`."""
    inner = text.strip().strip("[]() ").removesuffix(",")
    return re.split(r"\s*[xX\u00d7*,]\s*|\s+", inner) if inner else []


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @staticmethod
    def parse(text: str) -> "InputSpec":
        """Parse `x=1x3:float32`, or `x: float32[1, 3]` as `inspect` prints it."""
        name, equals, rest = (part.strip(" '\"") for part in text.partition("=" if "=" in text else ":"))
        shape, colon, dtype = rest.partition(":")
        if typed := _TYPE_FIRST.fullmatch(rest):
            shape, colon, dtype = typed["shape"], ":", typed["dtype"]
        sizes = split_numbers(shape.strip().removeprefix("torch.Size"))
        # A leading zero is refused, since "1,024" may be meant as one number.
        if not equals or not name or not shape.strip() or not all(re.fullmatch("0|[1-9][0-9]{0,17}", n) for n in sizes):
            varies = {"-1", "?", "None", "N"} & set(sizes)
            hint = " For a size that varies, give an example and add --dynamic." if varies else ""
            raise InputError(f"Cannot read the input {text!r}. {_FORM}{hint}")
        return InputSpec(name, tuple(map(int, sizes)), parse_dtype(dtype) if colon else None)

    def example(self, default: torch.dtype = torch.float32, limit: int = 2) -> torch.Tensor:
        """Seeded values. Integers stay below `limit`, which any table holds by default, and a mask hides nothing."""
        dtype, seeded = self.dtype or default, torch.Generator().manual_seed(sum(self.name.encode()))
        try:
            if "key_padding_mask" in self.name:  # in torch's layers, True hides a place
                return torch.zeros(self.shape, dtype=dtype)
            if "mask" in self.name:
                return torch.ones(self.shape, dtype=dtype)
            if dtype.is_floating_point:
                return torch.randn(self.shape, generator=seeded).to(dtype)
            return torch.randint(limit, self.shape, generator=seeded).to(dtype)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The input {self.name} of shape {list(self.shape)} does not fit in memory.") from error
