"""Which models there are, how they fare, and which of them a request is for."""

from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tico.serving.errors import ApiError, api_error, refusal
from tico.serving.served import Served, ServedEngine

router = APIRouter()


def _named(http: Request, name: str) -> Served:
    models = http.app.state.models
    if name not in models:
        why = f"There is no model {name!r:.100}. This server has: {', '.join(models)}."
        raise ApiError(404, why, "model", "model_not_found")
    return models[name]


def admitted(http: Request, name: str | None, task: str) -> Any:
    """The model that is to answer, in whose queue the request now has a place."""
    fitting = {key: model for key, model in http.app.state.models.items() if model.task == task}
    choices = f"Name one of: {', '.join(fitting)}." if fitting else f"No file here was exported with --task {task}."
    if name is None and len(fitting) != 1:
        raise refusal("model", f"It is missing. {choices}")
    model = next(iter(fitting.values())) if name is None else _named(http, name)
    if model.task != task:
        raise refusal("model", f"{name} has the task {model.task}, and this route is for {task}. {choices}")
    model.admit(http.state.ending)
    return model


def _described(model: Served) -> dict[str, Any]:
    own = {"task": model.task, "device": model.device}
    room = {"max_model_len": model.requests.longest} if isinstance(model, ServedEngine) else {}
    return {"id": model.name, "object": "model", "created": model.created, "owned_by": "tt-export", **own, **room}


@router.get("/v1/models")
async def models(http: Request) -> Response:
    return JSONResponse({"object": "list", "data": list(map(_described, http.app.state.models.values()))})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    return JSONResponse(_described(_named(http, name)))


@router.get("/health")
async def health(http: Request) -> Response:
    """It needs no key, but only a client with the key learns what has failed."""
    failures = {name: model.failure for name, model in http.app.state.models.items()}
    errors = {name: str(api_error(failure)) for name, failure in failures.items() if failure is not None}
    if not errors:
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "failing", **({"errors": errors} if http.state.has_key else {})}, 503)


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(generate_latest(http.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
