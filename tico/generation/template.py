"""A chat template comes from the file, so it is rendered in a process of its own, under limits."""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.generation import template_process
from tico.generation.settings import Settings

_CPU_SECONDS, _SECONDS = 3, 30
_MEMORY_BYTES, _CHARACTERS = 256 << 20, 1 << 20
"""The limits, to which an allowance for the messages' own length is added."""
_WAY_OUT = "give plain text with chat=False (--no-chat, or a server's /v1/completions)"
_MOST_IDLE = 8


def _plain(item: Any) -> Any:
    return dict(item) if isinstance(item, Mapping) else list(item) if isinstance(item, Sequence) else str(item)


def _folders() -> list[str]:
    """Where Jinja is. The process skips `site`, which is slow."""
    specs = map(find_spec, ("jinja2", "markupsafe"))
    return [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]


class _Renderer:
    """A process for one template, used by one thread at a time. Starting it costs hundreds of renderings."""

    def __init__(self, source: str) -> None:
        self.source = source
        command, pipe = [sys.executable, "-I", "-S", template_process.__file__, *_folders()], subprocess.PIPE
        # In a session of its own, Ctrl-C does not reach it. It ends when its input does.
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        process, watchdog = self._process, threading.Timer(_SECONDS, self._process.kill)
        watchdog.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request).encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            watchdog.cancel()
        if line.endswith(b"\n"):
            return json.loads(line)
        complaint = process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        limits = f"{_CPU_SECONDS} seconds of computing, {_SECONDS} of waiting and {request['memory'] >> 20} MiB"
        return {
            "failed": complaint if process.wait() > 0 and complaint else f"it was stopped at its limits of {limits}"
        }

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


class _Renderers:
    """Keeps the idle ones, the latest last."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: list[_Renderer] = []
        self._lock = threading.Lock()

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        try:
            renderer = self._take(request["source"])
        except (OSError, TypeError) as error:
            return {"failed": f"no Python process starts for it ({error})"}
        try:
            answer = renderer.ask(request)
        except BaseException:  # its answer would go to the next caller
            renderer.close()
            raise
        with self._lock:
            self._idle.append(renderer)
        self.trim(_MOST_IDLE)
        return answer

    def trim(self, most: int = 0) -> None:
        with self._lock:
            while len(self._idle) > most:
                self._idle.pop(0).close()

    def _take(self, source: str) -> _Renderer:
        with self._lock:
            for renderer in [one for one in reversed(self._idle) if one.source == source]:
                self._idle.remove(renderer)
                if renderer.is_alive:
                    return renderer
                renderer.close()
        return _Renderer(source)


_renderers = _Renderers()
atexit.register(_renderers.trim)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renderers.forget)


def rendered(settings: Settings, messages: Any, more: Mapping[str, Any]) -> str:
    """`more` has other variables of the template."""
    if settings.chat_template is None:
        raise InputError("The model has no chat template. Give the prompt as plain text.")
    try:
        text = json.dumps({**more, "messages": messages}, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The messages are no plain data ({error}). Use strings, numbers, lists and dicts.") from error
    variables = {"add_generation_prompt": True, "tools": None, "documents": None} | json.loads(text)
    limits = {"seconds": _CPU_SECONDS, "memory": _MEMORY_BYTES + 64 * len(text), "length": _CHARACTERS + 4 * len(text)}
    template = {"source": settings.chat_template, "variables": settings.special_tokens | variables}
    answer = _renderers.ask(template | limits)
    if "malformed" in answer:
        raise FileFormatError(
            f"The file's chat template is malformed: {answer['malformed']}. To do without, {_WAY_OUT}."
        )
    if "failed" in answer:
        raise InputError(f"The model's chat template failed: {answer['failed']}. Change the messages, or {_WAY_OUT}.")
    return answer["text"]
