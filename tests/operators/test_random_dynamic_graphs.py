"""Random graphs with dynamic dimensions: at any other size a file computes what PyTorch does, or refuses."""

import random
from collections import Counter

import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import tico
from tests.operators.random_graphs import RandomModel
from tests.operators.test_random_graphs import GRAPHS, SEEDED, assert_matches
from tico.runtime.circle_model import open_model


def test_random_graphs_at_other_sizes(tmp_path):
    outcomes = Counter()

    @settings(SEEDED, max_examples=GRAPHS // 2)
    @given(st.sampled_from(range(GRAPHS // 2)).map(random.Random))
    def check(rng):
        note(repr(module := RandomModel(rng)))
        everything = (dict.fromkeys(range(module.input.ndim), torch.export.Dim.AUTO),)
        tico.convert(module, (module.input,), dynamic_shapes=everything).save(tmp_path / "m.circle")
        models = [open_model(tmp_path / "m.circle", fold=fold) for fold in (True, False)]
        sizes = models[0].main.graph.inputs[0].shape
        for _ in range(6):
            x = torch.randn([size if isinstance(size, int) else rng.randint(2, 9) for size in sizes])
            try:
                tico.CircleModel(models[0])(x)
            except tico.InputError:
                continue
            for model in models:
                assert_matches(model, x, module(x), f"at {list(x.shape)}")
            outcomes[x.shape == module.input.shape] += 1

    check()
    assert outcomes[False] >= GRAPHS // 2
