"""The two routes that generate, by the real client, against transformers."""

import json
import typing
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParameters
from tokenizers import Tokenizer, decoders, models

from tests.generation import tiny
from tests.serving.running import running
from tests.support import ROOT
from tico.generation.sampling import Logprobs
from tico.serving.routes.completion_bodies import ChatBody, CompletionBody
from tico.serving.routes.completion_forms import ChatForm

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$")  # the client says so of /v1/completions

TOKENIZER = tiny.tokenizer(tiny.TEMPLATE)
MESSAGES = [{"role": "system", "content": "Be\nbrief"}, {"role": "user", "content": "Tide?"}]
CHAT = dict(model="llama", messages=MESSAGES, max_completion_tokens=12, temperature=0)
TEXT = dict(model="llama", prompt="The sea", max_tokens=12, temperature=0)
OLD = ROOT / "tests/stored/v1/generation/llama.circle"
T5 = ROOT / "tests/stored/v2/generation/t5.circle"


@pytest.fixture(scope="module")
def client():
    files = {"llama": tiny.exported("llama")[1], "plain": tiny.exported("gpt2")[1], "old": OLD, "t5": T5}
    with running(files, cache_tokens=512) as server:
        yield server.client


def expected(prompt, count=12):
    """The prompt's tokens, the new ones, and their text."""
    if isinstance(prompt, str):
        ids = TOKENIZER.encode(prompt)
    else:
        ids = TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    new = tiny.greedy(tiny.exported("llama")[0], ids, count)
    return ids, new, TOKENIZER.decode(new, skip_special_tokens=True)


def log_softmax(ids, new):
    with torch.no_grad():
        return tiny.exported("llama")[0](torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1].log_softmax(-1)


def test_a_chat(client):
    ids, new, text = expected(MESSAGES)
    answer = client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=3)
    type(answer).model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.message.role, choice.finish_reason) == (text, "assistant", "length")
    assert answer.usage.to_dict() == dict(prompt_tokens=len(ids), completion_tokens=12, total_tokens=len(ids) + 12)
    scores = choice.logprobs.content
    actual = torch.tensor([[one.logprob for one in (score, *score.top_logprobs)] for score in scores])
    torch.testing.assert_close(actual, log_softmax(ids, new).topk(3).values[:, [0, 0, 1, 2]], atol=1e-4, rtol=0)
    assert bytes(byte for score in scores for byte in score.bytes).decode(errors="replace") == text

    chunks = list(client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True}))
    *parts, usage = [type(chunk).model_validate(chunk.to_dict()) for chunk in chunks]
    assert "".join(part.choices[0].delta.content or "" for part in parts) == text
    assert [part.choices[0].finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (usage.choices, usage.usage) == ([], answer.usage)
    with client.chat.completions.stream(**CHAT, logprobs=True, top_logprobs=3) as stream:
        gathered = stream.until_done().current_completion_snapshot.choices[0]
    assert [score.bytes for score in gathered.logprobs.content] == [score.bytes for score in scores]


def test_what_clients_send_by_default_changes_nothing(client):
    parts = [{"type": "text", "text": word} for word in ("Be", "brief")]
    messages = [{"role": "developer", "content": parts}, {**MESSAGES[1], "name": None}]
    neutral = dict(n=1, user="me", top_p=0.9, stop=None, tools=[], tool_choice="auto", logit_bias={}, store=False)
    neutral |= dict(response_format={"type": "text"}, max_tokens=12, logprobs=False, presence_penalty=0, seed=-1)
    said = client.chat.completions.create(**CHAT | {"messages": messages}, **neutral).choices[0].message
    assert said.content == expected(MESSAGES)[2]
    again = client.chat.completions.create(**CHAT | {"messages": [*MESSAGES, said.model_dump(), MESSAGES[1]]})
    history = [*MESSAGES, {"role": "assistant", "content": said.content}, MESSAGES[1]]
    assert again.choices[0].message.content == expected(history)[2]


def test_completions_of_texts_and_of_tokens(client):
    prompts = ["The sea", "Fog on the pier"]
    (ids, new, first), (more, _, second) = map(expected, prompts)
    for prompt in (prompts, [ids, more]):
        answer = client.completions.create(**TEXT | {"prompt": prompt}, n=2, echo=True)
        assert [one.text for one in answer.choices] == [prompts[0] + first] * 2 + [prompts[1] + second] * 2
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids + more), 48)
    texts = ["", ""]
    for chunk in client.completions.create(**TEXT | {"prompt": prompts}, stream=True, echo=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompts[0] + first, prompts[1] + second]
    scores = client.completions.create(**TEXT | {"prompt": ids}, logprobs=2).choices[0].logprobs
    actual = torch.tensor([[own, *top.values()] for own, top in zip(scores.token_logprobs, scores.top_logprobs)])
    torch.testing.assert_close(actual, log_softmax(ids, new).topk(2).values[:, [0, 0, 1]], atol=1e-4, rtol=0)
    assert client.completions.create(model="llama", prompt="a", temperature=0).usage.completion_tokens == 16


def test_a_stop_string_ends_the_text(client):
    text = expected("Fog on the pier", 30)[2]
    stop, given = text[4:6], TEXT | {"prompt": "Fog on the pier", "max_tokens": 30}
    (choice,) = client.completions.create(**given, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert (
        "".join(c.choices[0].text for c in client.completions.create(**given, stop=[stop], stream=True)) == choice.text
    )


def test_a_seed_gives_the_same_among_other_requests(client):
    def sampled(seed, **more):
        answer = client.chat.completions.create(**CHAT | {"temperature": 1.5}, seed=seed, **more)
        return [choice.message.content for choice in answer.choices]

    alone = [sampled(seed)[0] for seed in range(6)]
    with ThreadPoolExecutor(6) as threads:
        assert [texts[0] for texts in threads.map(sampled, range(6))] == alone == sampled(0, n=6)
    assert len(set(alone)) == 6
    assert sampled(1, extra_body={"top_k": 1}) == sampled(1, top_p=0) == [expected(MESSAGES)[2]]


def test_penalties_apply(client):
    ids, _, plain = expected("The sea")
    made = tiny.exported("llama")[0].generate(torch.tensor([ids]), max_new_tokens=12, repetition_penalty=1.8)
    answer = client.completions.create(**TEXT, extra_body={"repetition_penalty": 1.8})
    assert answer.choices[0].text == TOKENIZER.decode(made[0, len(ids) :], skip_special_tokens=True) != plain
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert client.completions.create(**TEXT, **{penalty: 2}).choices[0].text != plain


def test_an_encoder_decoder(client):
    stored = json.loads(T5.with_suffix(".json").read_text())
    answer = client.completions.create(model="t5", prompt=list(stored), max_tokens=5, temperature=0, logprobs=0, n=2)
    for choice, expected in zip(answer.choices[1::2], stored.values(), strict=True):
        assert choice.text == TOKENIZER.decode(expected["tokens"][:5], skip_special_tokens=True)
        assert choice.logprobs.token_logprobs == pytest.approx(expected["logprobs"][:5], abs=1e-3)


def test_a_file_of_the_first_format_is_served(client):
    stored = json.loads(OLD.with_suffix(".json").read_text())
    given = dict(prompt=stored["prompt_tokens"], max_tokens=len(stored["tokens"]), temperature=0)
    answer = client.completions.create(model="old", n=2, **given)
    assert [one.text for one in answer.choices] == [TOKENIZER.decode(stored["tokens"], skip_special_tokens=True)] * 2


def test_the_bytes_of_a_sentencepiece_token():
    tokenizer = Tokenizer(models.BPE({"a": 0, "▁é": 1, "<0xE2>": 2}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    scores = ChatForm(tokenizer, True).logprobs(0, [Logprobs(1, -1.0, {}), Logprobs(2, -torch.inf, {})])["content"]
    assert [(bytes(one["bytes"]), one["logprob"]) for one in scores] == [(" é".encode(), -1), (b"\xe2", -9999)]


@pytest.mark.parametrize(("parameters", "body"), [(ChatParameters, ChatBody), (TextParameters, CompletionBody)])
def test_no_parameter_of_the_client_is_ignored(client, parameters, body):
    create, given = (client.chat.completions.create, CHAT) if body is ChatBody else (client.completions.create, TEXT)
    for name in typing.get_type_hints(parameters):
        with pytest.raises(openai.BadRequestError) as refused:
            create(**given, extra_body={name: [[0.5]]})
        assert refused.value.param.startswith(name) and refused.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("given", "param", "message"),
    [
        (CHAT | {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools", "does not support"),
        (CHAT | {"tool_choice": "required"}, "tool_choice", 'send "none"'),
        (CHAT | {"response_format": {"type": "json_object"}}, "response_format", "does not support"),
        (CHAT | {"extra_body": {"temprature": 1}}, "temprature", "no such parameter"),
        (
            CHAT | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
            "text only",
        ),
        (CHAT | {"messages": [{"role": "tool", "content": "4"}]}, "messages[0].role", "'assistant'"),
        (CHAT | {"messages": [{"role": "user", "content": "sea " * 200}]}, "messages", "the cache holds 512"),
        (CHAT | {"messages": []}, "messages", "at least 1"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs", "needs"),
        (CHAT | {"max_tokens": 5}, "max_tokens", "differs"),
        (CHAT | {"model": "plain"}, "messages", "/v1/completions"),
        (TEXT | {"prompt": "sea " * 200_000}, "prompt", "far longer"),
        (TEXT | {"prompt": ["a", ""]}, "prompt[1]", "empty"),
        (TEXT | {"prompt": [5, 999]}, "prompt", "token 999"),
        (TEXT | {"n": 10**9}, "n", "may have 128"),
        (TEXT | {"best_of": 3}, "best_of", "Leave it out"),
        (TEXT | {"echo": True, "logprobs": 0}, "echo", "no logprobs of a prompt"),
        (TEXT | {"max_tokens": True}, "max_tokens", "integer"),
        (TEXT | {"temperature": 3, "stream": True}, "temperature", "2"),
        (TEXT | {"model": None}, "model", "llama, plain, old"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(client, given, param, message):
    with pytest.raises(openai.BadRequestError) as refused:
        (client.chat if "messages" in given else client).completions.create(**given)
    assert refused.value.param == param and message in refused.value.body["message"]
