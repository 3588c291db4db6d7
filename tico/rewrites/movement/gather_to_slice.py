import numpy as np

from tico.ir import Builder, Node, Value, ops, rewrites
from tico.ir.dims import is_static


def _run_start(places: np.ndarray) -> int | None:
    """The first index, if the indices are consecutive."""
    flat = places.reshape(-1)
    return int(flat[0]) if (np.diff(flat) == 1).all() else None


@rewrites(ops.GATHER, ops.GATHER_ND)
def gather_to_slice(g: Builder, node: Node) -> Value | None:
    """Slice where constant indices pick neighbours in order, as Hugging Face's masks are built.

    Before: y = gather(x, [[2, 3, 4]], axis=0)
    After:  y = reshape(slice(x, 2, 3), [1, 3, ...])
    """
    x, indices = node.inputs
    # A gather from a constant, such as a table of positions, is left to constant folding.
    if x.data or not indices.data or not indices.numel or node.attrs.get("batch_dims") or not is_static(x.shape):
        return None
    axis, picks = node.attrs.get("axis", 0), indices.data.array().astype(np.int64)
    picks = picks[..., None] if node.op is ops.GATHER else picks
    sizes = x.static_shape[axis : axis + picks.shape[-1]]
    if (picks < 0).any() or (picks >= sizes).any():
        return None
    places = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(picks, -1, 0)), sizes))
    if (start := _run_start(places)) is None:
        return None
    rows = g.reshape(x, (*x.shape[:axis], int(np.prod(sizes)), *x.shape[axis + len(sizes) :]))
    return g.reshape(g.narrow(rows, axis, start, places.size), node.output.shape)
