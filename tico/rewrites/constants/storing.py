"""Computing a new constant without ever holding a large one in memory."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from tico.ir import Rewriter, Type, Value
from tico.ir.data import CHUNK_BYTES, storage_key, tensor_chunks
from tico.ir.spool import LARGE_BYTES, Spool, release_pages


def _stored(g: Rewriter, parts: Callable[[], Iterator[Tensor]], kind: Type, name: str) -> Value:
    def chunks() -> Iterator[memoryview]:
        for part in parts():
            yield from tensor_chunks(part)
            release_pages()

    spool = g.memo.setdefault(Spool, Spool())
    return g.tensor(spool.store(chunks, map(int, kind.shape), kind.dtype.to_torch()), name)


def kept(g: Rewriter, result: Tensor, operands: Sequence[Tensor], name: str = "") -> Value:
    """A constant for a result that has been computed. A view of an operand stays one."""
    value = g.tensor(result, name)
    if any(x.nbytes > LARGE_BYTES for x in operands):
        release_pages()
    if result.nbytes <= LARGE_BYTES or storage_key(result)[0] in [storage_key(x)[0] for x in operands]:
        return value
    return _stored(g, lambda: iter([result]), value.type, name)


def elementwise(
    g: Rewriter, function: Callable[..., Tensor], operands: Sequence[Tensor], kind: Type, name: str = ""
) -> Value:
    """A constant for `function(*operands)`, which broadcasts them to `kind`. A large one is computed in parts."""
    size = Value(*kind).nbytes
    if size <= CHUNK_BYTES:
        return kept(g, function(*operands), operands, name)
    axis, length = next((axis, int(dim)) for axis, dim in enumerate(kind.shape, -len(kind.shape)) if dim != 1)
    step = max(1, CHUNK_BYTES * length // size)

    def part(x: Tensor, first: int) -> Tensor:
        return x.narrow(axis, first, min(step, length - first)) if x.ndim >= -axis and x.shape[axis] != 1 else x

    def parts() -> Iterator[Tensor]:
        return (function(*(part(x, first) for x in operands)) for first in range(0, length, step))

    return _stored(g, parts, kind, name)
