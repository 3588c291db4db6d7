"""Random graphs compute what PyTorch does, whichever passes and rewrites run."""

import copy
import os
import random
from collections import Counter

import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

import tico
from tests.operators.random_graphs import WRITING_STEPS, RandomModel
from tico.export.capture.decompose import decomposed
from tico.export.capture.torch_export import capture
from tico.export.convert import to_model
from tico.ir import graph_text
from tico.passes import registry
from tico.rewrites import REWRITES
from tico.runtime.circle_model import open_model

GRAPHS = int(os.environ.get("TICO_RANDOM_GRAPHS", "50"))
PASSES = [one().name for one in registry.values()]
NAMES = [*PASSES, *(rule.name for rule in REWRITES)]
COMMON = ["fold_constants", "merge_movement", "absorb_transposes", "sink_transposes", "fold_scale_and_shift"]
"""Each changes a fifth of the graphs or more. The others fire too, but some choice of seeds might miss one."""
# Seeds come from a range that a run exhausts: other draws vary with the modules that are loaded.
# A smaller seed gives no smaller graph, so there is nothing to shrink.
SEEDED = settings(derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def copied(program):
    """Passes change a program, and a copy costs far less than another capture."""
    twin = copy.copy(program)
    twin._graph_module = torch.fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    twin._graph_signature = copy.deepcopy(program.graph_signature)
    return twin


def text_of(model):
    return [graph_text(entry.graph) for entry in model.entries.values()]


def assert_matches(model, x, expected, what):
    for got, wanted in zip(tico.CircleModel(model)(x), expected, strict=True):
        largest = max(1, wanted.abs().max().item()) if wanted.numel() else 1
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * largest, msg=lambda text: f"{what}: {text}")


def test_random_graphs_with_and_without_each_pass_and_rewrite(tmp_path):
    fired = Counter()

    @settings(SEEDED, max_examples=GRAPHS)
    @given(st.sampled_from(range(GRAPHS)).map(lambda seed: RandomModel(random.Random(seed))))
    def check(module):
        note(repr(module))
        x = module.input
        expected = module(x)
        program = decomposed(capture(module, (x,), None)[0], just_captured=True)
        whole = to_model(after_passes := copied(program))
        assert_matches(whole, x, expected, "with all")
        assert_matches(to_model(program, disable=NAMES), x, expected, "with none")
        tico.CircleModel(whole).save(tmp_path / "model.circle")
        assert_matches(open_model(tmp_path / "model.circle", fold=False), x, expected, "from the file")
        for name in NAMES:
            without = to_model(copied(program) if name in PASSES else after_passes, disable=[name])
            assert_matches(without, x, expected, f"without {name}")
            fired[name] += text_of(without) != text_of(whole)

    check()
    assert all(fired[name] for name in COMMON), f"The graphs are too plain to test the rewrites: {dict(fired)}"


def test_random_graphs_that_write_in_place(monkeypatch):
    ways, retrace = Counter(), torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram, "run_decompositions", lambda *args: ways.update(["traced"]) or retrace(*args)
    )

    @settings(SEEDED, max_examples=GRAPHS // 2)
    @given(st.sampled_from(range(GRAPHS // 2)).map(lambda seed: RandomModel(random.Random(seed), WRITING_STEPS)))
    def check(module):
        note(repr(module))
        ours, theirs, traced = module.input.clone(), module.input.clone(), ways["traced"]
        model = tico.convert(module, (ours,))
        ways["spared"] += ways["traced"] == traced and "write" in repr(module)
        for _ in range(2):  # the second call sees what the first wrote to the input and the buffers
            torch.testing.assert_close((model(ours), ours), (module(theirs), theirs), rtol=1e-4, atol=1e-4)

    check()
    assert min(ways["spared"], ways["traced"]) >= GRAPHS // 20, ways
