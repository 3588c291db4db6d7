"""Encoder-decoders. The stored file is tiny_seq2seq's T5, and its answers are those of transformers."""

import copy
import json
from dataclasses import asdict, replace

import pytest
import sentencepiece
import torch
import transformers
from click.testing import CliRunner

import tico
from tests.generation import tiny, tiny_seq2seq
from tests.generation.tiny_seq2seq import exported, greedy
from tests.support import ROOT
from tests.zoo import TEXT
from tico.generation.seq2seq.marian import portable
from tico.generation.seq2seq.rules import rules_of
from tico.generation.seq2seq.trial import logits_of_file, logits_of_module, usual_trial
from tico.runtime.circle_model import CircleModel, open_model
from tico.runtime.loaded import LoadedModel
from tico_cli import main

STORED = ROOT / "tests/stored/v2/generation/t5.circle"
ANSWERS = json.loads(STORED.with_suffix(".json").read_text())
"""For each prompt, 40 tokens and their log-probabilities. Two prompts share their first page."""


def assert_stored(generation, prompt):
    assert generation.tokens == ANSWERS[prompt]["tokens"]
    assert [one.logprob for one in generation.logprobs] == pytest.approx(ANSWERS[prompt]["logprobs"], abs=2e-3)


def test_generations_take_turns_on_a_session():
    with tico.load(STORED, "cpu") as session:
        generations = {prompt: tico.generate(session, prompt, max_new_tokens=40, logprobs=0) for prompt in ANSWERS}
        while any([next(one, None) is not None for one in generations.values()]):  # noqa: C419
            pass
    for prompt, generation in generations.items():
        assert_stored(generation, prompt)


def test_an_engine_shares_no_pages_and_recovers_from_preemption():
    with tico.Engine(STORED, "cpu", 3, cache_tokens=384) as engine:
        prompts = [*ANSWERS, [*ANSWERS][-1]]
        for prompt, generation in zip(prompts, engine.generate(prompts, max_new_tokens=40, logprobs=0)):
            assert_stored(generation, prompt)
        stats = engine.stats()
    assert stats["preemptions"] and not stats["shared_tokens"] and stats["free_pages"] == stats["pages"]


def test_the_limits_of_prompt_and_answer():
    with tico.Engine(STORED, "cpu", 1, cache_tokens=128) as engine:
        (answer,) = engine.generate([[5] * 96], stop_tokens=[])
        assert (len(answer.tokens), answer.stop_reason) == (32, "cache_full")
        with pytest.raises(tico.InputError, match="97 tokens, and the encoder takes 96"):
            engine.generate([[5] * 97])


def test_the_command_prints_the_answer():
    prompt = next(iter(ANSWERS))
    result = CliRunner().invoke(main, ["generate", str(STORED), prompt, "--max-new-tokens", "5", "--device", "cpu"])
    assert result.stdout == tiny.tokenizer().decode(ANSWERS[prompt]["tokens"][:5]) + "\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: model.entries.pop("encode"),
        lambda model: model.entries.update(step=model.entries["encode"]),
        lambda model: model.assets.clear(),
        lambda model: model.settings["seq2seq"].update(longest_answer=0),
        lambda model: model.settings["seq2seq"]["rules"].update(suppressed=[258]),
    ],
)
def test_a_damaged_file_is_refused(damage):
    damage(model := open_model(STORED))
    with pytest.raises(tico.FileFormatError, match="damaged"):
        tico.Engine(CircleModel(model), "cpu")


@pytest.mark.parametrize(
    "settings",
    [
        dict(max_length=12, forced_bos_token_id=7, forced_eos_token_id=1, begin_suppress_tokens=[108, 33]),
        dict(max_new_tokens=20, no_repeat_ngram_size=2, suppress_tokens=[33], forced_eos_token_id=None),
        dict(max_length=20, eos_token_id=[33, 1], min_length=6, bad_words_ids=[[108], [34, 34]]),
        dict(max_length=20, repetition_penalty=1.5, encoder_no_repeat_ngram_size=1),
    ],
)
def test_the_generation_config_applies(settings):
    module, converted = copy.deepcopy(exported("bart")[0]), open_model(exported("bart")[1])
    module.generation_config.update(**settings)
    rules, stored = rules_of(module, 258), copy.deepcopy(converted.settings)
    stored["seq2seq"]["rules"], stored["generation"]["stop_tokens"] = asdict(rules), rules.ends
    prompt = [228, 17, 234, 90, 34]
    with tico.Engine(CircleModel(replace(converted, settings=stored)), "cpu", 1) as engine:
        assert engine.generate([prompt])[0].tokens == greedy(module, prompt) != greedy(exported("bart")[0], prompt, 19)


def test_beams_are_announced():
    module = tiny_seq2seq.model("bart")
    module.generation_config.num_beams = 4
    with pytest.warns(tico.TicoWarning, match="does not follow num_beams=4"):
        rules_of(module, 258)


def test_attention_that_cannot_be_replaced_is_refused():
    with pytest.raises(tico.ExportError, match="AttentionInterface"):
        tico.convert_for_generation(tiny_seq2seq.model("mvp"), tiny.tokenizer())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in tiny_seq2seq.CONFIGS if kind != "mvp"])
def test_logits_are_those_of_a_forward_pass(kind):
    module, model = exported(kind)[0], open_model(exported(kind)[1])
    source, answer = usual_trial(model, 140)
    with LoadedModel(model, "cpu") as loaded:
        actual = logits_of_file(loaded, source, answer)
    torch.testing.assert_close(actual, logits_of_module(module, source, answer)[0], rtol=1e-3, atol=2e-3)


@pytest.mark.ttnn
@pytest.mark.slow
def test_the_mock_accepts_every_shape():
    with tico.Engine(STORED, "mock", 8, fallback=False) as engine:
        reports = engine.report()
    assert {"encode 32", "decode 8"} <= reports.keys() and not any(one["host_ops"] for one in reports.values())


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marians_tokenizer_travels(tmp_path):
    sides = {"source": TEXT, "target": "Die Fähre verlässt früh die Insel, und größere Boote warten am Steg. " * 3}
    pieces = ["</s>", "<unk>", ">>de<<"]
    for side, text in sides.items():
        with open(tmp_path / side, "wb") as file:
            options = dict(vocab_size=90, hard_vocab_limit=False, minloglevel=2)
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text]), model_writer=file, **options)
        trained = sentencepiece.SentencePieceProcessor(str(tmp_path / side))
        pieces += map(trained.id_to_piece, range(3, len(trained)))
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (tmp_path / "vocab").write_text(json.dumps(vocabulary))
    marian = transformers.MarianTokenizer(*(str(tmp_path / name) for name in (*sides, "vocab")))
    core = portable(marian).backend_tokenizer
    for text in (TEXT, ">>de<< the \N{LATIN SMALL LIGATURE FI}rst\tlight  ", "東京 is far", ""):
        assert core.encode(text).ids == marian.encode(text)
    answer = marian(text_target=sides["target"]).input_ids
    assert core.decode(answer) == marian.decode(answer, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("head", [32, 16])
def test_a_position_bias_on_the_emulator(head):
    """A head of whole tiles is read in its pages, and any other is gathered. The stored weights magnify rounding."""
    module = tiny_seq2seq.model("t5", d_kv=head, num_layers=1, initializer_factor=1.0)
    module.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.data.normal_(0, 3)
    model = open_model(tico.convert_for_generation(module, tiny.tokenizer(), 128))
    trial = usual_trial(model, 6)
    with LoadedModel(model, "emulator", fallback=False) as loaded:
        actual, expected = logits_of_file(loaded, *trial), logits_of_module(module, *trial)[0]
        assert ("attention_sink" not in loaded.latest_runner().listing()) == (head == 32)
    assert (actual - expected).norm() < 0.04 * expected.norm()
