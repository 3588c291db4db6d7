"""Run as a script: render one chat template, under limits on time and memory. JSON comes in, and JSON goes out.

Jinja's sandbox keeps a template away from Python and files, but `"x" * 10**12` is a single step to it. Only a process
of its own bounds every such step. It imports nothing of ours, to start quickly.
"""

import json
import re
import sys
from contextlib import suppress
from typing import Any, NoReturn

# transformers' own tag, which marks the assistant's words for training and prints them unchanged.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_LONGEST_MESSAGE = 500


def _limit(seconds: int, memory: int) -> None:
    with suppress(ImportError):
        import resource

        for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory)):
            with suppress(ValueError, OSError):  # it is lower already
                resource.setrlimit(kind, (most, most))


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


def _answer(request: dict[str, Any]) -> dict[str, str]:
    sys.path += request["folders"]
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
    _limit(request["seconds"], request["memory"])
    try:
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], request["source"]
        )
        text = sandbox.from_string(source).render(request["variables"])
    except TemplateSyntaxError as error:
        return {"malformed": str(error)[:_LONGEST_MESSAGE]}
    except MemoryError:
        return {"failed": f"it needs more than {request['memory'] >> 20} MiB of memory"}
    except Exception as error:
        return {"failed": str(error)[:_LONGEST_MESSAGE]}
    return {"text": text} if len(text) <= request["length"] else {"failed": f"it makes {len(text)} characters"}


if __name__ == "__main__":
    json.dump(_answer(json.load(sys.stdin)), sys.stdout)
