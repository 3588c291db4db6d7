"""The boards that a Program can be made for. Nothing else knows a chip's numbers.

docs/cost.md names the sources of these figures.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Target:
    """A board, or a machine of several. Every figure but `mesh` is that of one chip."""

    board: str
    arch: str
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
    link_bytes_per_second: float
    """Of one Ethernet link, in each direction."""
    links: int = 2
    """Between two neighbouring chips."""
    mesh: tuple[int, int] = (1, 1)
    """How the chips are joined."""

    @property
    def chips(self) -> int:
        return self.mesh[0] * self.mesh[1]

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
    link_bytes_per_second=12.5e9,
)
N300 = replace(N150, board="n300", mesh=(1, 2), cores=64, grid=(7, 8))
T3K = replace(N300, board="t3k", mesh=(1, 8))
GALAXY = replace(N150, board="galaxy", mesh=(8, 4), links=4)
"""Its chips have a ninth row of cores, which no Program is planned for."""
P150 = Target(
    board="p150",
    arch="blackhole",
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
    link_bytes_per_second=50e9,
)
TARGETS = (N150, N300, P150, T3K, GALAXY)
"""The first is the default."""
ARCHITECTURES = tuple(dict.fromkeys(target.arch for target in TARGETS))
SMALLEST = min(TARGETS, key=lambda target: target.grid)
"""What a declaration holds a call to, since it does not know the board."""


def target_of(arch: str | None = None, mesh: tuple[int, int] | None = None) -> Target:
    """The smallest board that has so many such chips, or else the largest, with its chips joined as `mesh`."""
    rows, columns = mesh or (1, 1)
    boards = [target for target in TARGETS if target.arch == (arch or TARGETS[0].arch)]
    return replace(next((one for one in boards if one.chips >= rows * columns), boards[-1]), mesh=(rows, columns))
