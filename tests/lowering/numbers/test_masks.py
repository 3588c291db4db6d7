"""Masks that compete, that hide a whole row, or that would be too large to build."""

import warnings
from math import inf, prod

import pytest
import torch
import torch.nn.functional as F
from torch import arange, randn, tensor

import tico
from tests.lowering.harness import Net, calls, program_of
from tests.lowering.kernel_cases import Case
from tico.rewrites.constants.folding import Derived

SDPA = "scaled_dot_product_attention"
LOWEST = torch.finfo(torch.float32).min
attend = F.scaled_dot_product_attention
ON_BOTH = pytest.mark.parametrize("device", ["emulator", pytest.param("simulator", marks=pytest.mark.simulator)])


def future(q, k, diagonal=1):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(diagonal)


COMPETING = {
    "a fill and an equal sum": lambda s, pad, later: s.masked_fill(pad, -1e9) + later * -1e9,
    "a fill and a small sum": lambda s, pad, later: s.masked_fill(pad, -1e9) + later * -1e4,
    "two huge sums": lambda s, pad, later: s + pad * -1e30 + later * -1e30,
    "two small sums": lambda s, pad, later: s + pad * -1e4 + later * -1e4,
    "the lowest twice": lambda s, pad, later: s.masked_fill(pad, LOWEST) + later * LOWEST,
    "a fill and a bias": lambda s, pad, later: s.masked_fill(pad | later, -1e9) + arange(12.0) / 4,
}


@ON_BOTH
@pytest.mark.parametrize("name", COMPETING)
def test_finite_masks_compete(device, name):
    def forward(q, k, v, pad):
        return COMPETING[name](q @ k.mT / 6, pad, future(q, k)).softmax(-1) @ v

    case = Case(lambda: (forward, *randn(3, 1, 2, 12, 32), (arange(12) < 4).view(1, 1, 1, 12)))
    case.check(device)
    module, inputs = case.build()
    assert any(call.function.endswith(SDPA) for call in program_of(tico.convert(module, inputs)).calls)


SUMMED = {
    "two small masks": lambda pad, later: pad * -1e4 + later * -1e4,
    "a large and a small mask": lambda pad, later: pad * -1e9 + later * -1e4,
    "two masks beyond the kernel's range": lambda pad, later: pad * -1e30 + later * -1e35,
    "one small mask": lambda pad, later: (pad | later) * -1e4,
    "a slope over counted places": lambda pad, later: ((~pad).cumsum(-1) * 0.3 + 900).masked_fill(later, LOWEST),
    "a constant slope": lambda pad, later: (arange(12.0) * 0.3 - 900).masked_fill(later, -inf),
}


@pytest.mark.parametrize("name", SUMMED)
@pytest.mark.parametrize("is_an_input", [False, True])
def test_a_mask_may_move_a_whole_row(name, is_an_input):
    def make():
        (q, k, v), pad = randn(3, 1, 2, 12, 32), (arange(12) < 4).view(1, 1, 1, 12)
        if is_an_input:
            return attend, q, k, v, SUMMED[name](pad, future(q, k))
        return lambda q, k, v, pad: attend(q, k, v, SUMMED[name](pad, future(q, k))), q, k, v, pad

    Case(make).check("emulator")


UNFUSED = {
    "a small fill and a small sum": lambda s, pad, later: s.masked_fill(later, -1e4) + pad * -1e4,
    "differences": lambda s, pad, later: s * ~later - 1e4 * later - 1e4 * pad,
}


@pytest.mark.parametrize("name", UNFUSED)
def test_small_masks_compete_where_attention_stays_spelled_out(name):
    def forward(q, k, v, pad):
        return UNFUSED[name](q @ k.mT / 6, pad, future(q, k)).softmax(-1) @ v

    Case(lambda: (forward, *randn(3, 1, 2, 12, 32), (arange(12) < 4).view(1, 1, 1, 12))).check("emulator")


def test_layers_share_one_relative_mask_and_a_plain_one_needs_none():
    def twice(m, q, mask):
        return attend(attend(q, q, q, mask), q, q, mask)

    q, pad = randn(1, 2, 12, 32), (arange(12) < 4).view(1, 1, 1, 12)
    assert calls(Net(twice), q, pad * -1e4)["max"] == 1
    assert "max" not in calls(Net(lambda m, q, pad: twice(m, q, pad * LOWEST)), q, pad)


def spelled_out(m, q, hidden):
    return (q @ q.mT / 6).masked_fill(hidden[:, None, None], -inf).softmax(-1) @ q


def added(m, q, hidden):
    scores = torch.bmm(q.flatten(0, 1), q.flatten(0, 1).mT).view(2, 2, 5, 5) / 6
    scores = scores + torch.zeros(2, 1, 1, 5).masked_fill(hidden[:, None, None], -inf)
    return torch.bmm(scores.flatten(0, 1).softmax(-1), q.flatten(0, 1))


@pytest.mark.parametrize("forward", [spelled_out, added])
def test_a_hidden_row_of_spelled_out_attention_is_warned_of(forward):
    q, some, every = randn(2, 2, 5, 32), arange(5) > tensor([[2], [3]]), arange(5) > tensor([[2], [-1]])
    assert forward(None, q, every).isnan().any()
    with tico.load(tico.convert(Net(forward), (q, some)), "emulator", fallback=False) as session:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            session(q, some)
        with pytest.warns(tico.TicoWarning, match=r"(?s)hides every key.*test_masks.py:\d+.*softmax"):
            session(q, every)


def test_a_hidden_row_that_the_model_tests_for_is_nan():
    hidden = arange(5) > tensor([[2], [-1]])
    Case(lambda: (lambda *args: spelled_out(None, *args).nan_to_num(7.0), randn(2, 2, 5, 32), hidden)).check("emulator")


@pytest.mark.parametrize(("queries", "keys"), [(5, 40), (40, 5)])
def test_causal_attention_that_is_not_square_has_no_mask(queries, keys):
    found = calls(Net(lambda m, *xs: attend(*xs, is_causal=True)), randn(1, 2, queries, 32), *randn(2, 1, 2, keys, 32))
    assert found.keys() <= {SDPA, "slice", "concat"}


def places(q, k):
    return arange(k.shape[2]) <= arange(q.shape[2])[:, None]


LARGE = {
    "padding": lambda q, k, v, keep: attend(q, k, v, keep),
    "expanded padding": lambda q, k, v, keep: attend(q, k, v, keep & (arange(q.shape[2]) >= 0)[:, None]),
    "finite padding": lambda q, k, v, keep: attend(q, k, v, ~keep * -1e9 + arange(k.shape[2]) % 3),
    "a triangle": lambda q, k, v, keep: attend(q, k, v, ~future(q, k)),
    "a triangle of -inf": lambda q, k, v, keep: attend(q, k, v, torch.full((q.shape[2],) * 2, -inf).triu(1)),
    "a triangle and padding": lambda q, k, v, keep: attend(q, k, v, places(q, k) & keep),
    "the last queries": lambda q, k, v, keep: attend(q[:, :, 40:], k, v, ~future(q[:, :, 40:], k, 41) & keep),
    "spelled out": lambda q, k, v, keep: (q @ k.mT / 6).masked_fill(future(q, k), -1e9).softmax(-1) @ v,
    "shared keys": lambda q, k, v, keep: attend(q[..., :20], k[:, :1, :, :20], v[:, :1], keep, enable_gqa=True),
}  # fmt: skip


def padded(length):
    """On the right, on the left, and wholly."""
    return torch.stack([arange(length) < 50, arange(length) > 70, arange(length) < 0])[:, None, None]


@ON_BOTH
@pytest.mark.parametrize("name", LARGE)
def test_a_mask_that_is_taken_apart_means_the_same(monkeypatch, device, name):
    monkeypatch.setattr("tico.lowering.fusion.attention.large_masks._is_large", lambda node: len(node.inputs) == 4)
    Case(lambda: (LARGE[name], *randn(3, 3, 2, 150, 32), padded(150))).check(device)


@pytest.mark.parametrize("name", LARGE)
def test_nothing_has_both_all_queries_and_all_keys(monkeypatch, name):
    length, apply = 4096, Derived.apply

    def small(recipe, operands):
        assert prod(recipe.shape) < length**2 / 4
        return apply(recipe, operands)

    monkeypatch.setattr(Derived, "apply", small)
    model = tico.convert(Net(lambda m, *args: LARGE[name](*args)), (*torch.zeros(3, 3, 2, length, 32), padded(length)))
    program = program_of(model)
    assert not program.host_steps
    assert max(prod(x.shape) for call in program.calls for x in call.operands) < length**2 / 4


def test_a_band_stays_a_mask(monkeypatch):
    monkeypatch.setattr("tico.lowering.fusion.attention.large_masks._is_large", lambda node: len(node.inputs) == 4)
    Case(
        lambda: (
            lambda q, k, v: attend(q, k, v, ~future(q, k, 9) & future(q, k, 1).T.logical_not()),
            *randn(3, 1, 1, 150, 32),
        )
    ).check("emulator")
