"""From the arguments of `tico.load` to a backend."""

import sys
from dataclasses import replace
from typing import Any

from tico.devices.backend import Backend, Options
from tico.devices.registry import DEVICES
from tico.errors import InputError
from tico.ir import Model
from tico.program.precision import DEFAULT, Precision, formats_for
from tico.program.target import ARCHITECTURES


def _require_one_of(name: str, given: object, choices: tuple[object, ...]) -> None:
    if given not in choices:
        raise InputError(f"{name} is {given!r}. Choose one of: {', '.join(map(str, choices))}.")


def checked_options(model: Model, precision: Precision = DEFAULT, **others: Any) -> Options:
    overrides = formats_for(model, precision)
    options = Options(overrides.pop(""), overrides=overrides, **others)
    _require_one_of("arch", options.arch, (*ARCHITECTURES, None))
    if options.timeout is not None and not (isinstance(options.timeout, int | float) and options.timeout > 0):
        raise InputError(f"timeout is {options.timeout!r}. Give a positive number of seconds, or None.")
    if options.device_id is not None and not (type(options.device_id) is int and options.device_id >= 0):
        raise InputError(f"device_id is {options.device_id!r}. Give the number of a card, from 0, or None.")
    return _with_checked_mesh(options)


def check_device_id(device: str, options: Options) -> None:
    if options.device_id is not None and not DEVICES[device].is_card:
        raise InputError(
            f'device_id chooses a card, and the {device} device has none. Use device="ttnn", or leave it out.'
        )


def _with_checked_mesh(options: Options) -> Options:
    mesh = (1, 1) if options.mesh is None else options.mesh
    if not (isinstance(mesh, tuple | list) and len(mesh) == 2 and all(type(n) is int and n > 0 for n in mesh)):
        raise InputError(f"mesh is {mesh!r}. Give the rows and columns of chips, as (1, 2).")
    options = replace(options, mesh=(mesh[0], mesh[1]))
    _require_one_of("parallel", options.parallel, ("data", "tensor"))
    if options.parallel == "tensor" and options.chips == 1:
        raise InputError('parallel="tensor" needs several chips. Add mesh=(1, 2), or --mesh 1x2.')
    return options


def choose_device(device: str) -> str:
    _require_one_of("device", device, ("auto", *DEVICES))
    if device != "auto":
        return device
    from tico.devices.ttnn.chips.card import card_present

    chosen, why = ("ttnn", "found a Tenstorrent card") if card_present() else ("cpu", "found no card with ttnn")
    print(f"tico: {why}, so running on {chosen}", file=sys.stderr)
    return chosen


def open_backend(device: str, model: Model, options: Options) -> Backend:
    check_device_id(device, options)
    return DEVICES[device].backend_class()(model, options)


def require_numbers(device: str, purpose: str) -> None:
    if device in DEVICES and not DEVICES[device].gives_numbers:
        raise InputError(f'The {device} gives no numbers to {purpose}. Use device="emulator", or `tt-export check`.')
