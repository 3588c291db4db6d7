"""The command that counts operator variations."""

import json
import sys

import pytest

from benchmarks import op_variations


def tensor(*shape, dtype="float32"):
    return {"shape": shape, "dtype": dtype}


ROWS = [
    {"op": "aten.cat.default", "args": [[tensor(2, 3), tensor(2, 5)], 1], "kwargs": {}},
    {"op": "aten.add.Tensor", "args": [tensor(2, dtype="int64"), 2**40], "kwargs": {}},
    {"op": "aten.histc.default", "args": [tensor(4)], "kwargs": {}},
]


@pytest.mark.ttnn
def test_each_row_has_its_own_outcome_and_is_tried_once(tmp_path, monkeypatch, capsys):
    rows, results = tmp_path / "rows.jsonl", tmp_path / "results.jsonl"
    rows.write_text("\n".join(map(json.dumps, ROWS)))
    monkeypatch.setattr(sys, "argv", ["op_variations", str(rows), "--results", str(results)])
    assert op_variations.main() == 1
    assert "1 of 3 rows" in capsys.readouterr().out
    outcomes = {line: outcome for line, (outcome, _) in op_variations.outcomes(results).items()}
    assert outcomes == {1: "accepted", 2: "host", 3: "not exported"}
    before = results.read_text()
    assert op_variations.main() == 1
    assert results.read_text() == before
