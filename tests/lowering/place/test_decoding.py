"""Placement for language models: weights over the DRAM banks, and one row of tiles in shards."""

from collections import Counter
from functools import cache

import pytest

import tico
from tests.generation import tiny
from tico.generation.engine.opening import open_runner
from tico.generation.entries import STEP, fixed, for_decoding
from tico.lowering import lower
from tico.program.cost.estimate import estimate
from tico.program.settings import Settings
from tico.program.specs import Memory
from tico.runtime.circle_model import open_model

KINDS = ["llama", pytest.param("gpt2", marks=pytest.mark.slow)]


@cache
def exported(kind):
    module = tiny.model(kind, **tiny.WIDE[kind])
    return module, open_model(tico.convert_for_generation(module, tiny.tokenizer(), 128))


def lowered(kind, settings):
    model = exported(kind)[1]
    entries = for_decoding(model.entries[STEP], 8, 4), fixed(model.entries[STEP], 1, 128, 4)
    return [lower(entry.graph, settings, model.state) for entry in entries]


def banked(program):
    return Counter(weight.tensor.spec for weight in program.weights if weight.tensor.memory is Memory.BANKED)


@pytest.mark.parametrize("precision", ["bf16", "fast"])
@pytest.mark.parametrize("kind", KINDS)
def test_prefill_and_decode_share_the_banked_weights_and_decode_gains(kind, precision):
    settings = Settings(precision)
    (decode, prefill), (plain, _) = lowered(kind, settings), lowered(kind, Settings(precision, optimize=False))
    assert banked(decode) == banked(prefill) and banked(decode).total() >= 2 and not banked(plain)
    assert all("program_config" in call.kwargs for call in decode.calls if call.function.endswith("_norm"))
    assert estimate(decode, settings.target)["seconds"] < 0.8 * estimate(plain, settings.target)["seconds"]


def test_blackhole_shards_only_the_norms():
    decode, _ = lowered("llama", Settings(arch="blackhole"))
    assert not banked(decode) and all(
        "program_config" in x.kwargs for x in decode.calls if x.function.endswith("_norm")
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_sharded_plan_is_right_on_the_emulator(kind):
    actual, expected = tiny.forced_logits(*exported(kind), (2, 33), "emulator", steps=1)
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.ttnn
@pytest.mark.filterwarnings("error::tico.TicoWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_mock_takes_the_sharded_plan(kind):
    runner = open_runner(exported(kind)[1], "mock", 8, 128, 128, fallback=False, precision="fast")
    with runner.loaded as loaded:
        assert all(loaded.prepare(entry).program.is_placed for entry in runner.entries().values())
