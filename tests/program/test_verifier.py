"""The verifier finds each kind of fault in a Program that was broken on purpose."""

from dataclasses import replace

import pytest
import torch

from tico.lowering.plan.memory import plan_memory
from tico.program.builder import Calls
from tico.program.specs import BFLOAT16, ROW_MAJOR, TILE, Spec
from tico.program.steps import Release
from tico.program.verifier import PlanError, verify_program

SPEC = Spec((32, 32), BFLOAT16, TILE)


def start():
    tt = Calls()
    return tt, tt.upload(tt.input((32, 32), "float32"), SPEC), tt.weight("w", torch.zeros(32, 32).clone, SPEC)


def reads_after_release(tt, x, w):
    tt.release(x)
    tt.exp(x)


def reads_a_view_after_release(tt, x, w):
    view = tt.reshape(x, (1, 32, 32))
    tt.release(x)
    tt.exp(view)


def reads_a_view_of_what_was_overwritten(tt, x, w):
    view = tt.reshape(x, (1, 32, 32))
    tt.exp(x, output_tensor=x)
    tt.exp(view)


def overwrites_a_view_of_a_weight(tt, x, w):
    view = tt.reshape(w, (1, 32, 32))
    tt.exp(view, output_tensor=view)


def frees_a_view_of_a_weight(tt, x, w):
    tt.release(tt.reshape(w, (1, 32, 32)))


def computes_into_a_state(tt, x, w):
    tt.exp(x, output_tensor=tt.state("s", torch.zeros(32, 32).clone, SPEC))


def leaks(tt, x, w):
    tt.release(tt.exp(x))


def is_row_major(tt, x, w):
    tt.exp(x)
    x.spec = replace(SPEC, layout=ROW_MAJOR)


def has_no_compute_config(tt, x, w):
    tt.matmul(x, w)


def states_a_wrong_shape(tt, x, w):
    tt.exp(x).spec = replace(SPEC, shape=(1, 32))


def is_out_of_order(tt, x, w):
    tt.exp(x)
    tt.program.steps.reverse()


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (reads_after_release, "was released"),
        (reads_a_view_after_release, "was released"),
        (reads_a_view_of_what_was_overwritten, "was overwritten"),
        (overwrites_a_view_of_a_weight, "overwrites a weight"),
        (frees_a_view_of_a_weight, "frees a weight"),
        (computes_into_a_state, "state as scratch"),
        (leaks, "never releases"),
        (is_row_major, "row-major"),
        (has_no_compute_config, "no compute config"),
        (states_a_wrong_shape, "does not give the results"),
        (is_out_of_order, "nothing has made"),
    ],
)
def test_fault_is_found(fault, complaint):
    tt, x, w = start()
    fault(tt, x, w)
    with pytest.raises(PlanError, match=complaint):
        verify_program(tt.program)


def test_planner_writes_into_nothing_that_a_view_still_needs():
    tt, x, w = start()
    view = tt.reshape(x, (1, 32, 32))
    first = tt.exp(x)
    second = tt.add(tt.reshape(w, (1, 32, 32)), view)
    tt.program.outputs += [tt.download(y, y.shape, "float32") for y in (first, second)]
    plan_memory(tt.program)
    verify_program(tt.program)
    destinations = {call.function: call.kwargs.get("output_tensor") for call in tt.program.calls}
    assert destinations["ttnn.exp"] is None
    assert destinations["ttnn.add"] is view
    assert sum(isinstance(step, Release) and step.force for step in tt.program.steps) == 2
