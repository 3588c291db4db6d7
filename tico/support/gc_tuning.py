"""Keeping Python's garbage collector from going over a large graph again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = (100_000, 50, 1 << 30)


@contextmanager
def few_collections() -> Iterator[None]:
    """Collect only young objects, and seldom. A full collection visits all of torch too, and frees next to nothing.

    It works as a decorator too.
    """
    before = gc.get_threshold()
    is_ours = 0 < before[0] < _SELDOM[0]  # false in a nested use, and if the user has disabled collection
    if is_ours:
        gc.set_threshold(*_SELDOM)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(*before)
