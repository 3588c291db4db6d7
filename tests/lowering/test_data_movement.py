"""`concat`, `expand`, `repeat` and `reshape` stay on the device, wherever they stand in a model."""

from collections import Counter
from functools import cache

import pytest
import torch

import tico
from tests.lowering.harness import Net, check

# Each takes a [2, 1, 40], and is one call.
MOVES = {
    "concat": lambda x: torch.cat([x, x], 1),
    "expand": lambda x: x.expand(2, 5, 40),
    "repeat": lambda x: x.repeat(2, 3, 1),
    "reshape": lambda x: x.reshape(5, 16),
}
# A softmax along rows needs the moved tensor in its new shape, so nothing can be reordered or left out.
PLACES = {
    "before": (lambda move, x: move(x).softmax(-1), {"softmax": 1}),
    "after": (lambda move, x: move(x.softmax(-1)), {"softmax": 1}),
    "between": (lambda move, x: move(x.exp()).softmax(-1), {"exp": 1, "softmax": 1}),
}
X = torch.linspace(-1, 1, 80).reshape(2, 1, 40)
each_case = pytest.mark.parametrize(("name", "place"), [(name, place) for name in MOVES for place in PLACES])


@cache
def case(name, place):
    """The module and its ttnn calls."""
    around, others = PLACES[place]
    # A transfer reshapes for nothing.
    is_free = name == "reshape" and place != "between"
    return Net(lambda m, x: around(MOVES[name], x)), Counter(others) + Counter([] if is_free else [name])


@each_case
def test_on_the_emulator(name, place):
    module, calls = case(name, place)
    assert Counter(call.function.removeprefix("ttnn.") for call in check(module, X).calls) == calls


@pytest.mark.ttnn
@each_case
def test_on_the_mock(name, place, mock):
    module, calls = case(name, place)
    with tico.load(tico.convert(module, (X,)), device="mock") as session:
        assert session(X).shape == module(X).shape
        report = session.report()
    assert (report["host_ops"], report["calls"], report["transfers"]) == ([], calls.total(), 2)
    assert report["launches"] >= calls.total()


@pytest.mark.ttnn
@pytest.mark.parametrize("rows", [1, 2])
def test_indices_too_many_to_repeat_in_l1_stay_on_the_device(rows):
    x = torch.ones(rows, 200_000, dtype=torch.int32)
    with tico.load(tico.convert(Net(lambda m, x: x.flip(-1)), (x,)), "mock") as session:
        assert session(x).shape == x.shape
        assert session.report()["host_ops"] == []
