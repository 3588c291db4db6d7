"""The chunks of fused attention."""

from __future__ import annotations

from dataclasses import replace

from tico.program.calls.table import buffer_bytes, tiles_of
from tico.program.cost.launches import cycles_of_call
from tico.program.specs import TILE_SIZE
from tico.program.steps import Call
from tico.program.target import Target

_QUERY_TILES, _KEY_TILES = (1, 2, 4), (1, 2, 4, 8)


def tune(call: Call, room: int, target: Target) -> None:
    queries, keys = (tiles_of(x.shape[2]) for x in call.args[:2])
    choices = [_with_chunks(call, q, k) for q in _QUERY_TILES if q <= queries for k in _key_tiles(call, keys)]
    fitting = [choice for choice in choices if (buffer_bytes(choice) or 0) <= room]
    call.kwargs = min(fitting, key=lambda choice: cycles_of_call(choice, target), default=call).kwargs


def _key_tiles(call: Call, keys: int) -> list[int]:
    """ttnn fills a last chunk up by itself, but a mask hides only the keys that pad its own last tile."""
    if "attn_mask" in call.kwargs:
        return [count for count in range(1, _KEY_TILES[-1] + 1) if keys % count == 0]
    whole = [keys] * (keys < _KEY_TILES[-1] and not call.kwargs.get("is_causal", True))
    return [count for count in _KEY_TILES if count <= keys] + whole


def _with_chunks(call: Call, queries: int, keys: int) -> Call:
    config = call.kwargs["program_config"]
    sizes = {"q_chunk_size": queries * TILE_SIZE, "k_chunk_size": keys * TILE_SIZE}
    return replace(call, kwargs=call.kwargs | {"program_config": config(**dict(config.kwargs) | sizes)})
