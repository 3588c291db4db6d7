"""What tells a fault in a language model's export from rounding, which such a model can magnify many times."""

from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_HALVES = (torch.bfloat16, torch.float16)
_BLOCK_ELEMENTS = 1 << 22
_TEXT = (
    "The ferry leaves the island at seven, and on most days it carries more crates than people. In winter the crew "
    "checks the ropes twice, because the wind comes from the north and the pier is often covered in ice. Last year a "
    "teacher began to cross every morning, and she now knows the names of all the birds that follow the boat to town. "
)


def ordinary_tokens(tokenizer: Any, count: int) -> torch.Tensor:
    """Tokens of plain prose. On random or special tokens, a model in bfloat16 can differ from itself by half."""
    return torch.tensor(list(islice(cycle(tokenizer.encode(_TEXT).ids or [0]), count)))


class InFloat32(TorchFunctionMode):
    """Widens half floats as each operation reads them, so that no copy of the whole model is needed.

    Nor is one of a whole embedding or output layer, which in float32 may take gigabytes.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return _widened(func(*args, **kwargs))
        if func is F.linear:
            return _linear(*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__" and not isinstance(found := func(*args), torch.Tensor):
            return torch.float32 if found in _HALVES else found
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        return func(*args, **kwargs)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in _HALVES else x


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    x, bias = _widened(input), None if bias is None else _widened(bias)
    if weight.dtype not in _HALVES or weight.ndim != 2 or weight.numel() <= _BLOCK_ELEMENTS:
        return F.linear(x, _widened(weight), bias)
    blocks = weight.split(max(_BLOCK_ELEMENTS // weight.shape[1], 1))
    wide = blocks[0].float()  # one buffer for all, since malloc often does not reuse torch's aligned ones
    product = torch.cat([F.linear(x, wide[: len(block)].copy_(block)) for block in blocks], -1)
    return product if bias is None else product + bias
