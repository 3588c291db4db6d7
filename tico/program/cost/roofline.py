"""The least time that a card needs for a Program, from Tenstorrent's published figures.

docs/cost.md names the sources, and what the estimate leaves out.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tico.program.buffers import is_view
from tico.program.calls import FUNCTIONS
from tico.program.calls.table import specs_of
from tico.program.cost.launches import option, passes_of
from tico.program.specs import DRAM, TILE, Memory
from tico.program.steps import Call, DeviceTensor, Program
from tico.program.target import Target

_FLOPS_PER_CYCLE = 2 * 8 * 16 * 16  # one core's matrix engine, in one pass


def roofline(program: Program, card: Target, launches: int | None = None) -> dict[str, Any]:
    """Calls run one after another, and each takes as long as its bytes or its arithmetic, whichever is slower."""
    calls = [call for call in program.all_calls if not is_view(call)]
    moved, flops = list(map(_dram_bytes, calls)), list(map(_flops, calls))
    peak = card.cores * card.hertz * _FLOPS_PER_CYCLE
    memory = [count / card.dram_bytes_per_second for count in moved]
    compute = [count * passes_of(call) / peak for call, count in zip(calls, flops)]
    return {
        "estimate": True,
        "card": card.name,
        "launches": len(calls) if launches is None else launches,
        "dram_bytes": sum(moved),
        "flops": sum(flops),
        "memory_seconds": math.fsum(memory),
        "compute_seconds": math.fsum(compute),
        "bound_seconds": math.fsum(map(max, memory, compute)),
    }


def _flops(call: Call) -> int:
    products = FUNCTIONS[call.function].multiply_adds
    args, kwargs = specs_of((call.args, call.kwargs))
    computed = math.prod(call.results[0].shape) * (1 if "indices" in kwargs else call.density)
    return round(2 * computed * products(*args, **kwargs)) if products else 0


def _dram_bytes(call: Call) -> int:
    """Each operand is read once, and each result written once. What may be sharded is taken to be in L1."""

    def size(tensor: DeviceTensor) -> int:
        if tensor.memory is Memory.HOST:  # prepared as tiles, a column for each output channel
            channels = call.results[0].shape[-1]
            dtype = option(call, "weights_dtype") or tensor.dtype
            return replace(
                tensor.spec, shape=(math.prod(tensor.shape) // channels, channels), dtype=dtype, layout=TILE
            ).nbytes
        return tensor.spec.nbytes if tensor.memory in (DRAM, Memory.BANKED) else 0

    function = FUNCTIONS[call.function]
    read = {x: size(x) for x in replace(call, kwargs=function.own_arguments(call.kwargs)).operands}
    written = sum(map(size, call.results))
    if function.writes is not None:  # only as much as is put there
        del read[call.args[function.writes]]
        target, source = call.results[0], next(iter(read), call.results[0])
        written = written * math.prod(source.shape) // math.prod(target.shape)
    if function.picks_from is not None:
        whole = call.args[function.picks_from]
        read[whole] = min(read[whole], call.results[0].spec.nbytes)
    if call.density < 1:
        read[call.args[1]] = round(read[call.args[1]] * call.density)
    for cache in (call.args[place] for place in function.caches):  # one page, at the least
        read[cache] //= cache.shape[0]
    return sum(read.values()) + written
