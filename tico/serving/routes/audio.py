"""/v1/audio/transcriptions and /v1/audio/translations."""

import html
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field, ValidationError
from starlette.datastructures import UploadFile

from tico.errors import TicoError
from tico.serving.bodies import ForModel
from tico.serving.errors import blaming, refusal
from tico.serving.routes.models import admitted

router = APIRouter()

_MOST_FIELDS = 64
_TIMED = ("verbose_json", "srt", "vtt")


class RecordingBody(ForModel):
    """The fields of a form, which are all text. Decoding is greedy."""

    unsupported = {
        "temperature": ("0", "0.0"),
        "prompt": ("",),
        "stream": ("false", "False"),
        "chunking_strategy": ("auto",),
        **dict.fromkeys(("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()),
    }

    file: bytes
    language: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([], fail_fast=True)


async def _body(http: Request) -> RecordingBody:
    """A list comes as `name[]`, once for each item, and a table as `name[key]`."""
    given: dict[str, Any] = {}
    async with http.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        for key, item in form.multi_items():
            name, bracket, _ = key.partition("[")
            content = await item.read() if isinstance(item, UploadFile) else item
            if name in given and not (bracket and isinstance(given[name], list)):
                raise refusal(name, "It is given twice.")
            given[name] = [*given.get(name, ()), content] if bracket else content
    if not isinstance(given.get("file"), bytes):
        raise refusal(
            "file", "Upload the recording itself, as multipart/form-data. The server opens no file and no URL."
        )
    try:
        return RecordingBody.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError([{**one, "loc": ("body", *one["loc"])} for one in error.errors()]) from error


def _cues(answer: dict[str, Any], point: str, escape: Callable[[str], str]) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return "".join(
        f"{number}\n{clock(one['start'])} --> {clock(one['end'])}\n{escape(' '.join(one['text'].split()))}\n\n"
        for number, one in enumerate(answer["segments"], 1)
    )


def _response(answer: dict[str, Any], form: str, task: str) -> Response:
    usage = {"usage": {"type": "duration", "seconds": answer["duration"]}}
    if form == "json":
        return JSONResponse({"text": answer["text"], **usage})
    if form == "verbose_json":
        segments = [{"id": place, **one} for place, one in enumerate(answer["segments"])]
        return JSONResponse({"task": task, **answer, "segments": segments, **usage})
    if form == "vtt":
        return PlainTextResponse("WEBVTT\n\n" + _cues(answer, ".", partial(html.escape, quote=False)))
    return PlainTextResponse(_cues(answer, ",", str) if form == "srt" else answer["text"] + "\n")


async def _heard(http: Request, task: str) -> Response:
    body = await _body(http)
    if body.timestamp_granularities and body.response_format != "verbose_json":
        raise refusal("timestamp_granularities", "It needs the response_format verbose_json.")
    model = admitted(http, body.model, "transcribe")
    with blaming("model"):
        model.work.options(translate=task == "translate")
    with blaming("language"):
        asked = {"translate": task == "translate", "timestamps": body.response_format in _TIMED}
        options = model.work.options(language=body.language or None, **asked)
    async with model.decoded:
        with blaming("file"):
            job = await model.prepared(lambda: model.work.prepare(body.file, options))
        (answer,) = await model.answers([job])
    if isinstance(answer, TicoError):
        raise answer
    return _response(answer, body.response_format, task)


@router.post("/v1/audio/transcriptions")
async def transcriptions(http: Request) -> Response:
    return await _heard(http, "transcribe")


@router.post("/v1/audio/translations")
async def translations(http: Request) -> Response:
    return await _heard(http, "translate")
