"""The stored files with a task, and what sentence-transformers or transformers answers for tiny's inputs."""

import json

from tests.support import ROOT


def stored(name):
    path = ROOT / f"tests/stored/v2/tasks/{name}.circle"
    return path, json.loads(path.with_suffix(".json").read_text())


def assert_labels(actual, expected, within=1e-5):
    assert [one["label"] for one in actual] == [one["label"] for one in expected]
    assert max(abs(a["score"] - b["score"]) for a, b in zip(actual, expected)) <= within
