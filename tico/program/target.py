"""The boards that a Program can be made for. Nothing else knows a chip's numbers.

docs/cost.md names the sources of these figures.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    """A board. Every figure but `chips` is that of one chip."""

    board: str
    arch: str
    chips: int
    cores: int
    """All of them, as Tenstorrent counts them for its peak rates."""
    grid: tuple[int, int]
    """The rows and columns of the cores that are left for calls once ttnn has taken its dispatch cores."""
    hertz: float
    l1_bytes: int
    packet_bytes: int
    """The most that the network on the chip moves at once."""
    dram_banks: int
    dram_bytes: int
    dram_bytes_per_second: float
    best_fidelity: str
    """The highest math fidelity that is safe together with float32 accumulation."""
    gains_by_banks: bool
    """Whether weights that are sharded over the DRAM banks are read faster, at the fidelities that we use."""

    @property
    def name(self) -> str:
        return f"{self.arch.capitalize()} {self.board}"

    @property
    def planning_grid(self) -> tuple[int, int]:
        """The smallest grid of any board with this chip. A Program that is planned for it fits them all."""
        return min(target.grid for target in TARGETS if target.arch == self.arch)


N150 = Target(
    board="n150",
    arch="wormhole",
    chips=1,
    cores=72,
    grid=(8, 8),
    hertz=1e9,
    l1_bytes=1464 << 10,
    packet_bytes=8192,
    dram_banks=12,
    dram_bytes=12 << 30,
    dram_bytes_per_second=288e9,
    best_fidelity="HiFi3",  # HiFi4 gives rare large errors there
    gains_by_banks=True,
)
N300 = replace(N150, board="n300", chips=2, cores=64, grid=(7, 8))
P150 = Target(
    board="p150",
    arch="blackhole",
    chips=1,
    cores=120,
    grid=(10, 11),
    hertz=1.35e9,
    l1_bytes=1536 << 10,
    packet_bytes=16384,
    dram_banks=8,
    dram_bytes=32 << 30,
    dram_bytes_per_second=512e9,
    best_fidelity="HiFi4",
    gains_by_banks=False,
)
TARGETS = (N150, N300, P150)
"""The first is the default."""
ARCHITECTURES = tuple(dict.fromkeys(target.arch for target in TARGETS))
SMALLEST = min(TARGETS, key=lambda target: target.grid)
"""What a declaration holds a call to, since it does not know the board."""


def target_of(arch: str | None = None, chips: int = 1) -> Target:
    """The board with that many such chips, or else that many boards of one."""
    boards = [target for target in TARGETS if target.arch == (arch or TARGETS[0].arch)]
    return next((target for target in boards if target.chips == chips), replace(boards[0], chips=chips))
