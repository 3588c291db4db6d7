"""Opening the files and the port, and serving until a signal comes."""

import ipaddress
import signal
import socket
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import uvicorn

from tico.errors import InputError, TicoWarning
from tico.generation.engine.engine import Engine
from tico.runtime.choice import choose_device
from tico.runtime.circle_model import CircleModel, open_model
from tico.serving.app import application
from tico.serving.gate import check_key
from tico.serving.served import Served, ServedEngine, ServedTask
from tico.support.terminal import doing, printable, progress
from tico.tasks.pipeline import pipeline
from tico.tasks.registry import task_class_of

_IDLE_SECONDS = 75
"""Longer than clients and load balancers keep a connection, or they would send into one that is being closed."""


@contextmanager
def opened(
    files: Sequence[Any],
    names: Sequence[str] = (),
    device: str = "auto",
    max_requests: int = 256,
    max_sequences: int = 32,
    cache_tokens: int | None = None,
    **options: Any,
) -> Iterator[list[Served]]:
    """`options` are those of `tico.load`. All files are read before any is loaded, which may take minutes."""
    names = names or [Path(file).stem for file in files]
    if len(names) != len(files) or len(set(names)) < len(names) or not all(map(str.isprintable, names)):
        raise InputError(f"Each file needs a name of its own, and they are {list(names)}. Give one --name for each.")
    models = [CircleModel(open_model(file)) for file in files]
    tasks = []
    for name, model in zip(names, models):
        try:
            tasks.append(task_class_of(open_model(model)).name)
        except InputError as error:
            raise InputError(f"Cannot serve {name}. {error}") from error
    device = choose_device(device)
    options = {key: option for key, option in options.items() if option is not None}
    if options.get("mesh", (1, 1)) != (1, 1):
        options["parallel"] = "tensor"
    with ExitStack() as stack:
        served: list[Served] = []
        for name, model, task in zip(names, models, tasks):
            doing(f"Loading {name}")
            if task == "generate":
                engine = Engine(model, device, max_sequences, cache_tokens, **options)
                served.append(ServedEngine(name, engine, max_requests))
            else:
                served.append(ServedTask(name, pipeline(model, device, **options), max_requests))
            stack.enter_context(closing(served[-1]))
        yield served


def listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host} at port {port}: {error}. Give another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the one before it
    return listener


def server_for(app: Any, logs_requests: bool = False) -> uvicorn.Server:
    level = "info" if logs_requests else "warning"
    return uvicorn.Server(uvicorn.Config(app, ws="none", log_level=level, timeout_keep_alive=_IDLE_SECONDS))


def serve(
    files: Sequence[str],
    host: str,
    port: int,
    api_key: str | None,
    max_body_bytes: int | None,
    logs_requests: bool,
    **options: Any,
) -> None:
    """`options` are those of `opened`. The port is taken first, so that a busy one is reported at once."""
    check_key(api_key)
    with ExitStack() as stack:
        listener = stack.enter_context(listening(host, port))
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            advice = "Give --api-key, or set TT_EXPORT_API_KEY."
            warnings.warn(f"Anyone who reaches {address} can use the server. {advice}", TicoWarning, stacklevel=2)
        with progress("Loading"):
            served = stack.enter_context(opened(files, **options))
        server = server_for(application(served, api_key, max_body_bytes), logs_requests)
        # uvicorn finishes the requests and then raises the signal again, which must not end us with the device open.
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        stack.callback(signal.signal, signal.SIGTERM, before)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        listing = ", ".join(f"{model.name} ({model.task})" for model in served)
        print(printable(f"Serving {listing} on {served[0].device} at {url}"), file=sys.stderr, flush=True)
        server.run([listener])
