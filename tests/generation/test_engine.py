"""The Engine on cpu: batching, pages, cancelling, and what a request may ask for."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import count

import pytest
import torch
import transformers

import tico
from tests.generation import tiny
from tico.generation.engine.engine import parts_of
from tico.generation.engine.pages import Pages
from tico.generation.sampling import Sampler
from tico.generation.text import Detokenizer, StopStrings


def prompt_of(length, seed=0):
    rng = random.Random(f"{seed}/{length}")
    return tuple(rng.randrange(2, 258) for _ in range(length))


@cache
def greedy(prompt, most=12):
    return tiny.greedy(tiny.exported("llama")[0], list(prompt), most)


@pytest.fixture(scope="module")
def engine():
    with tico.Engine(tiny.exported("llama")[1], "cpu", max_sequences=8, cache_tokens=256) as engine:
        yield engine


@pytest.fixture(autouse=True)
def _no_page_is_lost(engine):
    yield
    engine.generate([[5]], max_new_tokens=1)  # so that cancelled requests have had their step
    with parts_of(engine)[1].scheduler.runner.loaded.lock:
        assert engine.stats()["free_pages"] == engine.stats()["pages"] == 8


def counted(engine, name, work):
    before = engine.stats()[name]
    return work(), engine.stats()[name] - before


def test_answers_do_not_depend_on_neighbours_or_on_running_out_of_pages(engine):
    prompts = [prompt_of(length) for length in (30, 31, 29, 32, 1, 130, 33, 64, 2)]
    answers, preemptions = counted(engine, "preemptions", lambda: engine.generate(prompts, max_new_tokens=40))
    assert [answer.tokens for answer in answers] == [greedy(prompt, 40) for prompt in prompts]
    assert preemptions and answers[0].text == tiny.tokenizer().decode(answers[0].tokens, skip_special_tokens=True)


def test_whole_pages_of_a_prefix_are_shared_and_no_others(engine):
    start = prompt_of(70, seed=1)
    prompts = [start + (7,), start + (8,), start[:64], start[:40] + start[:30], (9, *start[1:])]
    answers, shared = counted(
        engine, "shared_tokens", lambda: [engine.generate(one, max_new_tokens=12)[0] for one in prompts]
    )
    assert [answer.tokens for answer in answers] == list(map(greedy, prompts))
    assert shared == 64 + 32 + 32


def test_threads_stream_at_once(engine):
    def read(prompt):
        generation = engine.stream(prompt, max_new_tokens=12)
        assert "".join(generation) == generation.text
        return generation.tokens

    prompts = [prompt_of(length) for length in (1, 2, 30, 33)] * 3
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(read, prompts)) == list(map(greedy, prompts))


def test_a_request_that_is_cancelled_or_dropped_frees_its_pages(engine):
    with parts_of(engine)[1].scheduler.runner.loaded.lock:
        cancelled, dropped, kept = (engine.stream(prompt_of(30), max_new_tokens=12) for _ in range(3))
        request = dropped._request
        cancelled.cancel()
        del dropped
    list(cancelled), list(kept)
    assert (cancelled.stop_reason, request.stop_reason, kept.tokens) == (
        "cancelled",
        "cancelled",
        greedy(prompt_of(30)),
    )


@pytest.mark.parametrize("is_raised", [True, False])
def test_a_fault_fails_only_the_request_that_it_touched(engine, monkeypatch, is_raised):
    runner, calls = parts_of(engine)[1].scheduler.runner, count()
    prefill, state = runner.prefill, runner.loaded.backend.state

    def failing(row):
        logits, length = prefill(row)
        if next(calls) == 1:
            state["keys_0"][row.pages] = torch.nan
            if is_raised:
                raise tico.DeviceError("The card is on fire.")
            logits = logits * torch.nan
        return logits, length

    monkeypatch.setattr(runner, "prefill", failing)
    with runner.loaded.lock:
        first, failed, last = (engine.stream(prompt_of(length), max_new_tokens=12) for length in (29, 30, 2))
    with pytest.raises(tico.DeviceError, match="on fire" if is_raised else "not finite"):
        list(failed)
    list(first), list(last)
    assert (first.tokens, failed.stop_reason, last.tokens) == (greedy(prompt_of(29)), "error", greedy(prompt_of(2)))


def test_a_stop_string_ends_the_text_before_it(engine):
    whole = engine.generate("Hi", max_new_tokens=30)[0].text
    stop = whole[12:15]
    (answer,) = engine.generate("Hi", max_new_tokens=30, stop=["never", stop])
    assert (answer.text, answer.stop_reason) == (whole.partition(stop)[0], "stop_string")
    stops = StopStrings(["abc"])
    assert [stops.add(piece, piece == "a") for piece in ("xa", "b", "d", "a")] == ["x", "", "abd", "a"]


def test_log_probabilities_and_the_repetition_penalty_are_those_of_transformers(engine):
    module, ids = tiny.exported("llama")[0], torch.tensor([prompt_of(30)])
    made = module.generate(
        ids, max_new_tokens=12, repetition_penalty=1.8, output_logits=True, return_dict_in_generate=True
    )
    (answer,) = engine.generate(ids[0], max_new_tokens=12, repetition_penalty=1.8, logprobs=3)
    assert answer.tokens == made.sequences[0, 30:].tolist() != greedy(prompt_of(30))
    for found, logits in zip(answer.logprobs, made.logits, strict=True):
        expected = logits[0].log_softmax(0)
        assert list(found.top) == expected.topk(3).indices.tolist()
        assert found.logprob == pytest.approx(float(expected[found.token]), abs=1e-4)


def test_presence_and_frequency_count_the_answer_alone():
    penalized = Sampler(presence_penalty=0.5, frequency_penalty=0.25).penalized(torch.zeros(4), [0], [1, 2, 2])
    assert penalized.tolist() == [0, -0.75, -1, 0]


@pytest.mark.parametrize("spread", [0.1, 9])
def test_top_p_is_that_of_transformers_in_a_large_vocabulary(spread):
    logits = torch.randn(1, 5000, dtype=torch.float64) * spread
    expected = transformers.TopPLogitsWarper(0.9)(None, logits)[0].softmax(0)
    torch.testing.assert_close(Sampler(1.0, top_p=0.9).probabilities(logits[0]), expected)


def test_a_seed_gives_one_answer_alone_and_in_a_batch(engine):
    options = dict(max_new_tokens=8, temperature=1.5, seed=3)
    together = engine.generate([prompt_of(2), prompt_of(30)], **options)
    assert together[1].tokens == engine.generate([prompt_of(30)], **options)[0].tokens != greedy(prompt_of(30), 8)


def test_the_template_gets_tools_and_other_arguments():
    template = "{{ tools | tojson }}{{ mood }}{{ messages[0].content }}"
    tools, messages = [{"type": "function", "function": {"name": "é"}}], [{"role": "user", "content": "Hi"}]
    expected = tiny.tokenizer(template).apply_chat_template(messages, tools=tools, mood="calm")["input_ids"]
    with tico.load(tiny.with_settings(chat_template=template), "cpu") as session:
        assert tico.generate(session, "Hi", tools=tools, template_args={"mood": "calm"}).prompt_tokens == expected


def test_text_comes_out_as_the_tokenizer_decodes_it():
    core, rng = tiny.tokenizer().backend_tokenizer, random.Random(0)
    for _ in range(50):
        tokens = [token for _ in range(8) for token in rng.choice([[0], [rng.randrange(258)], core.encode("€ é").ids])]
        text = Detokenizer(core, core.encode("a").ids)
        assert "".join([*map(text.add, tokens), text.rest()]) == core.decode(tokens)


def test_a_page_that_is_taken_again_is_no_longer_known():
    pages = Pages(2, 2)
    first, second = pages.take(), pages.take()
    pages.publish(second, pages.publish(first, 0, [5, 6]), [7, 8])
    pages.release([first, second])
    assert [page for page, _ in pages.find(0, [5, 6, 7, 8, 9])] == [first, second]
    pages.publish(pages.take(), 0, [1, 2])
    assert not list(pages.find(0, [5, 6, 7, 8])) and len(list(pages.find(0, [1, 2, 7, 8]))) == 1


def test_a_bad_prompt_is_refused_before_any_starts(engine):
    before = engine.stats()["prompt_tokens"]
    with pytest.raises(tico.InputError, match=r"257 tokens, and the cache holds 256.*cache_tokens"):
        engine.generate([[5], [5] * 257])
    with pytest.raises(tico.InputError, match="no option 'max_tokens'"):
        engine.generate([[5]], max_tokens=3)
    assert engine.generate([[5] * 256])[0].stop_reason == "cache_full"
    assert engine.stats()["prompt_tokens"] == before + 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_sequences": 0}, "max_sequences"),
        ({"cache_tokens": 1.5}, "cache_tokens"),
        ({"cache_tokens": 10**12}, "GB"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(tico.InputError, match=message):
        tico.Engine(tiny.exported("llama")[1], "cpu", **options)


def test_closing_ends_what_runs_and_a_dropped_engine_ends_its_thread():
    engine = tico.Engine(tiny.exported("llama")[1], "cpu")
    running = engine.stream([5], stop_tokens=[])
    engine.close()
    list(running)
    assert running.stop_reason == "cancelled"
    with pytest.raises(tico.InputError, match="closed"):
        engine.stream([5])
    thread = parts_of(tico.Engine(tiny.exported("llama")[1], "cpu"))[1]._thread
    gc.collect()
    assert not thread.is_alive()
