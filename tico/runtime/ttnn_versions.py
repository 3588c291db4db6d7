"""The versions of ttnn that are tested, and how the simulators' older ones differ from the current one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tico.lowering.program import Call
from tico.lowering.specs import ROW_MAJOR, TILE_SIZE, Symbol

CURRENT = "0.81.1"
OLD = ("0.60.1", "0.63.0")
TESTED = (CURRENT, *OLD)


def _absent(value: Any) -> None:
    return None


def _by_name(activation: Symbol) -> str:
    kind, *parameters = activation.args or ()
    if parameters and kind.name != "GELU":
        raise ValueError(f"this old ttnn cannot fuse {kind.name}")
    return kind.name.lower().removesuffix("_tanh")


_POOLS = "max_pool2d avg_pool2d"

# (versions, functions or configs, keyword, what its value becomes there; None leaves the keyword out)
DIFFERENCES: list[tuple[tuple[str, ...], str, str, Callable[[Any], Any]]] = [
    (OLD, "linear matmul", "activation", _by_name),
    (OLD[:1], "Conv2dConfig", "activation", _by_name),
    (OLD, "Conv2dConfig", "config_tensors_in_dram", _absent),
    (OLD, "conv2d", "slice_config", lambda config: None if config.name == "Conv2dL1FullSliceConfig" else config),
    (OLD, _POOLS, "config_tensor_in_dram", _absent),
    (OLD, _POOLS, "compute_kernel_config", _absent),
    (OLD[:1], _POOLS, "output_layout", lambda layout: None if layout is ROW_MAJOR else layout),
    (OLD, "gelu", "variant", _absent),
    (OLD, "add subtract multiply divide", "fast_and_approximate_mode", _absent),
]
_COUNT_PADDING = ("ttnn.layer_norm", "ttnn.rms_norm")


def adapted(call: Call, version: str) -> Call:
    """`call` as that version of ttnn spells it."""
    if version not in OLD:
        return call
    if call.function in _COUNT_PADDING and call.results[0].shape[-1] % TILE_SIZE:
        raise ValueError(f"ttnn {version} gets it wrong for a width that is no multiple of {TILE_SIZE}")
    if call.function == "ttnn.expand":  # its kernel writes to unaligned addresses
        x, shape = call.args
        return replace(call, function="ttnn.repeat", args=(x, [new // old for new, old in zip(shape, x.shape)]))
    return replace(call, kwargs=_keywords(call.function, call.kwargs, version))


def _keywords(path: str, kwargs: dict[str, Any], version: str) -> dict[str, Any]:
    changed = {
        keyword: replace(value, kwargs=tuple(_keywords(value.path, dict(value.kwargs), version).items()))
        if isinstance(value, Symbol)
        else value
        for keyword, value in kwargs.items()
    }
    for versions, names, keyword, change in DIFFERENCES:
        if version in versions and path.rpartition(".")[2] in names.split() and changed.get(keyword) is not None:
            changed[keyword] = change(changed[keyword])
    return {keyword: value for keyword, value in changed.items() if value is not None}
