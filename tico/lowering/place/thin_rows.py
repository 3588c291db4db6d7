"""Activations of one row of tiles, as in a decode step, sharded by their width.

A product by banked weights needs that. A norm gains by it, since it would otherwise run on one core. The sums and
products between them take the shards as they lie.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tico.lowering.plan.schedule import drop_unused
from tico.program.calls import FUNCTIONS
from tico.program.calls.matmul import BANKED_CONFIG
from tico.program.calls.norm import SHARDED_NORM_CONFIG
from tico.program.calls.table import destination_tiles, specs_of, tiles_of
from tico.program.specs import BFLOAT16, TILE, TILE_SIZE, Spec, TtnnObject
from tico.program.steps import Call, DeviceTensor, Program, Step, map_tensors
from tico.program.target import Target

_GRID_WIDTH, _FEWEST_CORES, _FEWEST_TILES_A_CORE = 8, 4, 4
_FEWEST_TILES_OF_A_NORM = 48
"""A shorter row gains less than the two moves around it cost."""
_NORMS, _BETWEEN = ("ttnn.rms_norm", "ttnn.layer_norm"), ("ttnn.add", "ttnn.multiply")


def is_thin(x: Spec) -> bool:
    return x.layout is TILE and x.dtype is BFLOAT16 and math.prod(x.padded_shape[:-1]) == TILE_SIZE


def cores_for(width: int, target: Target) -> int:
    """The most that share the tiles of a row evenly and make up a rectangle, or 0."""
    tiles, rest = divmod(width, TILE_SIZE)
    counts = [*range(_GRID_WIDTH * min(target.grid[0], _GRID_WIDTH), _GRID_WIDTH, -_GRID_WIDTH)]
    counts += range(_GRID_WIDTH, _FEWEST_CORES - 1, -1)
    return next((n for n in counts if not rest and tiles % n == 0 and tiles >= n * _FEWEST_TILES_A_CORE), 0)


def shard_thin_rows(program: Program, target: Target) -> None:
    _activate_in_products(program)
    sharding = _Sharding(target)
    for step in program.steps:
        sharding.add(step)
    program.steps = sharding.steps
    drop_unused(program)


def _is_banked(step: Step) -> bool:
    return isinstance(step, Call) and getattr(step.kwargs.get("program_config"), "path", "") == BANKED_CONFIG


def _activate_in_products(program: Program) -> None:
    """A banked product runs on one core for each bank. A gate's activation is quicker in the product with it."""
    readers = program.readers()
    for call in filter(_is_banked, program.calls):
        config, (reader, *others) = call.kwargs["program_config"], readers[call.results[0]]
        is_gate = not others and isinstance(reader, Call) and reader.function == "ttnn.multiply"
        if is_gate and isinstance(reader, Call) and (activation := config.option("fused_activation")):
            keyword = f"input_tensor_{'ab'[reader.args.index(call.results[0])]}_activations"
            reader.kwargs[keyword] = [activation, *reader.kwargs.get(keyword, ())]
            call.kwargs["program_config"] = config(**dict(config.kwargs) | {"fused_activation": None})


class _Sharding:
    """A sharded call gives a twin of its result, and a move after it gives the result. Unread moves are dropped."""

    def __init__(self, target: Target) -> None:
        self.steps: list[Step] = []
        self._target = target
        self._twins: dict[DeviceTensor, DeviceTensor] = {}

    def add(self, step: Step) -> None:
        if not isinstance(step, Call) or not (rows := self._sharded_operands(step)):
            return self.steps.append(step)
        (result,) = step.results
        args, kwargs = map_tensors((step.args, step.kwargs), lambda x: self._twin(x, step) if x in rows else x)
        kwargs |= self._options(step)
        (spec,) = FUNCTIONS[step.function].result_specs(*specs_of((args, kwargs)))
        twin = self._twins[result] = DeviceTensor(spec, result.value)
        self.steps.append(replace(step, args=args, kwargs=kwargs, results=(twin,)))
        self.steps.append(Call("ttnn.to_memory_config", (twin, result.memory), {}, (result,), step.source, step.node))

    def _sharded_operands(self, call: Call) -> list[DeviceTensor]:
        if _is_banked(call):
            return [call.args[0]]
        if call.function not in (*_NORMS, *_BETWEEN):
            return []
        rows = [x for x in (*call.args, call.kwargs.get("residual_input_tensor")) if isinstance(x, DeviceTensor)]
        spec = call.results[0].spec
        if not is_thin(spec) or any(x.spec != spec for x in rows) or not spec.memory.is_interleaved:
            return []
        is_wide_norm = call.function in _NORMS and tiles_of(spec.shape[-1]) >= _FEWEST_TILES_OF_A_NORM
        is_wanted = is_wide_norm or not self._twins.keys().isdisjoint(rows)
        return rows if is_wanted and cores_for(spec.shape[-1], self._target) else []

    def _options(self, call: Call) -> dict[str, Any]:
        if _is_banked(call):
            return {"memory_config": TtnnObject("ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG")}
        if call.function not in _NORMS:
            return {}
        cores = cores_for(width := call.results[0].shape[-1], self._target)
        share, register = tiles_of(width) // cores, destination_tiles(call.kwargs["compute_kernel_config"])
        config = TtnnObject(SHARDED_NORM_CONFIG)(
            compute_with_storage_grid_size=(min(cores, _GRID_WIDTH), math.ceil(cores / _GRID_WIDTH)),
            subblock_w=max(count for count in range(1, register + 1) if share % count == 0),
            block_h=1,
            block_w=share,
            inplace=False,
        )
        return {"program_config": config}

    def _twin(self, x: DeviceTensor, reader: Call) -> DeviceTensor:
        if x not in self._twins:
            memory = self._memory(x.shape[-1])
            (spec,) = FUNCTIONS["ttnn.to_memory_config"].result_specs((x.spec, memory), {})
            twin = self._twins[x] = DeviceTensor(spec, x.value)
            self.steps.append(Call("ttnn.to_memory_config", (x, memory), {}, (twin,), reader.source, reader.node))
        return self._twins[x]

    def _memory(self, width: int) -> TtnnObject:
        cores, grid = cores_for(width, self._target), TtnnObject("ttnn.CoreCoord")(_GRID_WIDTH, _GRID_WIDTH)
        return TtnnObject("ttnn.create_sharded_memory_config")(
            (TILE_SIZE, width // cores),
            TtnnObject("ttnn.num_cores_to_corerangeset")(cores, grid, True),
            TtnnObject("ttnn.ShardStrategy.WIDTH"),
            use_height_and_width_as_shard_shape=True,
        )
