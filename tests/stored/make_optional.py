"""Write the stored file with an optional input: `python -m tests.stored.make_optional`.

Its first call passes the default, and its second other values. A file that exists is never written again.
"""

from pathlib import Path

import torch
from torch.export import Dim

import tico
from tests.stored.make_features import store
from tests.support import Function
from tico.export.signature import make_optional
from tico.runtime.circle_model import open_model

if __name__ == "__main__":
    torch.manual_seed(0)
    module, rows = Function(lambda x, keep: (x * keep[:, None]).sum(0)), {0: Dim("rows")}
    calls = [((torch.randn(len(keep), 4), torch.tensor(keep)), module) for keep in ([1, 1, 1], [1, 0, 1, 1, 0])]
    model = tico.convert(module, calls[0][0], dynamic_shapes={"args": (rows, rows)})
    make_optional(open_model(model).main, {"args_1": 1})
    store(Path(__file__).with_name("v2") / "optional.circle", model, calls)
