"""Prefill and decode on the emulator and the mock."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import tico
from tests.generation import tiny
from tests.lowering.harness import Net, assert_close, ideal_emulator
from tico.devices.ttnn.chips.mock import open_mock
from tico.generation.engine.opening import open_runner
from tico.generation.tokens import decode, prefill
from tico.lowering import lower
from tico.program.cost.estimate import estimate
from tico.program.settings import Settings
from tico.program.target import N150
from tico.runtime.circle_model import open_model
from tico.runtime.session import loaded_model

KINDS = ["llama", "gpt2", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("qwen3", "gpt_neox"))]
DECODING = 0.06
"""Decode attention has a fast exp. With its kernel on the simulator, the tiny Llama is off by up to 0.045."""


def calls_of(session):
    return Counter(call.function.rpartition(".")[2] for call in loaded_model(session).latest_runner().program.calls)


def assert_steps_match(module, session, tolerance):
    ids = torch.randint(258, (tiny.CACHE_SIZE,))
    expected = module(ids[None]).logits[0].detach()
    for prompt in (tiny.CACHE_SIZE - 3, 5):  # the second finds the rows of the first in the cache
        assert_close(prefill(session, ids[:prompt].tolist()), expected[prompt - 1], tolerance)
        for place in range(prompt, prompt + 3):
            assert_close(decode(session, int(ids[place]), place), expected[place], tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_updates_the_cache_in_place(kind):
    module, converted = tiny.exported(kind)
    with tico.load(converted, "emulator", fallback=False) as session:
        assert_steps_match(module, session, DECODING)
        calls = calls_of(session)
        assert (calls["paged_update_cache"], calls["paged_scaled_dot_product_attention_decode"], calls["copy"]) == (
            4,
            2,
            0,
        )
        assert session.report()["transfers"] == 3
        with pytest.raises(tico.InputError, match="96"):
            decode(session, 0, tiny.CACHE_SIZE)


@pytest.mark.parametrize(
    ("options", "tolerance", "in_place"),
    [
        ({"precision": "fp32"}, 1e-4, 0),
        ({"precision": {"": "bf16", "model.model.layers.0": "fp32"}}, DECODING, 4),
        ({"trace": True}, DECODING, 4),
    ],
)
def test_other_ways_to_run(options, tolerance, in_place):
    module, converted = tiny.exported("llama")
    is_float32 = options == {"precision": "fp32"}
    with ideal_emulator(is_float32), tico.load(converted, "emulator", fallback=False, **options) as session:
        assert_steps_match(module, session, tolerance)
        assert calls_of(session)["paged_update_cache"] == in_place


@pytest.mark.parametrize("device", ["emulator", pytest.param("simulator", marks=pytest.mark.simulator)])
def test_a_traced_batch_is_right(device):
    module, converted = tiny.exported("llama")
    actual, expected = tiny.forced_logits(module, open_model(converted), (2, 31, 33, 100), device, trace=True)
    assert_close(actual, expected, DECODING)


def test_prefill_costs_the_same_in_a_larger_cache():
    def figures(tokens):
        runner = open_runner(open_model(tiny.exported("llama")[1]), "cpu", 1, tokens, tokens)
        program = lower(runner.entries()["prefill 128"].graph, Settings(), runner.loaded.model.state)
        calls = Counter(call.function.rpartition(".")[2] for call in program.calls)
        assert (calls["paged_fill_cache"], calls["copy"], program.host_steps) == (4, 0, [])
        return estimate(program, N150)["seconds"]

    assert figures(32768) < 1.1 * figures(1024)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.circle", "m.tflite"])
def test_litert_gives_the_tokens_of_transformers(name, tmp_path):
    module, converted = tiny.exported("llama")
    converted.save(tmp_path / name)
    with tico.Engine(tmp_path / name, "litert", 2, 128, fallback=False) as engine:
        answers = engine.generate([[5] * 40, [7, 8]], max_new_tokens=4)
    assert [answer.tokens for answer in answers] == [tiny.greedy(module, answer.prompt_tokens, 4) for answer in answers]


def test_a_script_refuses_a_start_that_its_kernels_cannot_take(tt_export, tmp_path):
    tiny.exported("llama")[1].save("m.circle")
    tt_export("emit", "m.circle", "-o", "out")
    assert "if (x1 % 32).any():" in (tmp_path / "out/ttnn_model.py").read_text()


@pytest.mark.parametrize("reads_old_keys", [False, True])
def test_a_cache_written_by_hand_is_in_place_unless_its_old_rows_are_read(reads_old_keys):
    def step(m, q, k, v, position):
        old = m.k.clone()
        keys, values = m.k.index_copy_(2, position, k), m.v.index_copy_(2, position, v)
        mixed = F.scaled_dot_product_attention(q, keys, values, (torch.arange(32) <= position)[None])
        return mixed + old if reads_old_keys else mixed

    module = Net(step, k=torch.randn(1, 2, 32, 32), v=torch.randn(1, 2, 32, 32))
    args = (*torch.randn(3, 1, 2, 1, 32), torch.tensor([7]))
    with tico.load(tico.convert(module, args), "emulator", fallback=False) as session:
        assert_close(session(*args), module(*args), 0.02)
        assert calls_of(session)["paged_update_cache"] == (0 if reads_old_keys else 2)


@pytest.mark.ttnn
@pytest.mark.parametrize("kind", KINDS)
def test_the_mock_runs_every_step_with_the_same_programs(kind):
    with tico.load(tiny.exported(kind)[1], "mock", fallback=False) as session:
        mock = open_mock()
        try:
            prefill(session, [5] * 70)
            decode(session, 5, 70)
            programs = mock.handle.num_program_cache_entries()
            for place in range(71, 75):
                decode(session, place, place)
            assert mock.handle.num_program_cache_entries() == programs
        finally:
            mock.close()


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_run_of_rows_is_written_where_it_fits_and_refused_elsewhere(device):
    module = Net(lambda m, x, rows, first: x.index_copy(-2, first + torch.arange(1, 4), rows))
    x, rows = torch.randn(2, 8, 5), torch.randn(2, 3, 5)
    with tico.load(tico.convert(module, (x, rows, torch.tensor(0))), device, "fp32", fallback=False) as session:
        for first in map(torch.tensor, (-1, 2, 4)):
            assert torch.equal(session(x, rows, first), module(x, rows, first))
        for first in map(torch.tensor, (-2, 5)):
            with pytest.raises(tico.TicoError):
                session(x, rows, first)
