"""Write the stored file whose arithmetic needs float32: `python -m tests.stored.make_float32`.

A file that exists is never written again.
"""

from pathlib import Path

import torch

import tico
from tests.stored.make_features import store
from tests.support import Function

if __name__ == "__main__":
    torch.manual_seed(0)
    module = Function(lambda times: times[1:] - times[:1])
    calls = [((86400 + torch.rand(9) * 50,), module) for _ in range(2)]
    store(Path(__file__).with_name("v2") / "float32.circle", tico.convert(module, calls[0][0]), calls)
