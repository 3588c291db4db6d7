"""`tensor.data`, which torch.export does not see: it fails on what is read from it, and drops an assignment to it."""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from tico.errors import ExportError
from tico.support.user_code import is_library, library_advice, package_of

_PLAIN: Any = vars(torch._C.TensorBase)["data"]


def _is_the_models_use(*tensors: Tensor) -> bool:
    return any(isinstance(x, FakeTensor) for x in tensors) and not is_library(sys._getframe(2).f_code.co_filename)


def _place(tensor: Tensor) -> str:
    """Where a tensor lies in memory. It is text, since comparing dynamic sizes would constrain them."""
    return repr((tensor.untyped_storage()._cdata, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))


def _get(tensor: Tensor) -> Tensor:
    return tensor.detach() if _is_the_models_use(tensor) else _PLAIN.__get__(tensor)


def _set(tensor: Tensor, value: Tensor) -> None:
    if not _is_the_models_use(tensor, value):
        _PLAIN.__set__(tensor, value)
    elif _place(tensor) != _place(value):  # `x.data *= 2` assigns what it has read
        package = package_of(sys._getframe(1).f_code.co_filename)
        advice = library_advice(package) if package else "Use copy_(), or a new variable."
        raise ExportError(f"it assigns to a tensor's .data, which a graph cannot hold. {advice}")


def traced_data() -> AbstractContextManager[Any]:
    """While it lasts, the model's own `.data` is `.detach()`. Real tensors, as in other threads, are left alone."""
    return patch.object(Tensor, "data", property(_get, _set))
