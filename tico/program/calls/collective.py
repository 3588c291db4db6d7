"""Calls between the chips of a mesh."""

from __future__ import annotations

from tico.program.calls.table import declares, refuse_unless, require_dtype, require_interleaved, require_tiles
from tico.program.specs import BFLOAT16, FLOAT32, Spec


@declares("ttnn.all_reduce", collective=True, priced_as="link")
def all_reduce(x: Spec) -> Spec:
    """Every chip gets the sum of all chips' tensors."""
    require_tiles(x)
    require_interleaved(x)
    require_dtype((BFLOAT16, FLOAT32), x)
    refuse_unless(x.rank >= 2, "needs two axes or more")
    return x.like()
