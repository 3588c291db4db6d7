"""A cache that `cpu` updates in place: it holds PyTorch's numbers, and a failed call leaves it as it was."""

import copy
import itertools
import math
import sys
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import tico
from tests.support import Function

ROOM = 12


def _step(m, row, position, pick):
    keys, values = m.keys.index_copy_(2, position, row), m.values.index_copy_(2, position, row * 2)
    mixed = F.scaled_dot_product_attention(row, keys, values, (torch.arange(ROOM) <= position).view(1, ROOM))
    return mixed.index_select(3, pick) + m.count.add_(1), keys[0], values


@cache
def exported():
    module = Function(_step, keys=torch.zeros(1, 2, ROOM, 4), values=torch.zeros(1, 2, ROOM, 4), count=torch.zeros(1))
    return module, tico.convert(module, arguments(0))


def arguments(position, pick=0):
    row = torch.randn(1, 2, 1, 4, generator=torch.Generator().manual_seed(position))
    return row, torch.tensor([position]), torch.tensor([pick])


def pair():
    return copy.deepcopy(exported()[0]), tico.load(exported()[1], "cpu")


def assert_step(module, session, args):
    torch.testing.assert_close(session(*args), module(*args), equal_nan=True)


def test_attention_reads_only_the_used_part_and_earlier_results_stay():
    module, session = pair()
    with torch.inference_mode():
        first = session(*arguments(0))
    expected = copy.deepcopy(module(*arguments(0)))
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        actual = session(*arguments(1))
    torch.testing.assert_close((first, actual), (expected, module(*arguments(1))))
    (attention,) = (event for event in trace.events() if event.name == "aten::scaled_dot_product_attention")
    assert attention.input_shapes[1] == [1, 2, 2, 4]
    session.reset()
    assert_step(pair()[0], session, arguments(3))


def test_a_nan_behind_the_mask_counts_as_in_pytorch():
    module, session = pair()
    spoiled = (torch.full((1, 2, 1, 4), math.nan), *arguments(5)[1:])
    for args in (arguments(0), spoiled, arguments(1), arguments(5), arguments(2)):
        assert_step(module, session, args)


def test_a_failed_call_changes_nothing():
    module, session = pair()
    for position in range(3):
        with pytest.raises(tico.InputError, match="out of range"):
            session(*arguments(position + 4, pick=9))
        assert_step(module, session, arguments(position))


def _interrupting_at(count):
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("tico.runtime", "tico.devices")):
            return None
        # Nothing can take back a call that is already on its way out.
        if (
            event == "line"
            and not frame.f_code.co_filename.endswith(("session.py", "loaded.py"))
            and next(lines) == count
        ):
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_an_interrupt_at_any_line_changes_nothing(earlier_calls):
    _, session = pair()
    session(*arguments(0))
    for count in itertools.count():
        module, tracer = copy.deepcopy(exported()[0]), sys.gettrace()
        session.reset()
        for position in range(earlier_calls):
            assert_step(module, session, arguments(position))
        args = arguments(7)
        sys.settrace(_interrupting_at(count))
        try:
            session(*args)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        assert_step(module, session, arguments(3))
    assert count > 50
