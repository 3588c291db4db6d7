"""The cost model, against times that Tenstorrent published, and against what must hold of any estimate."""

import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

import tico
from tests.program.witness.test_witnesses import ROWS
from tests.support import ROOT, Function
from tico.program.calls import FUNCTIONS
from tico.program.cost.estimate import costliest, estimate
from tico.program.cost.launches import PRICES
from tico.program.cost.roofline import roofline
from tico.program.target import N150, P150


def estimated(module, *args, **options):
    with tico.load(tico.convert(module.eval(), args), "emulator", fallback=False, **options) as session:
        return session.report()["estimate"]


@pytest.mark.parametrize("target", [N150, P150], ids=lambda target: target.board)
def test_every_call_has_a_price_that_its_arithmetic_allows(target):
    assert {function.priced_as for function in FUNCTIONS.values()} == set(PRICES)
    for row in ROWS:
        program = row.build()[0]
        found = estimate(program, target)
        assert roofline(program, target)["compute_seconds"] <= found["seconds"] < 1, row.function
        assert [call["function"] for call in found["calls"]] == [call.function for call in program.calls]


def test_the_report_has_a_range_and_a_row_for_each_call():
    found = estimated(nn.Sequential(nn.Linear(256, 256), nn.Softmax(-1)), torch.ones(64, 256), arch="blackhole")
    assert 0 < found["low"] < found["seconds"] < found["high"] and found["card"] == "Blackhole p150"
    assert [row["function"] for row in found["calls"]] == ["ttnn.linear", "ttnn.softmax"]
    assert math.fsum(row["seconds"] for row in found["calls"]) == found["seconds"]
    assert "linear.py:" in found["calls"][0]["source"]


def test_a_batch_that_is_not_folded_reads_the_weights_for_each_item():
    """tt-metal's notes on Llama 3.1 8B give 5.1 ms on an n150 for this product."""
    found = estimated(nn.Linear(4096, 4096, bias=False), torch.ones(32, 32, 4096), optimize=False)
    assert found["low"] < 5.1e-3 < found["high"] and found["calls"][0]["bound"] == "DRAM"


def test_a_large_product_is_limited_by_the_matrix_engine():
    a = torch.ones(4096, 4096)
    (row,) = estimated(Function(torch.matmul), a, a.clone())["calls"]
    assert row["bound"] == "matrix engine" and 2.0e-3 < row["seconds"] < 2.8e-3  # published for HiFi2 and HiFi4


def test_calls_of_one_line_are_summed_and_the_costliest_come_first():
    module = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.Softmax(-1))))
    first, second = costliest(estimated(module, torch.ones(2048, 1024)))
    assert (first["function"], first["count"], second["count"]) == ("ttnn.linear", 3, 3)
    assert first["seconds"] > second["seconds"]


def test_the_benchmark_weighs_a_profile_by_its_repeats(tmp_path):
    """The times are those of tt-metal's report on matrix products, the second made ten times as long."""

    def row(size, microseconds, repeats):
        shape = [1, 1, size, size]
        x = {"shape": shape, "logical": shape, "dtype": "BFLOAT16", "layout": "TILE", "memory": "DRAM_INTERLEAVED"}
        call = {"op": "Matmul", "family": "matmul", "inputs": [x, x], "outputs": [x], "attributes": {}}
        setting = {"source": "mine", "arch": "wormhole_b0", "fidelity": "HiFi2", "cores": 64}
        return json.dumps(call | setting | {"ns": microseconds * 1e3, "repeats": repeats})

    (tmp_path / "rows.jsonl").write_text(f"{row(2048, 303, 10_000)}\n{row(4096, 20_480, 1)}\n")
    command = [sys.executable, "-m", "benchmarks.cost", tmp_path / "rows.jsonl", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=ROOT))["total"] == pytest.approx(1, abs=0.25)
