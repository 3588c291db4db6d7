"""The kind of a call: all that selects its kernel and that kernel's path, as one line of text.

    linear(bf16, bfp8, bias=bf16, HiFi3 fp32_acc l1_acc) wide, partial sums
    permute(bf16 rows) width moves

A tensor is in tiles and interleaved unless it says otherwise, and "in L1" says that one of them does not lie in DRAM.
Numbers and sizes count only through the `path` trait of the call's declaration.
"""

from __future__ import annotations

from typing import Any

from tico.program.calls import FUNCTIONS
from tico.program.calls.matmul import BANKED_CONFIG, LINE_CONFIG, RECTANGLE_CONFIG
from tico.program.calls.norm import SHARDED_NORM_CONFIG
from tico.program.calls.table import specs_of
from tico.program.specs import DRAM, GELU_FROM_TABLE, L1, TILE, Constant, DataType, Layout, Memory, Spec, TtnnObject
from tico.program.steps import Call

_WORDS: dict[Any, str] = {
    **{DataType.FLOAT32: "fp32", DataType.BFLOAT16: "bf16", DataType.BFLOAT8_B: "bfp8", DataType.BFLOAT4_B: "bfp4"},
    **{Layout.ROW_MAJOR: "rows", Layout.TILE: "tiles", Memory.PICKED: "sharded"},
}
_SUMMED_UP = {LINE_CONFIG: "blocks", RECTANGLE_CONFIG: "blocks", BANKED_CONFIG: "banks", SHARDED_NORM_CONFIG: "shards"}
_COMPUTE_FLAGS = {"math_approx_mode": "approx", "fp32_dest_acc_en": "fp32_acc", "packer_l1_acc": "l1_acc"}
_COMPUTE_KEYWORDS = ("compute_kernel_config", "compute_config")
_IDLE_KEYWORDS = ("device", "keepdim", "compute_with_storage_grid_size", "bias_tensor", "weight_tensor")
"""These select nothing that the other arguments do not."""


def kind_of(call: Call) -> str | None:
    """None for a call that launches no kernel."""
    function = FUNCTIONS[call.function]
    args, kwargs = specs_of((call.args, {key: item for key, item in call.kwargs.items() if key != function.out}))
    path = function.path(*args, **function.own_arguments(kwargs))
    if path is None:
        return None
    kwargs = function.own_arguments(kwargs) if isinstance(kwargs.get("memory_config"), Memory) else kwargs
    path = {**path, "in L1": any(x.memory is L1 for x in (*call.operands, *call.results))}
    words = [*map(_word, args), *(_keyword(key, item, _word(item)) for key, item in sorted(kwargs.items()))]
    taken = ", ".join(name for name, is_taken in path.items() if is_taken)
    return f"{call.function.rpartition('.')[2]}({', '.join(filter(None, words))}) {taken}".strip()


def _keyword(keyword: str, item: Any, word: str) -> str:
    if keyword in _IDLE_KEYWORDS or not (word or item is True):
        return ""
    return keyword if item is True else word if keyword in _COMPUTE_KEYWORDS else f"{keyword}={word}"


def _word(item: Any) -> str:
    """An argument as far as it selects a kernel. Nothing is left of a number."""
    match item:
        case Spec():
            return " ".join(
                _word(part) for part in (item.dtype, item.layout, item.memory) if part not in (TILE, DRAM, L1)
            )
        case Constant():
            return _WORDS.get(item, item.name.lower())
        case TtnnObject():
            return _config(item)
        case list() | tuple():
            return " ".join(dict.fromkeys(filter(None, map(_word, item))))
    return item if isinstance(item, str) else ""


def _config(config: TtnnObject) -> str:
    """A config's own numbers are its blocking, so they stay. A product has so many that its `path` sums them up."""
    if config.args is None:
        return config.name
    if fidelity := config.option("math_fidelity"):
        return " ".join([fidelity.name, *(word for flag, word in _COMPUTE_FLAGS.items() if config.option(flag))])
    if config == GELU_FROM_TABLE:
        return "GELU table"
    if config.path in _SUMMED_UP:
        return " ".join([_SUMMED_UP[config.path], _word(config.option("fused_activation"))]).strip()
    options = (_keyword(key, x, str(x) if type(x) is int else _word(x)) for key, x in sorted(config.kwargs))
    words = [word for word in (*map(_word, config.args), *options) if word]
    return words[0] if len(words) == 1 else f"[{' '.join(words)}]"
