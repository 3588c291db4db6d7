"""`tico.load`."""

from __future__ import annotations

from typing import Any

from tico.program.precision import DEFAULT, Precision
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.loaded import LoadedModel
from tico.runtime.session import Session
from tico.support.files import PathLike


def load(
    path_or_model: PathLike | CircleModel,
    device: str = "auto",
    precision: Precision = DEFAULT,
    fallback: bool = True,
    arch: str | None = None,
    mesh: tuple[int, int] | None = None,
    trace: bool = False,
    timeout: float | None = None,
    *,
    parallel: str = "data",
    device_id: int | None = None,
    optimize: bool = True,
) -> Session:
    """Open a model on a device. Use the session in a `with` block, or close it.

    Args:
        device: `cpu`, `litert`, `emulator`, `mock`, `simulator`, `ttnn`, or `auto` for a card if there is one and
            else `cpu`.
        precision: The number format on the four ttnn devices: `fp32`, `bf16`, `bfp8`, `fast` or `bfp4`, or a mapping
            from module paths to those, where "" is the whole model. Left out, it is the choice that the file stores,
            if any; `auto` insists on that. `cpu` computes in the file's own dtypes.
        fallback: With False, refuse a model that needs the host for some operator, or on `litert` a call that
            needs `cpu`.
        arch: `wormhole` or `blackhole`, for `emulator`, `mock` and `simulator`. A card tells its own.
        mesh: The rows and columns of chips.
        trace: Capture the ttnn calls once, and replay them.
        timeout: Seconds after which a stuck run, or the opening of a card, ends with an error.
        parallel: What a mesh splits over its chips: the batch (`data`) or the weights (`tensor`).
        device_id: The card that `ttnn` takes, counted from 0. It leaves the others to other processes.
        optimize: With False, the ttnn devices run the plain plan: activations in DRAM, and ttnn's own blocks.
    """
    options: dict[str, Any] = {"fallback": fallback, "arch": arch, "mesh": mesh, "trace": trace, "timeout": timeout}
    options |= {"parallel": parallel, "device_id": device_id, "optimize": optimize}
    return Session(LoadedModel(open_model(path_or_model), device, precision=precision, **options))
