"""Parts of torch that a capture cannot follow, and what stands in for them while it lasts."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tico.export.capture.patches.dot_data import traced_data
from tico.export.capture.patches.experts import whole_experts
from tico.export.capture.patches.istft import any_istft
from tico.export.capture.patches.recurrent import whole_recurrences
from tico.export.capture.patches.scalar_index import scalar_indices
from tico.export.capture.patches.transformer import stock_transformers


@contextmanager
def patched_torch(strict: bool) -> Iterator[None]:
    with (
        scalar_indices(),
        any_istft(strict),
        whole_recurrences(strict),
        stock_transformers(strict),
        whole_experts(),
        nullcontext() if strict else traced_data(),
    ):
        yield
