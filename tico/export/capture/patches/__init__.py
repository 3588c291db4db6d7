"""Parts of torch that a capture cannot follow, and what stands in for them while it lasts."""

from collections.abc import Iterator
from contextlib import contextmanager

from tico.export.capture.patches.scalar_index import scalar_indices
from tico.export.capture.patches.transformer import stock_transformers


@contextmanager
def patched_torch(strict: bool) -> Iterator[None]:
    with scalar_indices(), stock_transformers(strict):
        yield
