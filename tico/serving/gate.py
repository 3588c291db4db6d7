"""What every request passes through: the key, the limit on its size, and the watch for a client that leaves."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tico.errors import InputError
from tico.serving.errors import ApiError

_JSON_BYTES, _RECORDING_BYTES = 4 << 20, 32 << 20
_SILENT_SECONDS = 60
_CLIENT_LEFT = 499
"""As nginx logs it."""


def check_key(api_key: str | None) -> None:
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise InputError("The API key is empty, or a header cannot hold it. Use ASCII letters, digits and punctuation.")


class Gate:
    """ASGI middleware. A route finds an ExitStack in `state.ending`, which is closed however the request ends."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, most_bytes: int | None, record: Callable[[str, int, float], None]
    ) -> None:
        """`record` gets each request's route, status and seconds."""
        self._app, self._key, self._most_bytes, self._record = app, api_key, most_bytes, record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, start, status = Headers(scope=scope), time.monotonic(), _CLIENT_LEFT

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with ExitStack() as ending:
            ending.callback(lambda: self._record(_route(scope), status, time.monotonic() - start))
            state = scope.setdefault("state", {})
            state.update(ending=ending, start=start, has_key=self._has_key(headers))
            try:
                if not state["has_key"] and scope["path"] != "/health":
                    advice = "Send the server's key in the header Authorization: Bearer KEY."
                    raise ApiError(401, f"The API key is missing or wrong. {advice}", code="invalid_api_key")
                body = await self._body(scope["path"], headers, receive)
            except ApiError as error:
                return await error.response()(scope, receive, noting)
            if body is not None:
                await self._until_the_client_leaves(scope, body, receive, noting)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._key is None:
            return True
        return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode("latin-1"), self._key.encode())

    async def _body(self, path: str, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has left. One that announces too much is refused before it sends any."""
        most = self._most_bytes or (_RECORDING_BYTES if path.startswith("/v1/audio/") else _JSON_BYTES)
        body, announced = bytearray(), int(headers.get("content-length", 0))
        while announced <= most:
            try:
                message = await asyncio.wait_for(receive(), _SILENT_SECONDS)
            except asyncio.TimeoutError:
                raise ApiError(408, f"Nothing more of the body came for {_SILENT_SECONDS} seconds.") from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if len(body) > most:
                break
            if not message.get("more_body"):
                return bytes(body)
        advice = "Send less at once, or start the server with a larger --max-body-bytes."
        raise ApiError(413, f"The body has more than {most:,} bytes. {advice}", code="request_too_large")

    async def _until_the_client_leaves(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        is_answered = False

        async def noting(message: Message) -> None:
            nonlocal is_answered
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        answering, leaving = (
            asyncio.ensure_future(self._app(scope, unread.get, noting)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if is_answered or answering.done():  # ASGI reports a disconnect after each whole response too
                await answering
        finally:
            answering.cancel()
            leaving.cancel()


def _route(scope: Scope) -> str:
    """Never the client's own path, of which there could be any number."""
    return getattr(scope.get("route"), "path", "other")
