"""Generation on cpu, against transformers."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

import tico
from tests.generation import tiny
from tico.generation.sampling import Sampler
from tico.generation.text import Detokenizer
from tico.ir import DType
from tico.ir.data import literal
from tico.jobs.exporting.generation import check_generation
from tico.runtime.circle_model import open_model


def with_settings(**changes):
    return tico.load(tiny.with_settings(**changes), "cpu")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_greedy_text_equals_that_of_transformers(kind, tmp_path):
    module, converted = tiny.exported(kind)
    converted.save(tmp_path / "m.circle")
    with tico.load(tmp_path / "m.circle", "cpu") as session:
        for prompt in ("long " * 16, "a", "b" * 64):
            generation = tico.generate(session, prompt, max_new_tokens=12, chat=False)
            text = "".join(generation)
            assert generation.tokens == tiny.greedy(module, tiny.tokenizer().encode(prompt), 12)
            assert text == tiny.tokenizer().decode(generation.tokens, skip_special_tokens=True)


def test_the_chat_template_is_that_of_transformers():
    messages = [{"role": "system", "content": "{{ 1 + 1 }}"}, {"role": "user", "content": "Hi"}]
    with with_settings() as session:
        for prompt, said in (("Hi", messages[1:]), (messages, messages)):
            expected = tiny.tokenizer(tiny.TEMPLATE).apply_chat_template(said, add_generation_prompt=True)
            assert tico.generate(session, prompt).prompt_tokens == expected["input_ids"]


def test_a_template_cannot_reach_python():
    template = "{{ messages.__class__.__mro__ }}"
    with with_settings(chat_template=template) as session, pytest.raises(tico.InputError, match="unsafe"):
        tico.generate(session, "Hi")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "1 seconds"),
        ("{{ messages[0].content * 10**9 }}", "memory"),
        ("{{ 'x'.center(2 * 10**6) }}", "2000000 characters"),
    ],
)
def test_a_template_is_bounded(template, message, monkeypatch):
    monkeypatch.setattr("tico.generation.template._CPU_SECONDS", 1)
    with with_settings(chat_template=template) as session:
        with pytest.raises(tico.InputError, match=message):
            tico.generate(session, "Hi")
        assert tico.generate(session, "Hi", chat=False).prompt_tokens == tiny.tokenizer().encode("Hi")


@pytest.mark.parametrize(
    "changes",
    [
        *({"cache_size": size} for size in ("96", None, -1, True, 96.0, 10**12)),
        *({"stop_tokens": tokens} for tokens in (None, 1, ["1"])),
        *({"chat_template": template} for template in (7, "\ud800", "{% if %}")),
        *({"longest": size} for size in (0, "9")),
        *({"switch": switch} for switch in (9, {}, {"length": 9, "grows": True, "refills": True})),
        *({"special_tokens": tokens} for tokens in (None, [], {"eos_token": 1})),
    ],
    ids=ascii,
)
def test_malformed_settings_are_the_files_fault(changes):
    with with_settings(**changes) as session, pytest.raises(tico.FileFormatError):
        tico.generate(session, "Hi")


def test_missing_and_malformed_parts_are_the_files_fault():
    whole = open_model(tiny.exported("llama")[1])
    prefill, decode, step = whole.entries.values()
    for parts in (
        {"settings": {"generation": []}},
        {"settings": {"generation": {}}},
        {"assets": {}},
        {"assets": {"tokenizer.json": literal(list(b"{}"), DType.UINT8)}},
        {"entries": {"prefill": prefill}},
        {"entries": {"prefill": decode, "decode": prefill, "step": step}},
        {"entries": {"prefill": prefill, "decode": decode, "step": decode}},
    ):
        with (
            tico.load(tico.CircleModel(replace(whole, **parts)), "cpu") as session,
            pytest.raises(tico.FileFormatError),
        ):
            tico.generate(session, "Hi")


def test_a_reset_in_the_middle_does_not_change_the_text():
    with with_settings() as session:
        generation = tico.generate(session, "one", max_new_tokens=8, chat=False)
        for _ in generation:
            session.reset()
    assert generation.tokens == tiny.greedy(tiny.exported("llama")[0], generation.prompt_tokens, 8)


def test_it_ends_at_a_stop_token_or_a_full_cache():
    prompt = "x" * (tiny.CACHE_SIZE - 4)
    expected = tiny.greedy(tiny.exported("llama")[0], tiny.tokenizer().encode(prompt), 5)
    for stops, reason, count in (([], "cache_full", 5), ([expected[2]], "stop_token", expected.index(expected[2]) + 1)):
        with with_settings(stop_tokens=stops) as session:
            generation = tico.generate(session, prompt, chat=False)
            list(generation)
        assert (generation.stop_reason, generation.tokens) == (reason, expected[:count])


def test_generations_can_take_turns_on_a_session():
    with with_settings() as session:
        both = [tico.generate(session, prompt, max_new_tokens=8) for prompt in ("one", "another")]
        list(zip(*both))
        for generation in both:
            list(generation)
            assert generation.tokens == tiny.greedy(tiny.exported("llama")[0], generation.prompt_tokens, 8)


def test_sampling_has_the_distribution_of_transformers_and_follows_its_seed():
    scores = logits = torch.randn(1, 50) * 3
    for name, bound in (("Temperature", 1.7), ("TopK", 20), ("TopP", 0.8)):
        scores = getattr(transformers, f"{name}LogitsWarper")(bound)(None, scores)
    torch.testing.assert_close(Sampler(1.7, 20, 0.8).probabilities(logits[0]).float(), scores[0].softmax(0))
    with with_settings() as session:
        a, b, c = ("".join(tico.generate(session, "Hi", max_new_tokens=9, temperature=2, seed=n)) for n in (1, 1, 2))
    assert a == b != c


def test_a_character_of_several_tokens_comes_whole():
    core = tiny.tokenizer().backend_tokenizer
    text = Detokenizer(core, core.encode("a").ids)
    assert [text.add(token) for token in core.encode("€b").ids] == ["", "", "€", "b"]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 97, {"chat": False}, "97 tokens, and the file's cache holds 96"),
        ("", {"chat": False}, "empty"),
        ([1.0, 2], {}, "A prompt is a string"),
        ([5, 258], {}, "the token 258, and the model has 0 to 257"),
        ([5], {"tools": []}, "for the chat template"),
        ("x", {"stop": [""]}, "stop takes"),
        ("x", {"logprobs": True}, "logprobs"),
        ("x", {"presence_penalty": 3}, "presence_penalty"),
        ("x", {"top_k": 5}, "only apply to sampling"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"max_new_tokens": 0}, "max_new_tokens"),
    ],
)
def test_bad_requests_are_refused(prompt, options, message):
    with with_settings() as session, pytest.raises(tico.InputError, match=message):
        tico.generate(session, prompt, **options)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("bloom", "position_ids"), ("lfm2", "conv layers")],
)
def test_other_kinds_of_model_are_refused(kind, message):
    with pytest.raises(tico.TicoError, match=message):
        tico.convert_for_generation(tiny.model(kind), tiny.tokenizer(), 64)


def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    module = tiny.model("llama")
    module.model.norm.register_forward_hook(lambda _, __, x: x.cumsum(1))
    with pytest.raises(tico.ExportError, match="not those of its own forward pass"):
        tico.convert_for_generation(module, tiny.tokenizer(), 64)


def test_the_check_after_an_export_notices_another_model(tmp_path):
    module, converted = tiny.exported("llama")
    converted.save(path := str(tmp_path / "m.circle"))
    assert check_generation(module, path, tico.Tolerance()).passed
    other = copy.deepcopy(module)
    other.model.layers[1].self_attn.k_proj.weight.data *= 1.1
    assert not any(output.passed for output in check_generation(other, path, tico.Tolerance()).outputs)


def test_the_check_after_an_export_goes_to_the_end_of_the_cache(tmp_path):
    module, converted = tiny.exported("llama")
    converted.save(path := str(tmp_path / "m.circle"))
    other = copy.deepcopy(module)
    other.model.embed_tokens.register_forward_hook(lambda _, __, x: x * (1 + (x.shape[1] > 90)))
    assert [output.passed for output in check_generation(other, path, tico.Tolerance()).outputs] == [1, 1, 0, 0]
