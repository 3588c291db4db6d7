"""Run as a script: render a chat template, under limits on time and memory. A line of JSON answers each that comes.

Jinja's sandbox keeps a template away from Python and files, but `"x" * 10**12` is a single step to it. Only a process
of its own bounds every such step. It imports nothing of ours, to start quickly.
"""

import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NoReturn

# transformers' own tag, which marks the assistant's words for training and prints them unchanged.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_LONGEST_MESSAGE = 500


@contextmanager
def _limited(seconds: int, memory: int) -> Iterator[None]:
    """Each rendering gets its own allowance. The timer's signal ends the process, even inside one long step."""
    if sys.platform == "win32":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory, before[1]))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    item: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    """Replaces Jinja's own filter, which escapes for HTML."""
    return json.dumps(item, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(layout: str) -> str:
    from datetime import datetime

    return datetime.now().strftime(layout)


@cache
def _compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    return sandbox.from_string(_GENERATION_TAG.sub(lambda t: t[1] + ("endif" if t[2] else "if true") + t[3], source))


def _answer(request: dict[str, Any]) -> dict[str, str]:
    from jinja2 import TemplateSyntaxError

    try:
        with _limited(request["seconds"], request["memory"]):
            text = _compiled(request["source"]).render(request["variables"])
    except TemplateSyntaxError as error:
        return {"malformed": str(error)[:_LONGEST_MESSAGE]}
    except MemoryError:
        return {"failed": f"it needs more than {request['memory'] >> 20} MiB of memory"}
    except Exception as error:
        return {"failed": str(error)[:_LONGEST_MESSAGE]}
    return {"text": text} if len(text) <= request["length"] else {"failed": f"it makes {len(text)} characters"}


if __name__ == "__main__":
    sys.path += sys.argv[1:]
    for line in sys.stdin:
        print(json.dumps(_answer(json.loads(line))), flush=True)
