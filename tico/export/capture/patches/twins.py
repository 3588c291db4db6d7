"""Functions of torch that a capture records as operators of ours, which mean the same and keep more sizes dynamic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as _Handler

from tico.export.capture.patches import istft, recurrent

_CHOICES: dict[Any, Any] = {**istft.CHOICES, **recurrent.CHOICES}
"""For each function, another that takes its arguments and gives the twin, or None where torch's own will do."""


@contextmanager
def twin_operators() -> Iterator[None]:
    plain = _Handler._override

    def override(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        twin = _CHOICES[function](args, kwargs) if function in _CHOICES else None
        return (twin, args, kwargs) if twin else plain(handler, function, args, kwargs)

    with patch.object(_Handler, "_override", override):
        yield
