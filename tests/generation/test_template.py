"""The processes that render chat templates are kept, and each rendering has its own limits."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tico.errors import InputError
from tico.generation import template
from tico.generation.settings import Settings

_SOURCE = (
    "{% if messages == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    "{% elif messages == 'grow' %}{{ messages * 10**9 }}{% endif %}<{{ messages }}{{ more }}>"
)


def render(said, **more):
    return template.rendered(Settings(1, [], _SOURCE, {}), said, more)


def test_a_process_serves_many_renderings_and_is_replaced_if_it_is_stopped(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **options: started.append(1) or start(*args, **options))
    monkeypatch.setattr(template, "_CPU_SECONDS", 0.2)
    template._renderers.trim()
    assert [render("a\n", more="é"), render("b")] == ["<a\né>", "<b>"]
    with pytest.raises(InputError, match="memory"):
        render("grow")
    assert render("c") == "<c>" and len(started) == 1
    with pytest.raises(InputError, match="stopped at its limits"):
        render("loop")
    assert render("d") == "<d>" and len(started) == 2
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(render, range(100))) == [f"<{number}>" for number in range(100)]
