"""/v1/embeddings, /v1/rerank and /v1/classify."""

import base64
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BeforeValidator, Field
from torch import Tensor

from tico.errors import InputError, TicoError
from tico.serving.bodies import Count, ForModel, Inputs
from tico.serving.errors import blaming, refusal
from tico.serving.routes.models import admitted
from tico.serving.served import ServedTask
from tico.tasks.media.texts import TokenIds
from tico.tasks.task import Job

router = APIRouter()

_DATA_URL = re.compile(r"data:[^,]*;base64,")


class _ForTexts(ForModel):
    truncate: bool = False
    """A response has no place for a warning, so a text that is too long is cut only if this asks for it."""


class EmbeddingsBody(_ForTexts):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None


def _text_of(document: Any) -> Any:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


class RerankBody(_ForTexts):
    """As Cohere's and Jina's APIs have it, since OpenAI's has none."""

    unsupported = {"max_tokens_per_doc": (), "max_chunks_per_doc": (), "rank_fields": (["text"],)}

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(min_length=1, fail_fast=True)
    top_n: Count | None = None
    return_documents: bool = False


class ClassifyBody(_ForTexts):
    input: Inputs
    top_k: Count | None = None


async def _answered(
    model: ServedTask, body: _ForTexts, param: str, items: Sequence[Any], job_of: Callable[[Any], Job]
) -> tuple[list[Any], dict[str, Any]]:
    """The answers, and the rest of the response. One input that is at fault refuses the request."""
    if len(items) > model.work.window:
        raise refusal(param, f"It has {len(items)} inputs, and a request may have {model.work.window}. Split it.")

    def checked(place: int) -> Job:
        with blaming(name := f"{param}[{place}]"):
            job = job_of(items[place])
        if job.warning and model.work.takes_text and not body.truncate:
            why = f"It is longer than the {job.tokens} tokens that the model takes."
            raise refusal(name, f'{why} Shorten it, or send "truncate": true.', "context_length_exceeded")
        return job

    jobs = await model.prepared(lambda: list(map(checked, range(len(items)))))
    answers, tokens = await model.answers(jobs), sum(job.tokens for job in jobs)
    for place, answer in enumerate(answers):
        if isinstance(answer, TicoError):
            with blaming(f"{param}[{place}]"):
                raise answer
    return answers, {"model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _text(item: str | list[int]) -> str | TokenIds:
    return item if isinstance(item, str) else TokenIds(item)


def _image(item: str | list[int]) -> bytes:
    """Always bytes: to the task, a string would name a file on this machine."""
    if not isinstance(item, str) or not (start := _DATA_URL.match(item)):
        raise InputError("Give the image itself, as data:image/jpeg;base64,... The server opens no file and no URL.")
    try:
        return base64.b64decode(item[start.end() :])
    except ValueError as error:
        raise InputError(f"It is not valid base64: {error}.") from error


@router.post("/v1/embeddings")
async def embeddings(http: Request, body: EmbeddingsBody) -> Response:
    model = admitted(http, body.model, "embed")
    task = model.work
    if body.dimensions not in (None, task.width):
        raise refusal("dimensions", f"{model.name} gives {task.width}, and no other number.", "unsupported_value")
    if body.prompt_name is not None and not all(isinstance(item, str) for item in body.input):
        raise refusal("prompt_name", "A prompt goes before a text, and the input has token ids.")
    with blaming("prompt_name"):
        options = task.options(prompt_name=body.prompt_name)
    vectors, rest = await _answered(model, body, "input", body.input, lambda item: task.prepare(_text(item), options))

    def encoded(vector: Tensor) -> Any:
        if body.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()

    def response() -> Response:
        data = [{"object": "embedding", "index": at, "embedding": encoded(one)} for at, one in enumerate(vectors)]
        return JSONResponse({"object": "list", "data": data, **rest})

    return await model.prepared(response)


@router.post("/v1/rerank")
async def rerank(http: Request, body: RerankBody) -> Response:
    model = admitted(http, body.model, "rerank")
    pairs = [(body.query, document) for document in body.documents]
    scores, rest = await _answered(model, body, "documents", pairs, lambda pair: model.work.prepare(pair, None))
    results = [
        {"index": place, "relevance_score": float(scores[place])}
        | ({"document": {"text": body.documents[place]}} if body.return_documents else {})
        for place in model.work.shown(scores)[: body.top_n]
    ]
    return JSONResponse({"results": results, **rest})


@router.post("/v1/classify")
async def classify(http: Request, body: ClassifyBody) -> Response:
    model = admitted(http, body.model, "classify")
    task = model.work
    options, read = (
        task.options(**body.model_dump(include={"top_k"}, exclude_none=True)),
        _text if task.takes_text else _image,
    )
    labels, rest = await _answered(model, body, "input", body.input, lambda item: task.prepare(read(item), options))
    return JSONResponse(
        {"object": "list", "data": [{"index": at, "labels": one} for at, one in enumerate(labels)], **rest}
    )
