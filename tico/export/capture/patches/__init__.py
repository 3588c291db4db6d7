"""Parts of torch that a capture cannot follow, and what stands in for them while it lasts."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tico.export.capture.patches.dot_data import traced_data
from tico.export.capture.patches.experts import whole_experts
from tico.export.capture.patches.packed import packed_sequences
from tico.export.capture.patches.scalar_index import scalar_indices
from tico.export.capture.patches.transformer import stock_transformers
from tico.export.capture.patches.twins import twin_operators


@contextmanager
def patched_torch(strict: bool) -> Iterator[None]:
    with (
        scalar_indices(),
        twin_operators(),
        stock_transformers(strict),
        whole_experts(),
        nullcontext() if strict else packed_sequences(),
        nullcontext() if strict else traced_data(),
    ):
        yield
