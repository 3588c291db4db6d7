"""Every error as a response in OpenAI's form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tico.errors import InputError, TicoError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000


class ApiError(TicoError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        param = self.param and quotable(self.param)
        return {"error": {"message": quotable(str(self)), "type": kind, "param": param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def quotable(text: str) -> str:
    """It may hold the client's own words, of any length and with lone surrogates."""
    return text[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


def refusal(param: str, why: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {why}", param, code)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise refusal(param, str(error)) from error


def api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return _invalid(error.errors()[0])
    if isinstance(error, HTTPException):
        advice = " /openapi.json lists the routes and their bodies."
        return ApiError(error.status_code, f"{error.detail.rstrip('.')}.{advice}")
    return ApiError(500, str(error) if isinstance(error, TicoError) else f"{type(error).__name__}: {error}")


def _invalid(fault: Mapping[str, Any]) -> ApiError:
    """From one of pydantic's errors. Those of `Body` name the parameter in their context."""
    context = fault.get("ctx", {})
    if fault["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {context['error']}, at character {fault['loc'][-1]}.")
    path = [*fault["loc"][1:], *([context["param"]] if "param" in context else [])]
    if not path:
        return ApiError(400, "Send a JSON object as the body, with the header Content-Type: application/json.")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    why = str(context.get("error", fault["msg"])).rstrip(".")
    return refusal(param, f"{why}.", fault["type"] if "param" in context else None)
