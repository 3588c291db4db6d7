"""Write the stored mixture of experts: `python -m tests.stored.make_experts`.

A file that exists is never written again.
"""

from pathlib import Path

from torch.export import Dim

import tico
from tests.experts.mixtures import block, tokens
from tests.stored.make_features import store

if __name__ == "__main__":
    module = block("gpt_oss", hidden_size=8, intermediate_size=4, num_local_experts=4)
    calls = [((tokens(count, 8),), module) for count in (5, 1)]
    model = tico.convert(module, calls[0][0], dynamic_shapes=[({1: Dim("tokens")},)])
    store(Path(__file__).with_name("v2") / "experts.circle", model, calls)
