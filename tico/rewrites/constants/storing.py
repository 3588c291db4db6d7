"""Evaluating a recipe at export, without ever holding a large result in memory."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from tico.ir import Data, Rewriter, Value, ops
from tico.ir.data import CHUNK_BYTES, storage_key, tensor_chunks
from tico.ir.spool import LARGE_BYTES, Spool, release_pages
from tico.rewrites.constants.folding import Derived


def _spooled(g: Rewriter, parts: Callable[[], Iterator[Tensor]], like: Data) -> Tensor:
    def chunks() -> Iterator[memoryview]:
        for part in parts():
            yield from tensor_chunks(part)
            release_pages()

    return g.memo.setdefault(Spool, Spool()).store(chunks, like.shape, like.dtype.to_torch())


def _in_slices(recipe: Derived, operands: Sequence[Tensor]) -> Iterator[Tensor]:
    """The result of an elementwise recipe, in slices along its first axis that is longer than 1."""
    axis, length = next((axis, dim) for axis, dim in enumerate(recipe.shape, -len(recipe.shape)) if dim != 1)
    step = max(1, CHUNK_BYTES * length // recipe.nbytes)

    def part(x: Tensor, first: int) -> Tensor:
        return x.narrow(axis, first, min(step, length - first)) if x.ndim >= -axis and x.shape[axis] != 1 else x

    return (recipe.apply([part(x, first) for x in operands]) for first in range(0, length, step))


def evaluated(g: Rewriter, recipe: Derived, name: str = "") -> Value:
    """A constant with the recipe's result. A large one goes to the spool, unless it is a view of an operand."""
    operands = [data.tensor() for data in recipe.operands]
    if recipe.op in ops.ELEMENTWISE and recipe.nbytes > CHUNK_BYTES:
        return g.tensor(_spooled(g, lambda: _in_slices(recipe, operands), recipe), name)
    result = recipe.apply(operands)
    if any(x.nbytes > LARGE_BYTES for x in operands):
        release_pages()
    if result.nbytes <= LARGE_BYTES or storage_key(result)[0] in [storage_key(x)[0] for x in operands]:
        return g.tensor(result, name)
    return g.tensor(_spooled(g, lambda: iter([result]), recipe), name)
