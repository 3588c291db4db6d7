"""A chat template comes from the file, so it is rendered in a process of its own, under limits."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tico.errors import FileFormatError, InputError
from tico.generation import template_process
from tico.generation.settings import Settings

_CPU_SECONDS, _SECONDS = 3, 30
_MEMORY_BYTES, _CHARACTERS = 256 << 20, 1 << 20
"""The limits, to which an allowance for the messages' own length is added."""
_WAY_OUT = "give plain text with chat=False (--no-chat)"


def _plain(item: Any) -> Any:
    return dict(item) if isinstance(item, Mapping) else list(item) if isinstance(item, Sequence) else str(item)


def _folders() -> list[str]:
    """Where Jinja is. The process skips `site`, which is slow."""
    specs = map(find_spec, ("jinja2", "markupsafe"))
    return [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]


def _ask(request: dict[str, Any]) -> dict[str, str]:
    command = [sys.executable, "-I", "-S", template_process.__file__]
    try:
        done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return {"failed": f"it did not end in {_SECONDS} seconds"}
    except (OSError, TypeError) as error:
        return {"failed": f"no Python process starts for it ({error})"}
    if done.returncode < 0:
        return {"failed": f"it was stopped at its limits of {_CPU_SECONDS} seconds and {request['memory'] >> 20} MiB"}
    if done.returncode:
        return {"failed": done.stderr.decode(errors="replace").strip().rpartition("\n")[2]}
    return json.loads(done.stdout)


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
    answer = _ask({"folders": _folders(), **template, **limits})
    if "malformed" in answer:
        raise FileFormatError(
            f"The file's chat template is malformed: {answer['malformed']}. To do without, {_WAY_OUT}."
        )
    if "failed" in answer:
        raise InputError(f"The model's chat template failed: {answer['failed']}. Change the messages, or {_WAY_OUT}.")
    return answer["text"]
