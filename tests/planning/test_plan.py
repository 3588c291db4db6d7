"""`tt-export plan`. Sizes are held to arithmetic on the config, and to models that are traced whole."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from click.testing import CliRunner

from benchmarks.shapes import config_of, tt_export
from tests.generation import tiny
from tico.planning import repeats
from tico.planning.search import changes_for, most_cache_tokens
from tico.planning.subjects import weightless_subject
from tico.planning.weightless import Weightless
from tico.planning.workloads import Choice, Generating
from tico.program.target import N150, N300
from tico_cli import main

slow = pytest.mark.slow
BFP8 = 17 / 16
WIDE = """
import torch
from torch import nn

print("building")
model = nn.Sequential(*(nn.Sequential(nn.Linear(2**16, 2**16, bias=False), nn.GELU()) for _ in range(2)))
example_inputs = (torch.randn(32, 2**16),)
"""


def plan(*words, status=0):
    result = CliRunner().invoke(main, ["plan", *map(str, words)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


def generating(folder):
    mode = Weightless()
    return Generating(weightless_subject(str(folder), None, (), mode).module, mode)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    config_of("llama-8b").save_pretrained(folder := tmp_path_factory.mktemp("config"))
    return folder


def test_a_config_is_enough(llama_8b):
    found = plan(llama_8b, "--card", "n300", "--precision", "bfp8", "--tokens", 128, "--json")
    embedding, matrices = 128256 * 4096, 128256 * 4096 + 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert (found["fits"], found["task"], found["host_ops"], found["changes"]) == (True, "generate", [], [])
    assert 1 <= found["weight_bytes"] / ((2 * embedding + BFP8 * matrices) / 2) < 1.04  # banks are filled up
    token_bytes = 32 * 2 * 4 * 128 * 2
    assert found["state_bytes"] == (128 + 32) * token_bytes
    assert 0.9 < found["most_cache_tokens"] * token_bytes / found["spare_bytes"] < 1.01
    assert 1 < found["estimate"]["decode_seconds"] / (BFP8 * matrices / 2 / 288e9) < 4  # reading the weights


def test_a_model_file_of_34_gb_is_planned_and_told_what_to_change(tmp_path):
    (path := tmp_path / "wide.py").write_text(WIDE)
    found = plan(path, "--precision", "bf16", "--json")
    assert (found["fits"], found["task"], found["weight_bytes"]) == (False, "forward", 2 * 2 * 2**32)
    assert found["changes"] == [{"precision": "bfp8"}, {"card": "n300"}]
    assert "Yes: " in (text := plan(path)) and "n150 in bfp8" in text


def test_a_host_operator_is_named_and_a_model_without_layers_has_its_batch_split(tmp_path):
    source = "import torch\nclass M(torch.nn.Module):\n def forward(self, x): return (x * 9).long().clamp(0, 2**40)"
    (path := tmp_path / "m.py").write_text(source)
    text = plan(path, "--card", "n300", "--input", "x=4x8:float32")
    assert "data parallel" in text and "m.py:3, 1 x" in text


def test_bad_input_is_named(tmp_path):
    (wide := tmp_path / "wide.py").write_text(WIDE)
    for words, complaint in [
        ((tmp_path,), "a folder with its config.json"),
        (("model.circle",), "already exported"),
        ((wide, "--tokens", 5), "go with --task generate"),
        ((wide, "--task", "generate"), "Expected a model of transformers"),
        ((wide, "--card", "h100"), "'t3k'"),
    ]:
        assert complaint in plan(*words, status=2)


@slow
def test_each_change_is_enough_and_no_larger_than_it_has_to_be(llama_8b):
    workload, choice = generating(llama_8b), Choice(N150, "bfp8", 32, 4096)
    changes = changes_for(workload, choice, ["bfp8"])
    assert workload.footprint(choice).spare < 0 and all(workload.footprint(x).spare >= 0 for x in changes)
    fewer = next(x for x in changes if x.sequences < 32)
    assert workload.footprint(replace(fewer, sequences=fewer.sequences + 1)).spare < 0
    assert fewer.sequences == most_cache_tokens(workload, fewer) // 4096


@slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 3 + ["full_attention"] * 3}),
        ("qwen3_moe", {"mlp_only_layers": [0], "num_hidden_layers": 4}),
    ],
)
def test_layers_that_differ_count_as_in_the_whole_model(tmp_path, kind, changes):
    sizes = {"num_hidden_layers": 6, "hidden_size": 256, "head_dim": 256}
    transformers.AutoConfig.for_model(kind, vocab_size=258, **tiny.CONFIGS[kind] | sizes | changes).save_pretrained(
        tmp_path
    )
    thinned, choice = generating(tmp_path), Choice(N300, "bf16", 1, 128)
    with patch.object(repeats, "_layers_of", lambda model: {}):
        whole = generating(tmp_path)
    assert set(thinned.repeats.values()) == {2} and not whole.repeats
    actual, expected = thinned.footprint(choice), whole.footprint(choice)
    assert (actual.weights, actual.state) == (expected.weights, expected.state)
    assert thinned.rates(choice) == pytest.approx(whole.rates(choice), rel=0.01)


@slow
def test_the_70b_takes_under_3_gb(tmp_path):
    config_of("llama-70b").save_pretrained(tmp_path)
    run = tt_export("plan", tmp_path, "--card", "t3k", "--json")
    found = json.loads(run.output)
    assert (found["fits"], found["precision"], found["tokens"]) == (True, "bfp8", 1024) and run.peak_bytes < 3e9


@slow
@pytest.mark.ttnn
@pytest.mark.parametrize(
    ("name", "card"), [("llama-8b", "n150"), ("qwen3-30b-a3b", "t3k"), ("llama-70b", "t3k"), ("llama-70b", "galaxy")]
)
def test_the_mock_confirms_a_plan(tmp_path, name, card):
    """At three layers. `python -m benchmarks.plans --confirm` has them all."""
    config_of(name, num_hidden_layers=3).save_pretrained(tmp_path)
    words = "plan", tmp_path, "--card", card, "--precision", "fast", "--sequences", "32", "--confirm", "--json"
    found = json.loads(subprocess.check_output([sys.executable, "-m", "tico_cli", *words]))
    mock = found["mock"]
    assert (found["host_ops"], mock["host_ops"], mock["new_programs"]) == ([], 0, 0)
    assert 0 <= mock["allocated_bytes"] - found["weight_bytes"] - found["state_bytes"] < 100e6
    assert mock["seconds"]["decode 32"] <= found["estimate"]["decode_seconds"]  # the plan's cache is full


def test_a_stand_in_takes_no_memory_and_mixes_with_real_tensors():
    with Weightless():
        layer = torch.nn.Linear(2**16, 2**16).to("cpu", torch.bfloat16)
        assert (layer(torch.ones(1, 2**16, dtype=torch.bfloat16))[0, :8] + torch.arange(8)).tolist() == [*range(8)]
    assert layer.weight.shape == (2**16, 2**16) and layer.weight.untyped_storage().nbytes() == 2
