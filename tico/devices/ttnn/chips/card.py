"""`device="ttnn"`: a card, or the simulator that TT_METAL_SIMULATOR names."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import closing, nullcontext

from tico.devices.backend import Options
from tico.devices.ttnn.chips import driver
from tico.devices.ttnn.chips.card_wait import notice_if_slow, require_opening_within, wait_until_free
from tico.devices.ttnn.chips.chip import TtnnDevice, require_kind, shared_device, ttnn_directory
from tico.devices.ttnn.chips.mesh import CardMesh, TtnnMesh
from tico.errors import DeviceError, InputError

_taken: list[driver.Card] | None = None
"""The cards that ttnn took when this process first opened one, which on a simulator are none. It never lets go."""


def card_present() -> bool:
    """Whether the driver shows a card and ttnn is installed. Imports nothing and opens nothing."""
    return bool(driver.visible_cards()) and importlib.util.find_spec("ttnn") is not None


def is_simulated() -> bool:
    return bool(os.environ.get("TT_METAL_SIMULATOR"))


def card_variables(device_id: int | None) -> dict[str, str]:
    """What makes that card the only one that ttnn sees. Its own `device_id` would leave it holding all of them."""
    return {} if device_id is None else {driver.VISIBLE: str(driver.chosen_cards(device_id)[0].index)}


def open_card(options: Options) -> TtnnDevice:
    global _taken
    _require_card(options)
    can_trace = not os.environ.get("TT_METAL_SLOW_DISPATCH_MODE")
    if options.trace and not can_trace:
        raise DeviceError("ttnn has no traces with TT_METAL_SLOW_DISPATCH_MODE set. Run without trace=True.")
    require_kind("ttnn")
    cards, mesh = _free_cards(options), options.mesh or (1, 1)
    variables = card_variables(cards[0].device_id if len(cards) == 1 < len(driver.visible_cards()) else None)

    def make() -> TtnnDevice:
        if options.chips == 1:
            return TtnnDevice("ttnn", variables, can_trace=can_trace)
        return (TtnnMesh if is_simulated() else CardMesh)("ttnn", variables, can_trace=can_trace, mesh=mesh)

    with nullcontext() if is_simulated() or _taken is not None else notice_if_slow():
        device = shared_device("ttnn", make, mesh, options.needs_fabric)
    _taken = cards
    if options.arch not in (None, device.arch):
        device.close()
        raise DeviceError(f"arch={options.arch!r} was asked for, but the chip is a {device.arch}. Leave arch out.")
    return device


def card_arch(options: Options) -> str:
    """The card's architecture. A child asks, since a process keeps the card that it opens until it exits."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(_own_arch, options).result()
    except BrokenProcessPool:
        raise DeviceError("The process ended while it opened the card. `tt-export doctor` tests the devices.") from None


def _own_arch(options: Options) -> str:
    with closing(open_card(options)) as device:
        return device.arch


def _require_card(options: Options) -> None:
    ttnn_directory("ttnn")
    if os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"):
        raise DeviceError(
            "TT_METAL_MOCK_CLUSTER_DESC_PATH is set, so ttnn would compute nothing and return zeros. "
            'Unset it to use a card, or use device="mock".'
        )
    if is_simulated() and options.device_id is not None:
        raise InputError("device_id chooses a card, and TT_METAL_SIMULATOR names a simulator. Leave one of them out.")
    if not is_simulated() and not card_present():
        hidden = f" that {driver.VISIBLE} names" * (driver.VISIBLE in os.environ)
        raise DeviceError(
            f"No Tenstorrent card was found: {driver.NODES} lists none{hidden}. A card needs Tenstorrent's driver "
            '(tt-kmd) and its kernel compiler (SFPI) installed. Without one, device="simulator" runs real kernels, '
            'device="emulator" gives numbers sooner, and device="mock" checks the model with the real ttnn.'
        )


def _free_cards(options: Options) -> list[driver.Card]:
    """The cards to open, once nobody else has them."""
    visible = [] if is_simulated() else driver.visible_cards()
    cards = driver.chosen_cards(options.device_id) if visible else []
    # The user's own code may have opened ttnn.
    held = [card for card in visible if card.holder() == os.getpid()] or _taken
    if held is None:
        wait_until_free(cards, options.timeout)
        if options.timeout is not None:
            require_opening_within(options.timeout, {**os.environ, **card_variables(options.device_id)})
        return cards
    if options.device_id is not None and held != cards:
        raise DeviceError(
            f"This process holds card(s) {', '.join(str(card.device_id) for card in held)} until it exits, and ttnn "
            f"chooses its cards only once. Give device_id={options.device_id} to the first session, or leave it out."
        )
    return held
