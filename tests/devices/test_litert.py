"""`device="litert"`: a session like that of `cpu`, which is never silently wrong where LiteRT is."""

import copy
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.circle.test_samsung import FOLDER, stored
from tests.support import Function

litert = pytest.importorskip("ai_edge_litert.interpreter")
pytestmark = pytest.mark.filterwarnings("error::tico.errors.TicoWarning")


@pytest.fixture
def invoked(monkeypatch):
    """Grows by one each time that LiteRT runs."""
    calls, invoke = [], litert.Interpreter.invoke
    monkeypatch.setattr(litert.Interpreter, "invoke", lambda self: calls.append(invoke(self)))
    return calls


def _with_state(m, x, parts):
    m.total.add_(x.sum(0))
    scores = m.layer(x).masked_fill(torch.arange(4) > 2, -math.inf).softmax(-1)
    return {"scores": scores + m.total, "same": x, "rest": (parts["a"] + parts["a"], parts["b"].abs(), x > 0)}


def test_structure_dtypes_state_and_dynamic_shapes(invoked):
    module = Function(_with_state, layer=nn.Linear(4, 4), total=torch.ones(4))
    parts = {"a": torch.tensor([100, -3], dtype=torch.int8), "b": torch.tensor(-1.5, dtype=torch.bfloat16)}
    shapes = (({0: torch.export.Dim("rows")}, {"a": None, "b": None}),)
    model = tico.convert(module, (torch.randn(2, 4), parts), dynamic_shapes=shapes)
    with tico.load(model, "litert") as session, tico.load(model, "cpu") as cpu:
        for _ in range(2):
            reference = copy.deepcopy(module)
            for rows in (2, 5, 2):
                torch.testing.assert_close(session(x := torch.randn(rows, 4), parts), reference(x, parts))
            session.reset()
        cpu(x, parts)
        assert session.report() == cpu.report() | {"device": "litert"}
    assert len(invoked) == 6


def test_entry_points_share_state_and_follow_torchs_threads(invoked, monkeypatch):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def add(self, x):
            return self.total.add_(x) * 2

        def read(self, x):
            return self.total * x

    module, x, threads, opening = Counter().eval(), torch.randn(2), [], litert.Interpreter.__init__
    session = tico.load(tico.convert_methods(module, {"add": (x,), "read": (x,)}), "litert")
    more = torch.get_num_threads() + 1
    monkeypatch.setattr(torch, "get_num_threads", lambda: more)
    monkeypatch.setattr(
        litert.Interpreter, "__init__", lambda *a, **k: threads.append(k["num_threads"]) or opening(*a, **k)
    )
    for name in ("add", "read", "add"):
        torch.testing.assert_close(session.run(x, entry=name), getattr(module, name)(x))
    assert len(invoked) == 3 and threads == [more, more]


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.circle")))
def test_samsungs_files(name, invoked):
    x, expected = stored(name)
    torch.testing.assert_close(tree_leaves(tico.load(FOLDER / f"{name}.circle", "litert")(x)), expected)
    assert invoked


@pytest.mark.parametrize(
    ("function", "fine", "odd"),
    [
        (lambda x: x.relu().amax(), [1.0, 2.0], [1.0, math.nan]),
        (lambda x: x.sqrt().clamp(0, 1).argmax(), [0.1, 0.2], [0.5, -1.0]),
        (lambda x: (1 / x).isinf(), [1.0, 2.0], [1.0, 0.0]),
        (lambda x: x * x, [1.0, 2.0], [1.0, 1e30]),
        (lambda x: x * x / 1e30, [1.0, 2.0], [1.0, 1e30]),
        (lambda x: (x.repeat(16) @ torch.ones(32, 2)).square().log1p(), [1.0, 2.0], [1.0, 1e30]),
        (lambda x: x.char(), [-128.5, 127.5], [1.0, 200.0]),
        (lambda x: x.int(), [-2e9, 2e9], [1.0, 3e9]),
        (lambda x: x.masked_fill(x > 0, -math.inf).softmax(0).amax(), [1.0, -2.0], [1.0, 2.0]),
    ],
)
def test_a_call_with_odd_numbers_runs_on_cpu_or_is_refused(function, fine, odd, invoked):
    fine, odd = torch.tensor(fine), torch.tensor(odd)
    model = tico.convert(Function(function), (fine,))
    session = tico.load(model, "litert")
    torch.testing.assert_close(session(fine), function(fine))
    assert len(invoked) == 1
    with pytest.warns(tico.errors.TicoWarning, match="ran on cpu"):
        torch.testing.assert_close(session(odd), function(odd), equal_nan=True)
    with pytest.raises(tico.DeviceError, match="NaN"):
        tico.load(model, "litert", fallback=False)(odd)


def test_a_mask_of_the_lowest_float_is_no_overflow(invoked):
    def masked(x, keep):
        return (x + (1 - keep) * torch.finfo(x.dtype).min).softmax(0)

    args = torch.randn(3), torch.tensor([1.0, 0.0, 1.0])
    torch.testing.assert_close(tico.load(tico.convert(Function(masked), args), "litert")(*args), masked(*args))
    assert invoked


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_wrap_as_in_pytorch(dtype):
    def overflowing(x):
        return x + x, x - x.flip(0), x * x, -x, x.abs(), x[:2].sum(dtype=dtype), x.cumsum(0, dtype=dtype), x.char()

    x = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).max - 5, torch.iinfo(dtype).min], dtype=dtype)
    torch.testing.assert_close(tico.load(tico.convert(Function(overflowing), (x,)), "litert")(x), overflowing(x))


def test_bad_indices_and_divisors_are_errors_that_leave_the_state():
    def forward(m, i, n):
        return F.embedding(i, m.table) + m.count.add_(1), 7 // n

    module, one = Function(forward, table=torch.randn(3, 2), count=torch.zeros(1)), torch.tensor([1], dtype=torch.int32)
    session = tico.load(tico.convert(module, (one, one.clone())), "litert")
    for args in ((-one, one), (3 * one, one), (one, 0 * one)):
        with pytest.raises(tico.InputError, match="cannot compute"):
            session(*args)
    torch.testing.assert_close(session(one, one), module(one, one))


@pytest.mark.parametrize(
    ("x", "reason"), [(torch.ones(2, dtype=torch.float64), "LiteRT cannot"), (torch.ones([2] * 9), "7 axes")]
)
def test_what_it_cannot_take_is_refused(x, reason):
    with pytest.raises(tico.DeviceError, match=reason):
        tico.load(tico.convert(Function(lambda x: x + x[:1]), (x,)), "litert")(x)


def test_a_damaged_weight_never_reaches_it(tmp_path, monkeypatch):
    tico.convert(nn.Linear(32, 32, bias=False).eval(), (torch.ones(32),)).save(path := tmp_path / "m.circle")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    monkeypatch.setattr(litert, "Interpreter", None)
    with pytest.raises(tico.FileFormatError, match="checksum"):
        tico.load(path, "litert")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(tico.DeviceError, match=r"\[litert\]"):
        tico.load(tico.convert(nn.ReLU().eval(), (torch.ones(2),)), "litert")
