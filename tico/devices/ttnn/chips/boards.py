"""The boards that the mock and the simulator stand for, as ttnn's cluster descriptions."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Board:
    name: str
    chip: str
    chips: int
    board_id: int
    harvesting: dict[str, int]

    def cluster_description(self) -> str:
        """Python's notation for these values is also YAML."""
        chips = list(range(self.chips))
        links = [[{"chip": 0, "chan": 8 + lane}, {"chip": 1, "chan": lane}] for lane in (0, 1)]
        description = {
            "boards": [[{"board_id": self.board_id}, {"board_type": self.name}, {"chips": chips}]],
            "arch": dict.fromkeys(chips, self.chip),
            "chips": {chip: [chip, 0, 0, 0] for chip in chips if self.chip != "blackhole"},
            "chips_with_mmio": [{0: 0}],
            "ethernet_connections": links if self.chips > 1 else [],
            "harvesting": {chip: {"noc_translation": "true", **self.harvesting} for chip in chips},
        }
        return str(description)


_BLACKHOLE_HARVESTING = {"harvest_mask": 192, "eth_harvesting_mask": 288, "pcie_harvesting_mask": 2}
BOARDS = {
    ("wormhole", 1): Board("n150", "wormhole_b0", 1, 0x100018000000001, {"harvest_mask": 64}),
    ("wormhole", 2): Board("n300", "wormhole_b0", 2, 0x100014000000001, {"harvest_mask": 65}),
    ("blackhole", 1): Board("p150", "blackhole", 1, 0x40100000001, _BLACKHOLE_HARVESTING),
}
