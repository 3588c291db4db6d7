"""Greedy tokens of each family of language models on cpu, against transformers."""

import copy
import random

import pytest
import torch

import tico
from tests.generation import paged_cases, tiny
from tico.generation.tokens import decode, prefill
from tico.jobs.exporting.generation import check_generation
from tico.runtime.circle_model import open_model

LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 16, long_factor=[4.0] * 16, rope_theta=1e4)
PHI = dict(rope_parameters=LONGROPE, original_max_position_embeddings=40, max_position_embeddings=1280)
DYNAMIC = dict(rope_type="dynamic", factor=32.0, rope_theta=1e4)
FAMILIES = {
    **{kind: (kind, {}) for kind in tiny.CONFIGS if kind not in ("bloom", "lfm2")},
    "phi3": ("phi3", PHI),
    "longrope": ("llama", dict(rope_parameters=LONGROPE | {"original_max_position_embeddings": 40})),
    "dynamic": ("llama", dict(rope_parameters=DYNAMIC, max_position_embeddings=40)),
    "odd_positions": ("gpt2", dict(n_positions=543)),
}
LENGTHS = [1, 2, 15, 16, 17, 20, 23, 24, 25, 30, 31, 32, 33, 36, 39, 40, 41, 47, 48, 49, 63, 64, 65, 79, 80, 81]
LENGTHS += [127, 128, 129, 257, 512, 530]
"""On both sides of each window, chunk of attention, rotary switch, page and chunk of prefill."""


def assert_greedy(family, lengths, cache_tokens, folder):
    kind, changes = FAMILIES[family]
    module, rng = tiny.model(kind, **changes), random.Random(0)
    prompts = [[rng.randrange(2, 258) for _ in range(length)] for length in lengths]
    # With dynamic NTK a module keeps the frequencies of its longest sequence so far.
    expected = [tiny.greedy(copy.deepcopy(module), prompt, 10) for prompt in prompts]
    tico.convert_for_generation(module, tiny.tokenizer(), 128).save(path := folder / "m.circle")
    with tico.Engine(path, "cpu", cache_tokens=cache_tokens) as engine:
        assert [answer.tokens for answer in engine.generate(prompts, max_new_tokens=10)] == expected
        assert [engine.generate([prompt], max_new_tokens=10)[0].tokens for prompt in prompts] == expected
    return module, path


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_tokens_of_transformers(family, tmp_path):
    module, path = assert_greedy(family, LENGTHS, 640, tmp_path)
    assert check_generation(module, str(path), tico.Tolerance()).passed


def test_longrope_is_followed_past_its_switch(tmp_path):
    module, path = assert_greedy("phi3", [20, 36, 40, 41, 70], 128, tmp_path)
    ids = torch.randint(2, 258, (40,))
    with tico.load(path, "cpu") as session, torch.no_grad():
        torch.testing.assert_close(prefill(session, ids.tolist()), module(ids[None]).logits[0, -1], rtol=0, atol=1e-4)
        with pytest.raises(tico.InputError, match="40"):  # the signatures have the first frequencies only
            decode(session, 5, 40)
    with pytest.raises(tico.InputError, match="Give 1280 or less"):
        tico.convert_for_generation(module, tiny.tokenizer(), 1281)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_on_the_emulator_with_no_host_operator(family, precision):
    kind, changes = FAMILIES[family]
    module = tiny.model(kind, **changes | dict(initializer_range=0.03))
    model = open_model(tico.convert_for_generation(module, tiny.tokenizer(), 32))
    actual, expected = tiny.forced_logits(module, model, (2, 23, 31, 37), "emulator", precision=precision)
    assert (actual - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", dict(window=40, chunk=48, cap=3.0, has_sinks=True)),
        ("emulator", dict(window=40, has_sinks=True)),
        pytest.param("emulator", dict(chunk=48, cap=3.0), marks=pytest.mark.slow),
        pytest.param("litert", dict(window=40, chunk=48, cap=3.0, has_sinks=True), marks=pytest.mark.slow),
    ],
)
def test_attention_over_pages_is_attention_over_the_whole_sequence(device, options):
    actual, expected = paged_cases.results(paged_cases.Attention(**options), (64, [0, 64], [127, 31, 70]), device)
    for result, wanted in zip(actual, expected, strict=True):
        assert (result - wanted).norm() < (0.03 if device == "emulator" else 1e-5) * wanted.norm()
