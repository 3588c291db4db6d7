"""`tico.pipeline` on the stored files, against what sentence-transformers and transformers answered."""

import json
import random
import warnings
from contextlib import closing

import pytest
import torch

import tico
from tests.devices.models import Mlp, converted
from tests.fuzz.files import Parts
from tests.support import ROOT
from tests.tasks.stored import assert_labels, stored
from tests.tasks.tiny import MAX_TOKENS, TEXTS, picture, tokenizer
from tico.runtime.circle_model import open_model
from tico.runtime.loaded import LoadedModel
from tico.tasks.buckets import for_images, for_texts
from tico.tasks.media.texts import TokenIds
from tico.tasks.pipeline import task_of

pytestmark = pytest.mark.filterwarnings("ignore:.*is cut off")
EMBED, EMBEDDINGS = stored("embed")


@pytest.fixture(scope="module")
def embed():
    with tico.pipeline(EMBED, "cpu") as run:
        yield run


@pytest.mark.parametrize(
    ("name", "options"),
    [("default", {}), ("query", {"prompt_name": "query"}), ("query", {"prompt": "ask: "}), ("none", {"prompt": ""})],
)
def test_embeddings_are_those_of_sentence_transformers(embed, name, options):
    expected = torch.tensor(EMBEDDINGS[name])
    torch.testing.assert_close(embed(TEXTS, **options), expected)
    torch.testing.assert_close(embed(TEXTS[1], **options), expected[1])


def test_any_collection_of_texts_will_do(embed):
    torch.testing.assert_close(embed(iter(TEXTS * 20)), torch.tensor(EMBEDDINGS["default"] * 20))
    assert (embed.task, embed.device, embed([]).shape) == ("embed", "cpu", (0, 16))


def test_scores_are_those_of_a_cross_encoder():
    path, expected = stored("rerank")
    with tico.pipeline(path, "cpu") as run:
        torch.testing.assert_close(run(TEXTS[1], TEXTS), torch.tensor(expected))
        torch.testing.assert_close(run([(TEXTS[1], text) for text in TEXTS]), torch.tensor(expected))
        torch.testing.assert_close(run(TEXTS[1], TEXTS[0]), torch.tensor(expected[0]))
        for documents_alone in (TEXTS, TEXTS[:2]):
            with pytest.raises(tico.InputError, match="a query and a document"):
                run(documents_alone)


def test_labels_of_texts_and_pairs_are_those_of_transformers():
    path, expected = stored("classify_texts")
    with tico.pipeline(path, "cpu") as run:
        for labels, theirs in zip(run([*TEXTS, (TEXTS[1], TEXTS[0])]), expected, strict=True):
            assert_labels(labels, theirs)
        assert_labels(run(TEXTS[0], top_k=2), expected[0][:2])
        with pytest.raises(tico.InputError, match="top_k is 0"):
            run(TEXTS, top_k=0)


def test_a_file_for_generation_gives_text():
    path = ROOT / "tests/stored/v1/generation/llama.circle"
    from tests.generation import tiny

    expected = json.loads(path.with_suffix(".json").read_text())
    text = tiny.tokenizer().decode(expected["tokens"], skip_special_tokens=True)
    with tico.pipeline(path, "cpu") as run:
        assert run([expected["prompt"]] * 2, max_new_tokens=10) == [text] * 2
        assert run([{"role": "user", "content": expected["prompt"]}], max_new_tokens=10) == text


def test_the_emulator_gives_nearly_the_same_with_no_host_operator():
    with tico.pipeline(EMBED, "emulator", fallback=False) as run:
        assert torch.cosine_similarity(run(TEXTS), torch.tensor(EMBEDDINGS["default"])).min() > 0.999
    path, expected = stored("classify_images")
    with tico.pipeline(path, "emulator", fallback=False) as run:
        assert_labels(run([picture()] * 3)[2], expected, within=0.03)


def test_a_text_that_is_cut_is_named(embed):
    fitting = "a" * (MAX_TOKENS - 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = embed([fitting, fitting + " b", fitting + " b" * 5_000_000], prompt="")
        embed([TEXTS[3]] * 100)
    assert [str(one.message).partition(" is longer than the 40 tokens")[0] for one in caught] == [
        "Input 1",
        "Input 2",
        "Each of 100 inputs (Input 0, Input 1, Input 2, Input 3, Input 4, ...)",
    ]
    assert caught[0].filename == __file__
    torch.testing.assert_close(rows, rows[:1].expand(3, -1))


def test_a_bad_input_is_named_and_the_others_are_answered(embed, tmp_path):
    (tmp_path / "good.txt").write_bytes(b"\xef\xbb\xbf" + TEXTS[1].encode() + b"\r\n")
    inputs = [TEXTS[0], None, tmp_path / "missing.txt", "\ud800", tmp_path / "good.txt"]
    with pytest.raises(tico.InputError, match=r"(?s)3 of 5 .*Input 1: .*NoneType.*missing\.txt.*Input 3") as failure:
        embed(inputs)
    first, *errors, last = failure.value.answers
    torch.testing.assert_close(torch.stack([first, last]), torch.tensor(EMBEDDINGS["default"][:2]))
    assert all(isinstance(error, tico.InputError) for error in errors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_name": "passage"}, "no prompt named 'passage'. It has: 'query', 'document'"),
        ({"prompt": "a", "prompt_name": "query"}, "not both"),
        ({"top_k": 1}, "no option top_k. It has: prompt, prompt_name"),
    ],
)
def test_a_wrong_option_is_refused(embed, options, message):
    with pytest.raises(tico.InputError, match=message):
        embed(TEXTS, **options)


def test_jobs_of_several_callers_run_together(embed):
    task, ids = task_of(embed), tokenizer()(TEXTS[2])["input_ids"]
    jobs = [task.prepare(TEXTS[1], task.options(prompt_name="query")), task.prepare(TokenIds(ids), task.options())]
    answers = dict(task.run(jobs))
    assert [job.tokens for job in jobs] == [len(tokenizer()("ask: " + TEXTS[1])["input_ids"]), len(ids)]
    torch.testing.assert_close(answers[0], torch.tensor(EMBEDDINGS["query"][1]))
    torch.testing.assert_close(answers[1], torch.tensor(EMBEDDINGS["none"][2]))
    for wrong in ([2, 56], [-1], [], [1.0]):
        with pytest.raises(tico.InputError, match="oken"):
            task.prepare(TokenIds(wrong), "")


def test_a_file_without_a_task_is_refused():
    with pytest.raises(tico.InputError, match="exported without a task"):
        tico.pipeline(converted(Mlp()), "cpu")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("embed", lambda task: task.update(name="paint"), "task 'paint', which this release lacks"),
        ("embed", lambda task: task.update(name="rerank"), "more than one score"),
        ("embed", lambda task: task.update(default_prompt="x"), "default prompt"),
        ("embed", lambda task: task.update(prompts={"a": 1}), "prompts"),
        ("embed", lambda task: task.pop("text"), "how to read a text"),
        ("embed", lambda task: task["text"].update(max_tokens=1), "max_tokens"),
        ("embed", lambda task: task["text"].update(max_tokens=10**30), "max_tokens"),
        ("embed", lambda task: task["text"].update(pad_token=56), "pad_token"),
        ("embed", lambda task: task["text"].update(cut="middle"), "cut"),
        ("rerank", lambda task: task.update(activation="eval"), "activation"),
        ("classify_texts", lambda task: task["labels"].pop(), "one label for each"),
        ("classify_texts", lambda task: task.update(image={"processor": "ViT", "options": {}}), "not take images"),
        ("classify_images", lambda task: task["image"].update(processor="OneFormer"), "processor is unknown"),
        ("classify_images", lambda task: task["image"]["options"].update(auto_map={}), "option 'auto_map'"),
        ("classify_images", lambda task: task["image"]["options"].update(size={"shortest_edge": 10**6}), "range"),
        ("classify_images", lambda task: task["image"]["options"].update(size={"shortest_edge": 24}), "becomes"),
        ("classify_images", lambda task: task["image"]["options"].update(image_mean="red"), "processor fails"),
    ],
)
def test_damaged_settings_are_refused_on_opening(tmp_path, monkeypatch, name, change, message):
    monkeypatch.setattr("tico.circle.writing.container._require_readable", lambda *_: None)
    model = open_model(stored(name)[0])
    change(model.settings["task"])
    tico.CircleModel(model).save(tmp_path / "m.circle")
    with pytest.raises(tico.FileFormatError, match=message):
        tico.pipeline(tmp_path / "m.circle", "cpu")


def test_a_file_with_a_task_has_version_2():
    assert Parts(EMBED.read_bytes()).notes["format"] == 2


@pytest.mark.parametrize("on_chip", [False, True])
def test_every_input_is_in_one_batch_of_a_known_shape(on_chip):
    chance = random.Random(0)
    for _ in range(100):
        most, may_pad = chance.randint(3, 3000), chance.random() < 0.8
        buckets = for_texts(most, may_pad, on_chip)
        lengths = [chance.randint(1, chance.choice([3, most])) for _ in range(chance.randint(0, 150))]
        batches = list(buckets.batches(lengths))
        assert sorted(place for batch in batches for place in batch.places) == list(range(len(lengths)))
        for places, rows, length in batches:
            assert len(places) <= rows < 4 * len(places) and max(lengths[place] for place in places) <= length
            assert (rows, length) in buckets.shapes() if may_pad else {lengths[at] for at in places} == {length}
    assert len(for_texts(256, True, True).shapes()) == 11 and for_images(True).shapes() == [(1, 0), (8, 0)]


def _mixed_calls(run, count):
    chance = random.Random(0)
    while count > 0:
        size = chance.choice([1, 2, 3, 9, 40])
        run(["a" * chance.randint(1, MAX_TOKENS) for _ in range(size)])
        count -= size


def test_no_bucket_is_prepared_twice(monkeypatch):
    monkeypatch.setattr("tico.runtime.loaded._CACHED_SHAPES", 2)
    with tico.pipeline(stored("classify_texts")[0], "cpu", warm_up=True) as run:
        monkeypatch.setattr(LoadedModel, "_prepare", lambda *_: pytest.fail("a shape was prepared after warming up"))
        _mixed_calls(run, 300)


@pytest.mark.ttnn
def test_on_the_mock_mixed_lengths_add_no_program():
    from tico.devices.ttnn.chips.mock import open_mock

    with closing(open_mock()) as mock, tico.pipeline(EMBED, "mock", fallback=False) as run:
        programs = mock.cached_programs()
        _mixed_calls(run, 300)
        assert mock.cached_programs() == programs > 0 and run.report()["host_ops"] == []
        assert run(TEXTS).shape == (4, 16)
