"""The versions of ttnn that are tested, and how the simulators' older ones differ from the current one.

`emit --ttnn-version` writes their calls, and CI runs 0.60.1 on wolfpine, whose own gaps are listed with it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tico.errors import DeviceError
from tico.program.calls.elementwise import OPERAND_ACTIVATIONS
from tico.program.listing import format_source
from tico.program.specs import ROW_MAJOR, TILE, TILE_SIZE, TtnnObject
from tico.program.steps import Call, DeviceTensor, Program, Step

CURRENT = "0.81.1"
OLDEST = ("0.60.1",)
OLD = (*OLDEST, "0.63.0")
TESTED = (CURRENT, *OLD)

Change = Callable[[Call], list[Call]]
"""From a call to those that do its job, with the same results."""

_UNFUSED = {"GELU_TANH": "gelu", "HARDTANH": "clamp"}


def _pruned(kwargs: Any, keywords: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: replace(item, kwargs=tuple(_pruned(item.kwargs, keywords).items()))
        if isinstance(item, TtnnObject)
        else item
        for key, item in dict(kwargs).items()
        if key not in keywords and item is not None
    }


def _without(*keywords: str) -> Change:
    """Leave these keywords out of the call and of its configs."""
    return lambda call: [replace(call, kwargs=_pruned(call.kwargs, keywords))]


def _then(calls: list[Call], function: str, *args: Any) -> list[Call]:
    *earlier, last = calls
    between = DeviceTensor(last.results[0].spec)
    return [
        *earlier,
        replace(last, results=(between,)),
        Call(function, (between, *args), {}, last.results, last.source),
    ]


def _activation_apart(call: Call) -> list[Call]:
    config = call.kwargs.get("conv_config", TtnnObject(""))
    fused = [call.kwargs.get("activation"), config.option("activation"), *call.kwargs.get("activations", ())]
    calls = _without("activation", "activations")(call)
    for kind, *parameters in (activation.args for activation in fused if activation):
        operands = () if kind.name == "GELU" else parameters  # its parameter only asks for the exact one
        calls = _then(calls, f"ttnn.{_UNFUSED.get(kind.name, kind.name.lower())}", *operands)
    return calls


def _operand_activations_apart(call: Call) -> list[Call]:
    calls, args = [], list(call.args)
    for place, keyword in enumerate(OPERAND_ACTIVATIONS):
        for activation in call.kwargs.get(keyword, ()):
            operand, args[place] = args[place], DeviceTensor(args[place].spec.like())
            calls.append(Call(f"ttnn.{activation.args[0].name.lower()}", (operand,), {}, (args[place],), call.source))
    return [*calls, *_without(*OPERAND_ACTIVATIONS)(replace(call, args=tuple(args)))]


def _layout_apart(call: Call) -> list[Call]:
    calls = _without("output_layout")(call)
    return _then(calls, "ttnn.to_layout", TILE) if call.results[0].layout is TILE else calls


def _tiled_image(call: Call) -> list[Call]:
    image = call.kwargs["input_tensor"]
    if image.layout is TILE or image.shape[-1] % 8 == 0:
        return [call]
    tiled = DeviceTensor(image.spec.like(layout=TILE))
    tilize = Call("ttnn.to_layout", (image, TILE), {}, (tiled,), call.source)
    return [tilize, replace(call, kwargs={**call.kwargs, "input_tensor": tiled})]


def _as_repeat(call: Call) -> list[Call]:
    x, shape = call.args
    return [replace(call, function="ttnn.repeat", args=(x, [new // old for new, old in zip(shape, x.shape)]))]


def _refused(why: str, unless: Callable[[DeviceTensor], bool] = lambda x: False) -> Change:
    def check(call: Call) -> list[Call]:
        if unless(call.operands[0]):
            return [call]
        raise DeviceError(
            f'On this old ttnn, {call.function} ({format_source(call.source)}) {why}. Use device="emulator".'
        )

    return check


_POOLS = "max_pool2d avg_pool2d"
_ARITHMETIC = "add subtract multiply divide"

DIFFERENCES: list[tuple[tuple[str, ...], str, Change]] = [
    # Keywords that came later.
    (OLD, "conv2d", _without("config_tensors_in_dram", "slice_config")),
    (OLD, _POOLS, _without("config_tensor_in_dram", "compute_kernel_config")),
    (OLD, f"gelu {_ARITHMETIC}", _without("variant", "fast_and_approximate_mode")),
    (OLDEST, _POOLS, _layout_apart),
    # Activations were strings then, and wolfpine's packer has neither ReLU nor float32 accumulation.
    (OLD, f"linear matmul conv2d {_ARITHMETIC}", _activation_apart),
    (OLD, "multiply", _operand_activations_apart),
    (OLDEST, "linear matmul conv2d", _without("packer_l1_acc")),
    # Kernels that mishandle rows of few bytes, or count the tile padding.
    (OLD, "expand", _as_repeat),
    (OLDEST, "conv2d", _tiled_image),
    (OLDEST, "pad", _refused("is wrong for such rows", lambda x: x.layout is not ROW_MAJOR or x.shape[-1] % 8 == 0)),
    (OLD, "layer_norm rms_norm", _refused("needs a width of whole tiles", lambda x: x.shape[-1] % TILE_SIZE == 0)),
    # Instructions that end the simulators.
    (OLD, "softmax", _without("fp32_dest_acc_en")),
    (OLD, "transformer.scaled_dot_product_attention", _refused("uses an instruction that the simulators lack")),
]


def adapted(program: Program, version: str) -> Program:
    """`program` as that version of ttnn runs it."""
    steps = program.steps
    for versions, names, change in DIFFERENCES:
        if version in versions:
            steps = [changed for step in steps for changed in _applied(change, names.split(), step)]
    return replace(program, steps=steps)


def _applied(change: Change, names: list[str], step: Step) -> list[Any]:
    return change(step) if isinstance(step, Call) and step.function.removeprefix("ttnn.") in names else [step]
