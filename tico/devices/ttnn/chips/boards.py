"""The boards that the mock and the simulator stand for, as ttnn's cluster descriptions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Link = tuple[int, int, int, int]
"""A chip and the first of its channels, and the same for the other end."""


@dataclass(frozen=True)
class Board:
    """A card, or a machine of cards."""

    name: str
    chip: str
    cards: Sequence[Sequence[int]]
    """The chips of each."""
    board_id: int
    harvesting: dict[str, int]
    links: Sequence[Link] = ()
    lanes: int = 2
    """The channels of each link."""
    places: Sequence[tuple[int, int]] = ()
    """Each chip's column and row, where the firmware routes by them. Only a card's first chip is then on PCIe."""
    more: dict[str, Any] = field(default_factory=dict)

    @property
    def chips(self) -> int:
        return sum(map(len, self.cards))

    def cluster_description(self) -> str:
        """JSON is also YAML."""
        chips, cards = range(self.chips), enumerate(self.cards)
        on_pcie = [card[0] for card in self.cards] if self.places else chips
        description = {
            "boards": [[{"board_id": self.board_id + n}, {"board_type": self.name}, {"chips": x}] for n, x in cards],
            "arch": dict.fromkeys(chips, self.chip),
            "chips": {chip: [*place, 0, 0] for chip, place in enumerate(self.places)},
            "chips_with_mmio": [{chip: chip} for chip in on_pcie],
            "ethernet_connections": [
                [{"chip": a, "chan": from_a + lane}, {"chip": b, "chan": from_b + lane}]
                for a, from_a, b, from_b in self.links
                for lane in range(self.lanes)
            ],
            "harvesting": {chip: {"noc_translation": True, **self.harvesting} for chip in chips},
        }
        return json.dumps(description | self.more)


def _n300s(cards: int) -> Board:
    """Cards lie in two rows, and further cards face them: the chips on PCIe are the inner columns."""
    outer, is_t3k = range(cards, 2 * cards), cards == 4
    places = [(card // 2 + is_t3k, card % 2) for card in range(cards)]
    places += [(3 * (card // 2) if is_t3k else 1, card % 2) for card in range(cards)]
    links = [(card, 8, chip, 0) for card, chip in enumerate(outer)]
    links += [(chip, 14, chip + 1, 14) for chip in range(0, cards - 1, 2)]
    links += [(chip, 6, chip + 1, 6) for chip in outer[:-1:2]]
    links += [(chip, 6, chip + 2, 6) for chip in range(cards - 2)]
    chips = [[card, chip] for card, chip in enumerate(outer)]
    return Board("n300", "wormhole_b0", chips, 0x100014000000001, {"harvest_mask": 65}, links, places=places)


def _grid(rows: int, columns: int, across: tuple[int, int], down: tuple[int, int]) -> list[Link]:
    """Links between neighbours, for chips that count along the rows. `across` and `down` are the two ends' channels."""
    chips = range(rows * columns)
    links = [(chip, across[0], chip + 1, across[1]) for chip in chips if (chip + 1) % columns]
    return links + [(chip, down[0], chip + columns, down[1]) for chip in chips[:-columns]]


def _galaxy() -> Board:
    """Four trays of eight chips, which mirror each other. ttnn tells a chip's tray and place by its PCI bus."""
    trays = (0xC0, 0x00), (0x40, 0x80)
    buses = (
        trays[row // 4][column // 2] + 1 + min(row, 7 - row) + 4 * min(column, 3 - column)
        for row in range(8)
        for column in range(4)
    )
    more = {"chip_to_bus_id": {chip: f"{bus:#06x}" for chip, bus in enumerate(buses)}}
    links = _grid(8, 4, (12, 0), (8, 4))
    return Board("ubb", "wormhole_b0", [list(range(32))], 0x100035100000000, {"harvest_mask": 0}, links, 4, more=more)


def _p150s(cards: int) -> Board:
    harvesting = {"harvest_mask": 192, "eth_harvesting_mask": 288, "pcie_harvesting_mask": 2}
    ends, lanes = (((4, 6), (8, 8)), 2) if cards == 8 else (((4, 4), (8, 8)), 4)
    links = _grid(2, cards // 2, *ends) if cards > 2 else _grid(1, cards, *ends)
    return Board("p150", "blackhole", [[card] for card in range(cards)], 0x40100000001, harvesting, links, lanes)


BOARDS = {
    ("wormhole", 1): Board("n150", "wormhole_b0", [[0]], 0x100018000000001, {"harvest_mask": 64}, places=[(0, 0)]),
    **{("wormhole", 2 * cards): _n300s(cards) for cards in (1, 2, 4)},
    ("wormhole", 32): _galaxy(),
    **{("blackhole", cards): _p150s(cards) for cards in (1, 2, 4, 8)},
}
"""By chip and number of chips, the smallest first."""
