"""Embeddings, ranks and labels, against what sentence-transformers and transformers gave for the stored files."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.serving.running import held, running, wait_until
from tests.tasks import tiny
from tests.tasks.stored import assert_labels, stored
from tico.errors import DeviceError

NAMES = ("embed", "rerank", "classify_texts", "classify_images")
VECTORS = stored("embed")[1]


@pytest.fixture(scope="module")
def server():
    with running({name: stored(name)[0] for name in NAMES}) as server:
        yield server


def embed(server, texts, **more):
    return [one.embedding for one in server.client.embeddings.create(model="embed", input=texts, **more).data]


def post(server, route, **body):
    return server.client.post(route, body=body, cast_to=object)


def test_embeddings(server):
    for more in ({}, {"encoding_format": "float", "dimensions": len(VECTORS["default"][0]), "user": "me"}):
        torch.testing.assert_close(embed(server, tiny.TEXTS[:3], **more), VECTORS["default"][:3], atol=1e-5, rtol=0)
    cut = embed(server, tiny.TEXTS, extra_body={"truncate": True, "prompt_name": "query"})
    torch.testing.assert_close(cut, VECTORS["query"], atol=1e-5, rtol=0)
    ids = tiny.tokenizer().encode(tiny.TEXTS[1])
    answer = server.client.embeddings.create(model="embed", input=ids)
    torch.testing.assert_close(answer.data[0].embedding, VECTORS["none"][1], atol=1e-5, rtol=0)
    assert answer.usage.prompt_tokens == len(ids)


def test_reranking(server):
    documents = [{"text": tiny.TEXTS[0]}, *tiny.TEXTS[1:]]
    answer = post(
        server, "/rerank", query=tiny.TEXTS[1], documents=documents, top_n=3, return_documents=True, truncate=True
    )
    best = sorted(enumerate(stored("rerank")[1]), key=lambda pair: -pair[1])[:3]
    assert answer["results"] == [
        {"index": at, "relevance_score": pytest.approx(score, abs=1e-5), "document": {"text": tiny.TEXTS[at]}}
        for at, score in best
    ]


def test_labels_of_texts_and_of_an_image(server):
    answer = post(server, "/classify", model="classify_texts", input=tiny.TEXTS[:3], top_k=2)
    for one, expected in zip(answer["data"], stored("classify_texts")[1][:3], strict=True):
        assert_labels(one["labels"], expected[:2])
    tiny.picture().save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    (one,) = post(server, "/classify", model="classify_images", input=url)["data"]
    assert_labels(one["labels"], stored("classify_images")[1])


def test_an_image_is_never_a_file_or_a_url(server, tmp_path):
    tiny.picture().save(path := tmp_path / "photo.png")
    for given in (str(path), f"http://127.0.0.1:{server.port}/health"):
        with pytest.raises(openai.BadRequestError, match="opens no file and no URL"):
            post(server, "/classify", model="classify_images", input=given)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/embeddings", {"input": tiny.TEXTS}, "input[3]"),
        ("/embeddings", {"input": []}, "input"),
        ("/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/embeddings", {"input": [[4], [4, 99]]}, "input[1]"),
        ("/embeddings", {"input": "a", "dimensions": 3}, "dimensions"),
        ("/embeddings", {"input": "a", "prompt_name": "x"}, "prompt_name"),
        ("/embeddings", {"input": "a", "model": "rerank"}, "model"),
        ("/rerank", {"query": "a", "documents": ["b", 3]}, "documents[1]"),
        ("/classify", {"input": "data:image/png;base64,AAAA", "model": "classify_images"}, "input[0]"),
        ("/completions", {"prompt": "a"}, "model"),
    ],
)
def test_refusals(server, route, body, param):
    with pytest.raises(openai.BadRequestError) as refused:
        post(server, route, **body)
    assert refused.value.param == param


def test_requests_that_wait_share_a_batch_and_one_that_leaves_is_dropped(server):
    model = server.models["embed"]
    with ThreadPoolExecutor(4) as threads:
        with held(model.work, "run") as calls:
            answers = [threads.submit(embed, server, tiny.TEXTS[0])]
            wait_until(lambda: calls)
            answers += [threads.submit(embed, server, text) for text in tiny.TEXTS[:3]]
            leaving = server.send("/v1/embeddings", json.dumps({"input": ["a"] * 500}))
            wait_until(lambda: server.metric("tico_waiting") == 503)
            leaving.close()
            wait_until(lambda: model.open_requests == 4)
            before = model.stats()
        vectors = [answer.result()[0] for answer in answers]
    torch.testing.assert_close(vectors, [VECTORS["default"][at] for at in (0, 0, 1, 2)], atol=1e-5, rtol=0)
    assert [model.stats()[key] - before[key] for key in ("batches", "inputs")] == [2, 4]


def test_a_device_error_fails_its_requests_and_shows_in_health(server, monkeypatch):
    def fail(jobs):
        raise DeviceError("The chip is on fire.")

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="on fire"):
        patch.setattr(server.models["embed"].work, "run", fail)
        embed(server, ["a"] * 100)
    assert server.raw("/health") == (503, '{"status":"failing","errors":{"embed":"The chip is on fire."}}')
    assert len(embed(server, ["a"] * 100)) == 100 and server.raw("/health")[0] == 200
