"""Functions of torch that a capture records as twins, which mean the same and are right about their results' sizes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as _Handler

from tico.export.capture.patches import istft, recurrent


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """torch bounds the result by the size of `input`, although a larger mask may repeat that."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


_CHOICES: dict[Any, Any] = {
    **istft.CHOICES,
    **recurrent.CHOICES,
    **dict.fromkeys(
        (torch.masked_select, Tensor.masked_select), lambda _, kwargs: "out" not in kwargs and _masked_select
    ),
}
"""For each function, another that takes its arguments and gives the twin, or None where torch's own will do."""


@contextmanager
def twin_operators() -> Iterator[None]:
    plain = _Handler._override

    def override(handler: Any, function: Any, args: Any, kwargs: Any) -> Any:
        twin = _CHOICES[function](args, kwargs) if function in _CHOICES else None
        return (twin, args, kwargs) if twin else plain(handler, function, args, kwargs)

    with patch.object(_Handler, "_override", override):
        yield
