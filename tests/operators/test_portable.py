"""Files run on LiteRT in the types and ranks that its builtins lack."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.litert import LiteRtRefused, run_on_litert
from tests.operators.judges import Calls, check


def arithmetic(a, b):
    divisions = [torch.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")]
    comparisons = [a == b, a != b, a < b, a >= b]
    return a + b, a - b, a * b, -a, a.abs(), a.sign(), a % b, a.argmax(0), a.argmin(1), divisions, comparisons


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_arithmetic(dtype, tmp_path):
    a, b = torch.randint(-127, 127, (4, 6)), torch.randint(1, 127, (6,)) * torch.tensor([1, -1] * 3)
    check(lambda a, b: (arithmetic(a, b), a @ a.T), (a.to(dtype), b.to(dtype)), tmp_path / "m.circle", tolerance=0)


def test_int64_division_is_exact_at_every_size(tmp_path):
    edges = [2**63 - 1, -(2**63) + 1, 2**62, 2**53 + 1, 2**24 + 1, 3, 2, 1, -1, -3]
    numbers = edges + (torch.randint(2**62, 2**63 - 1, (62,)) >> torch.arange(62)).tolist()
    pairs = [(a * sign, b) for a, b, sign in itertools.product(numbers, numbers, (1, -1))]
    a, b = torch.tensor([*pairs, (0, -5), (-(2**63), 3), (-(2**63), 1), (7, -(2**63))]).T.contiguous()
    check(lambda a, b: (a // b, a.div(b, rounding_mode="trunc")), (a, b), tmp_path / "m.circle", tolerance=0)


def test_high_ranks_and_broadcasts(tmp_path):
    def function(x, y):
        return (
            F.pad(x, (1, 0, 0, 0, 2, 1), value=3.0),
            x @ y,
            torch.atan2(x, y),
            (x * 9).to(torch.uint8),
            (x > 0) < (y > 0),
        )

    check(function, (torch.randn(2, 1, 2, 3, 1, 2, 2), torch.randn(2, 1, 3, 2, 2)), tmp_path / "m.circle")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = nn.Embedding(500, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 500)
        self.register_buffer("total", torch.ones(32))

    def forward(self, ids, x):
        hidden = self.norm(self.conv((self.embedding(ids) + x).mT).mT)[None]
        self.total += hidden.mean((0, 1, 2))
        return self.linear(F.silu(F.scaled_dot_product_attention(hidden, hidden, hidden)) + self.total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_model_runs_on_litert_with_half_weights(dtype, tmp_path):
    module, path = Mixed().to(dtype).eval(), tmp_path / "m.tflite"
    ids, x = torch.randint(0, 500, (2, 5)), torch.randn(2, 5, 32).to(dtype)
    tico.convert(module, (ids, x)).save(path)
    assert path.stat().st_size < 1.25 * sum(weight.nbytes for weight in module.parameters())
    model, first, close = tico.CircleModel.load(path), module(ids, x), {"rtol": 0.03, "atol": 0.03}
    for xnnpack in (False, True):
        found = run_on_litert(path, [ids, x.float(), torch.ones(32)], xnnpack=xnnpack)
        torch.testing.assert_close(found, [first.float(), module.total.float()], **close)
    torch.testing.assert_close([model(ids, x), model(ids, x)], [first, module(ids, x)], **close)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_to_half_still_rounds_on_litert(dtype, tmp_path):
    x = torch.randn(50)
    tico.convert(Calls(lambda x: x.to(dtype).float()).eval(), (x,)).save(tmp_path / "m.tflite")
    assert torch.equal(run_on_litert(tmp_path / "m.tflite", [x])[0], x.to(dtype).float())


def test_litert_gives_a_reason_for_float64(tmp_path):
    with pytest.raises(LiteRtRefused, match="EXP"):
        check(torch.exp, (torch.randn(3).double(),), tmp_path / "m.circle")
