"""`--mesh` and `--parallel`. A process has one kind of mock, so all that needs two chips runs in one child."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import tico
from tests.lowering.mesh.models import Block, convnet, mlp
from tico_cli import main

CHILD = """
import json, sys
from click.testing import CliRunner
from tico_cli import main

results = [CliRunner().invoke(main, command) for command in json.loads(sys.argv[1])]
print(json.dumps([(result.exit_code, result.output) for result in results]))
"""


def tt_export(*words):
    result = CliRunner().invoke(main, words)
    return result.exit_code, result.output


def test_run_and_inspect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, x = mlp(), torch.randn(3, 32)
    tico.convert(module, (x,)).save("m.circle")
    np.save("x.npy", x.numpy())
    for parallel, holds in [("data", "float32[2, 32]"), ("tensor", "ttnn.all_reduce(")]:
        mesh = "--mesh", "1x2", "--parallel", parallel
        assert tt_export("run", "m.circle", "x.npy", "-o", "y.npy", "--device", "emulator", *mesh)[0] == 0
        torch.testing.assert_close(torch.from_numpy(np.load("y.npy")), module(x), rtol=0.02, atol=0.02)
        assert holds in tt_export("inspect", "m.circle", "--program", *mesh)[1]
    status, text = tt_export("run", "m.circle", "x.npy", "--mesh", "two")
    assert status == 2 and "as 1x2" in text


@pytest.mark.ttnn
def test_the_real_ttnn_accepts_both_on_two_chips(tmp_path):
    block = Block().eval()
    tico.convert(block, block.get_example_inputs()).save(tmp_path / "block.circle")
    tico.convert(convnet(), (torch.randn(3, 3, 16, 16),)).save(tmp_path / "conv.circle")
    commands = [
        "check conv.circle --json --mesh 1x2",
        "check block.circle --json --mesh 1x2 --parallel tensor",
        "check block.circle --mesh 1x2 --html page.html",
        "check block.circle",
    ]
    command = [sys.executable, "-c", CHILD, json.dumps([text.split() for text in commands])]
    child = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    statuses, texts = zip(*json.loads(child.stdout.splitlines()[-1]))
    assert statuses == (0, 0, 0, 1), texts
    data, tensor = (json.JSONDecoder().raw_decode(text, text.index("{"))[0] for text in texts[:2])
    assert (data["rows_per_chip"], data["host_ops"], tensor["all_reduces"], tensor["host_ops"]) == (2, [], 2, [])
    assert data["launches"] > 0 and tensor["launches"] > 0
    assert "1x2 chips, data parallel" in texts[2] and (tmp_path / "page.html").exists()
    assert "in another process" in texts[3]
