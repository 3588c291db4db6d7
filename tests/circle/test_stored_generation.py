"""Language models that earlier releases wrote still generate what transformers did."""

import json

import pytest

import tico
from tests.support import ROOT

# T5's answers have another form, which tests/generation/test_seq2seq.py reads.
PATHS = sorted(path for path in ROOT.glob("tests/stored/v*/generation/*.circle") if path.stem != "t5")


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_a_stored_language_model_gives_its_tokens(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    with tico.load(path, "cpu") as session:
        assert session.entries[:2] == (("encode", "step") if path.stem == "bart" else ("prefill", "decode"))
        generation = tico.generate(session, expected["prompt"], max_new_tokens=len(expected["tokens"]))
        list(generation)
    assert (generation.prompt_tokens, generation.tokens) == (expected["prompt_tokens"], expected["tokens"])
    with tico.Engine(path, "cpu") as engine:
        answers = engine.generate([expected["prompt"]] * 3, max_new_tokens=len(expected["tokens"]))
    assert [answer.tokens for answer in answers] == [expected["tokens"]] * 3
