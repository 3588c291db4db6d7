"""The server as an application for another host, such as Ray Serve. It can be imported without the extra `[serve]`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from tico.errors import InputError

_PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")


def require_packages() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f'The server needs {", ".join(missing)}. In the checkout, run: pip install ".[serve]"')


def asgi_app(
    *files: str | os.PathLike[str],
    names: Sequence[str] = (),
    api_key: str | None = None,
    max_body_bytes: int | None = None,
    **options: Any,
) -> Any:
    """What `tt-export serve` runs, as an ASGI application. The files are loaded now, and closed when its host stops.

    `options` are `max_requests`, `max_sequences`, `cache_tokens` and those of `tico.load`.
    """
    require_packages()
    from tico.serving.app import application
    from tico.serving.gate import check_key
    from tico.serving.server import opened

    if not files or not all(isinstance(file, (str, os.PathLike)) for file in files):
        raise InputError(
            'Give the path of each file as an argument, as in tico.asgi_app("chat.circle", "embed.circle").'
        )
    check_key(api_key)
    with ExitStack() as stack:
        served = stack.enter_context(opened(files, [names] if isinstance(names, str) else names, **options))
        return application(served, api_key, max_body_bytes, stack.pop_all())
