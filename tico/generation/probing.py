"""What tells a fault in a language model's export from rounding, which such a model can magnify many times."""

from itertools import cycle, islice
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_TEXT = (
    "The ferry leaves the island at seven, and on most days it carries more crates than people. In winter the crew "
    "checks the ropes twice, because the wind comes from the north and the pier is often covered in ice. Last year a "
    "teacher began to cross every morning, and she now knows the names of all the birds that follow the boat to town. "
)


def ordinary_tokens(tokenizer: Any, count: int) -> torch.Tensor:
    """Tokens of plain prose. On random or special tokens, a model in bfloat16 can differ from itself by half."""
    return torch.tensor(list(islice(cycle(tokenizer.encode(_TEXT).ids or [0]), count)))


class InFloat32(TorchFunctionMode):
    """Widens half floats as each operation reads them, so that no copy of the whole model is needed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x
