"""ttnn's vocabulary as plain data: number formats, layouts, memories, and other arguments.

Each of these prints as the Python that makes the real thing, given `ttnn` and `device`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

TILE_SIZE = 32
LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127


class Constant(Enum):
    """A constant of ttnn. Its value is its dotted name there."""

    def __repr__(self) -> str:
        return str(self.value)


class DataType(Constant):
    """A number format of the device. There is no bool: a mask holds 0 and 1 in any of these."""

    FLOAT32 = "ttnn.float32"
    BFLOAT16 = "ttnn.bfloat16"
    BFLOAT8_B = "ttnn.bfloat8_b"
    BFLOAT4_B = "ttnn.bfloat4_b"
    INT32 = "ttnn.int32"
    UINT32 = "ttnn.uint32"
    UINT16 = "ttnn.uint16"

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @property
    def is_block_float(self) -> bool:
        """Whether 16 neighbours share an exponent. Such a format exists only in tiles."""
        return self in (BFLOAT8_B, BFLOAT4_B)


class Layout(Constant):
    ROW_MAJOR = "ttnn.ROW_MAJOR_LAYOUT"
    TILE = "ttnn.TILE_LAYOUT"


class Memory(Constant):
    """Where a tensor lies. Only DRAM and L1 can be passed as `memory_config=`."""

    DRAM = "ttnn.DRAM_MEMORY_CONFIG"
    L1 = "ttnn.L1_MEMORY_CONFIG"
    SHARDED = "sharded"  # in L1, by a TtnnObject that was passed as memory_config
    PICKED = "picked by ttnn"  # possibly sharded: the Program predicts nothing
    BANKED = "over the DRAM banks"  # a weight, of whose columns each bank holds a part
    HOST = "host"  # a convolution's weight, which ttnn prepares and moves on first use

    @property
    def is_interleaved(self) -> bool:
        return self in (DRAM, L1)


FLOAT32, BFLOAT16 = DataType.FLOAT32, DataType.BFLOAT16
BFLOAT8_B, BFLOAT4_B = DataType.BFLOAT8_B, DataType.BFLOAT4_B
INT32, UINT32, UINT16 = DataType.INT32, DataType.UINT32, DataType.UINT16
FLOATS = (BFLOAT16, FLOAT32, BFLOAT8_B, BFLOAT4_B)
ROW_MAJOR, TILE = Layout.ROW_MAJOR, Layout.TILE
DRAM, L1 = Memory.DRAM, Memory.L1

_BYTES_PER_16 = {
    FLOAT32: 64,
    BFLOAT16: 32,
    BFLOAT8_B: 17,
    BFLOAT4_B: 9,
    INT32: 64,
    UINT32: 64,
    UINT16: 32,
}


def round_up(size: int, multiple: int = TILE_SIZE) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Spec:
    """What is known about a device tensor before anything runs.

    `fill` is what the tile padding holds when the tensor is made, or None if nobody knows.
    `scheme` is how a convolution was asked to shard it, for the cost model. Neither takes part in equality.
    """

    shape: tuple[int, ...]
    dtype: DataType
    layout: Layout = TILE
    memory: Memory = DRAM
    fill: float | None = field(default=None, compare=False)
    scheme: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape in memory: tiles round the last two dimensions up to 32."""
        if self.layout is ROW_MAJOR:
            return self.shape or (1,)
        *batch, height, width = (1,) * (2 - self.rank) + self.shape
        return (*batch, round_up(height), round_up(width))

    @property
    def is_padded(self) -> bool:
        return math.prod(self.padded_shape) != math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size with tile padding, but without the allocator's alignment of pages."""
        return math.prod(self.padded_shape) * _BYTES_PER_16[self.dtype] // 16

    def like(self, **changes: Any) -> Spec:
        """The spec of a result: this one with `changes`, unknown padding and no known sharding."""
        memory = self.memory if self.memory.is_interleaved else Memory.PICKED
        return replace(self, **{"fill": None, "memory": memory, **changes})

    def __str__(self) -> str:
        return f"{self.dtype.name.lower()}{list(self.shape)} {self.layout.name} {self.memory.name}"


@dataclass(frozen=True, repr=False)
class TtnnObject:
    """An object that exists only once ttnn is imported, such as an enum or a config.

    Name it by its dotted path from `ttnn` or `device`, and call it to construct something:

        TtnnObject("ttnn.TensorMemoryLayout.HEIGHT_SHARDED")
        TtnnObject("ttnn.Conv2dConfig")(activation=unary("RELU"), reshard_if_not_optimal=True)

    Real ttnn gets the real object. The emulator reads `name`, `args` and `option()`.
    """

    path: str
    args: tuple[Any, ...] | None = None  # None: named, not called
    kwargs: tuple[tuple[str, Any], ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> TtnnObject:
        return TtnnObject(self.path, args, tuple(kwargs.items()))

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def option(self, keyword: str, default: Any = None) -> Any:
        return dict(self.kwargs).get(keyword, default)

    def __repr__(self) -> str:
        if self.args is None:
            return self.path
        return f"{self.path}({format_arguments(self.args, dict(self.kwargs))})"


DEVICE = TtnnObject("device")
CORE_GRID = TtnnObject("device.core_grid")


def unary(name: str, *parameters: float) -> TtnnObject:
    """A fused activation, by its name in `ttnn.UnaryOpType`: `unary("LEAKY_RELU", 0.1)`."""
    return TtnnObject("ttnn.UnaryWithParam")(TtnnObject(f"ttnn.UnaryOpType.{name}"), *parameters)


GELU_FROM_TABLE = unary("GELU", 1.0)
"""Six straight pieces on each side, which are off by up to 0.024 and take a thirteenth of the time."""


def compute_config(
    fidelity: str = "HiFi4",
    *,
    fp32_dest_acc_en: bool = True,
    packer_l1_acc: bool = True,
    math_approx_mode: bool = False,
) -> TtnnObject:
    """A compute kernel config, for Blackhole too. `fidelity` is LoFi, HiFi2, HiFi3 or HiFi4."""
    return TtnnObject("ttnn.WormholeComputeKernelConfig")(
        math_fidelity=TtnnObject(f"ttnn.MathFidelity.{fidelity}"),
        math_approx_mode=math_approx_mode,
        fp32_dest_acc_en=fp32_dest_acc_en,
        packer_l1_acc=packer_l1_acc,
    )


def format_argument(value: Any) -> str:
    """`value` as Python source."""
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, list):
        return f"[{format_arguments(value, {})}]"
    if isinstance(value, tuple):
        return f"({format_arguments(value, {})}{',' if len(value) == 1 else ''})"
    return repr(value)


def format_arguments(args: Any, kwargs: dict[str, Any]) -> str:
    """What stands between the parentheses of a call."""
    named = [f"{keyword}={format_argument(value)}" for keyword, value in kwargs.items()]
    return ", ".join([*map(format_argument, args), *named])
