"""The machine's cards and who holds them, read from files that the driver and ttnn keep. No card is touched."""

from __future__ import annotations

import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tico.errors import DeviceError

NODES = Path("/dev/tenstorrent")
VISIBLE = "TT_VISIBLE_DEVICES"
"""ttnn takes every card that this lists, or else all, whichever of them it is asked to open."""

_CLASS = Path("/sys/class/tenstorrent")
_LOCKS = Path("/dev/shm")
# ttnn's lock on a card is a robust pthread mutex, followed by a flag and by its owner's thread and process.
_LOCK = struct.Struct("I36x8x4xi")
_OWNER_BITS = (1 << 30) - 1
"""The part of the mutex's first word that holds its owner. Linux clears it when the owner dies."""


@dataclass(frozen=True)
class Card:
    device_id: int
    """Its place among the visible cards."""
    index: int
    """Its place among all cards, which is how TT_VISIBLE_DEVICES names it."""
    node: str

    def holder(self) -> int | None:
        """The process that has the card. One with another /dev/shm, as in another container, is not seen."""
        try:
            word, process = _LOCK.unpack((_LOCKS / f"TT_UMD_LOCK.CHIP_IN_USE_{self.node}_PCIe").read_bytes())
        except (OSError, struct.error):
            return None
        return process if word & _OWNER_BITS else None


def visible_cards() -> list[Card]:
    """In ttnn's order, which is by PCI address."""
    nodes = sorted((int(path.name) for path in NODES.glob("[0-9]*") if path.name.isdigit()), key=_place)
    names = os.environ.get(VISIBLE)
    wanted = None if names is None else [name.strip() for name in names.split(",")]
    indices = [
        index
        for index, node in enumerate(nodes)
        if wanted is None or any(name in _place(node)[0] if ":" in name else name == str(index) for name in wanted)
    ]
    return [Card(device_id, index, str(nodes[index])) for device_id, index in enumerate(indices)]


def _place(node: int) -> tuple[str, int]:
    return (_CLASS / f"tenstorrent!{node}/device").resolve().name, node


def chosen_cards(device_id: int | None) -> list[Card]:
    """The cards that ttnn is going to take."""
    cards = visible_cards()
    if device_id is None:
        return cards
    if device_id >= len(cards):
        among = f"{VISIBLE}={os.environ[VISIBLE]} leaves" if VISIBLE in os.environ else "this machine has"
        raise DeviceError(f"device_id is {device_id}, and {among} {len(cards)} card(s). They are numbered from 0.")
    return [cards[device_id]]


def busy_text(cards: list[Card]) -> str:
    """Which of them other processes hold. It is empty if none does."""
    holders = {card.device_id: card.holder() for card in cards}
    return "; ".join(
        f"card {device_id} is in use by {_process_text(process)}"
        for device_id, process in holders.items()
        if process not in (None, os.getpid())
    )


def free_card() -> Card | None:
    return next((card for card in visible_cards() if card.holder() is None), None)


def _process_text(process: int | None) -> str:
    with suppress(OSError, KeyError):  # it may be hidden from us, or its user may have no name here
        folder = Path(f"/proc/{process}")
        return f"process {process} ({(folder / 'comm').read_text().strip()}, of user {folder.owner()})"
    return f"process {process}"
