"""Tensor parallel for language models, on the emulator, against transformers."""

from functools import cache

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import tico
from tests.generation import tiny
from tests.support import Function
from tico.generation.entries import STEP, for_decoding
from tico.lowering.mesh import lower_for_mesh, vocabulary
from tico.program.settings import Settings
from tico.runtime.circle_model import open_model
from tico_cli import main

pytestmark = pytest.mark.usefixtures("ideal_emulator")
slow = pytest.mark.slow


@cache
def one_layer(kind, **changes):
    module = tiny.model(kind, initializer_range=0.05, num_hidden_layers=1, **changes)
    return module, open_model(tico.convert_for_generation(module, tiny.tokenizer(), 64))


def assert_split(module, model, mesh, heads, all_reduces, precision="bf16"):
    """Each chip has that many key heads of the cache, and the logits are right."""
    options = {"mesh": mesh, "parallel": "tensor", "precision": precision}
    program = lower_for_mesh(for_decoding(model.entries[STEP], 8, 2).graph, Settings(**options), model.state).program
    assert {state.tensor.shape[1] for state in program.states} == {heads}
    assert sum(call.function == "ttnn.all_reduce" for call in program.calls) == all_reduces
    actual, expected = tiny.forced_logits(module, model, (2, 31), "emulator", **options)
    assert (actual - expected).norm() < (1e-4 if precision == "fp32" else 0.02) * expected.norm()


@pytest.mark.parametrize("mesh", [(2, 2), pytest.param((1, 2), marks=slow), pytest.param((1, 8), marks=slow)], ids=str)
def test_attention_is_split_with_its_cache(mesh):
    """There are four heads and two key heads, so on more chips first a key head and then a head is on several."""
    assert_split(*one_layer("llama"), mesh, heads=1, all_reduces=2)


@slow
@pytest.mark.parametrize(
    ("kind", "changes", "chips", "heads"),
    [
        ("gpt2", {}, 2, 1),
        ("gpt_neox", {}, 2, 2),
        ("phi3", {"num_key_value_heads": 2}, 2, 1),
        ("gemma2", {}, 2, 1),
        ("gpt_oss", {}, 4, 1),
        ("qwen3_moe", {}, 8, 1),
        ("llama", {"num_key_value_heads": 1}, 2, 1),
        ("llama", {"head_dim": 20}, 2, 1),
    ],
)
def test_other_families(kind, changes, chips, heads):
    assert_split(*one_layer(kind, **changes), (1, chips), heads, 2)


@slow
def test_a_cache_in_float32_is_split_too():
    assert_split(*one_layer("llama"), (1, 2), 1, 2, "fp32")


@slow
def test_heads_that_do_not_divide_keep_their_cache_whole():
    assert_split(*one_layer("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=96), (1, 2), 3, 1)


def test_a_large_embedding_and_the_output_layer_are_split_and_indices_still_checked(monkeypatch):
    monkeypatch.setattr(vocabulary, "_MOST_OF_DRAM", 0)
    layers = (
        nn.Embedding(101, 32),
        nn.Linear(32, 96),
        nn.ReLU(),
        nn.Linear(96, 32),
        nn.LayerNorm(32),
        nn.Linear(32, 101),
    )
    module = Function(lambda self, ids: 3 * self.layers(ids).tanh().flatten(0, 1), layers=nn.Sequential(*layers))
    ids = torch.tensor([[0, 33, 34], [67, 68, 100]])
    with tico.load(tico.convert(module, (ids,)), "emulator", "fp32", False, mesh=(1, 3), parallel="tensor") as session:
        torch.testing.assert_close(session(ids), module(ids), rtol=1e-4, atol=1e-4)
        assert session.report()["all_reduces"] == 2
        for index in (-1, 101):
            with pytest.raises(tico.TicoError, match=f"index {index}, but only 0 to 100"):
                session(ids * 0 + index)


def test_generate_takes_a_mesh(tmp_path):
    module, model = one_layer("llama")
    tico.CircleModel(model).save(path := tmp_path / "llama.circle")
    words = "generate", str(path), "Hi", "--max-new-tokens", "3", "--precision", "fp32", "--device", "emulator"
    result = CliRunner().invoke(main, [*words, "--mesh", "1x2"])
    tokenizer = tiny.tokenizer()
    assert result.stdout == tokenizer.decode(tiny.greedy(module, tokenizer.encode("Hi"), 3)) + "\n", result.output
