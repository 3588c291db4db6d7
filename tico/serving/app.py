"""The ASGI application."""

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tico._version import __version__
from tico.errors import TicoError
from tico.serving.errors import api_error
from tico.serving.gate import Gate
from tico.serving.metrics import Metrics
from tico.serving.routes import audio, completions, models, one_pass
from tico.serving.served import Served


async def _error_response(http: Request, error: Exception) -> Response:
    return api_error(error).response()


def application(
    served: Sequence[Served],
    api_key: str | None = None,
    max_body_bytes: int | None = None,
    owned: ExitStack | None = None,
) -> Gate:
    """`owned` is closed when the application's host stops."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with owned or ExitStack():
            yield

    # FastAPI's pages of documentation would load scripts from another host.
    app = FastAPI(title="tt-export", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan)
    app.state.models, app.state.metrics = {model.name: model for model in served}, Metrics(served)
    for routes in (completions, one_pass, audio, models):
        app.include_router(routes.router)
    for kind in (TicoError, RequestValidationError, HTTPException, Exception):  # only the last is also logged
        app.add_exception_handler(kind, _error_response)
    return Gate(app, api_key, max_body_bytes, app.state.metrics.record)
