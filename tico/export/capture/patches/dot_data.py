"""`tensor.data`, which torch.export does not see: it fails on what is read from it, and drops an assignment to it."""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tico.errors import ExportError
from tico.support.user_code import is_library, library_advice, package_of

_PLAIN: Any = vars(torch._C.TensorBase)["data"]
_read_from = WeakIdKeyDictionary()
"""A plain attribute stays real in a trace, so only this shows that a fake is its own `.data`."""


def _is_the_models_use() -> bool:
    is_tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None  # in this thread
    return is_tracing and not is_library(sys._getframe(2).f_code.co_filename)


def _place(tensor: Tensor) -> str:
    """Where a tensor lies in memory. It is text, since comparing dynamic sizes would constrain them."""
    return repr((tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))


def _get(tensor: Tensor) -> Tensor:
    if not _is_the_models_use():
        return _PLAIN.__get__(tensor)
    data = tensor.detach()
    _read_from[data] = id(tensor), _place(data)
    return data


def _set(tensor: Tensor, value: Tensor) -> None:
    """`x.data *= 2` assigns what it has read, which is no change."""
    if not _is_the_models_use():
        _PLAIN.__set__(tensor, value)
    elif _read_from.get(value) != (id(tensor), _place(value)) and _place(tensor) != _place(value):
        package = package_of(sys._getframe(1).f_code.co_filename)
        advice = library_advice(package) if package else "Use copy_(), or a new variable."
        raise ExportError(f"it assigns to a tensor's .data, which a graph cannot hold. {advice}")


def traced_data() -> AbstractContextManager[Any]:
    """While it lasts, the model's own `.data` is `.detach()`. Other threads are left alone."""
    return patch.object(Tensor, "data", property(_get, _set))
