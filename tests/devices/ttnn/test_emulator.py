"""The emulator catches what would go wrong on a chip, and the executor keeps numbers exact on the way there."""

import pytest
import torch
import torch.nn.functional as F

from tests.devices.ttnn.programs import emulated, finish, start
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.errors import DeviceError, InputError
from tico.ir import DType, Source, Value
from tico.program.figures import figures_of
from tico.program.specs import BFLOAT8_B, BFLOAT16, INT32, ROW_MAJOR, UINT32, Spec

X = torch.tensor([[1.0, -2.0, 3.0], [0.5, 4.0, -1.5]])


def test_each_result_is_rounded_to_its_format():
    tt, x = start(dtype=BFLOAT16)
    (result,) = emulated(finish(tt, tt.multiply(tt.exp(x), x)), X / 3)
    half = (X / 3).bfloat16()
    assert torch.equal(result, (half.exp() * half).float())


def test_a_use_after_release_names_the_call_and_its_line():
    tt, x = start()
    tt.release(x)
    tt.source = Source("model.py", 14, "y = x.exp()")
    with pytest.raises(DeviceError, match=r"released.*\n  in ttnn.exp\(<float32\[2, 3\].*\n  from model.py:14  y = x"):
        emulated(finish(tt, tt.exp(x)), X)


@pytest.mark.parametrize("force", [True, False])
def test_releasing_a_view_frees_its_base_only_by_force(force):
    tt, x = start()
    tt.release(tt.reshape(x, (1, 2, 3)), force)
    program = finish(tt, x)
    if force:
        with pytest.raises(DeviceError, match="through a view"):
            emulated(program, X)
    else:
        assert torch.equal(emulated(program, X)[0], X)


def test_writing_into_a_tensor_spoils_its_views():
    tt, x = start()
    view = tt.reshape(x, (1, 2, 3))
    tt.neg(x, output_tensor=x)
    with pytest.raises(DeviceError, match="overwritten"):
        emulated(finish(tt, view), X)


def test_layout_rules_are_checked_again_after_planning():
    tt, x = start()
    program = finish(tt, tt.relu(x))
    x.spec = x.spec.like(layout=ROW_MAJOR)
    with pytest.raises(DeviceError, match=r"ttnn\.relu needs tile layout"):
        emulated(program, X)


def test_padding_is_filled_only_where_needed_and_is_poison_otherwise():
    tt, x = start(dtype=BFLOAT16)
    program = finish(tt, tt.typecast(x, BFLOAT8_B), tt.typecast(tt.abs(x), BFLOAT8_B))
    _, absolute, fill, cast = program.calls
    assert fill.function == "ttnn.fill_implicit_tile_padding"
    torch.testing.assert_close(emulated(program, X), [X, X.abs()])
    cast.args = (absolute.results[0], BFLOAT8_B)
    program.steps.remove(fill)
    assert emulated(program, X)[1].isnan().all()


def test_a_reduction_does_not_overwrite_what_was_padded_in_place():
    tt, x = start()
    program = finish(tt, tt.pad(x, [(0, 0), (0, 2)], 7.0), tt.max(x, -1))
    torch.testing.assert_close(emulated(program, X), [F.pad(X, (0, 2), value=7.0), X.amax(-1)])
    program.calls[-1].args = (x, -1)  # in place of the copy that the builder made
    with pytest.raises(DeviceError, match="overwritten"):
        emulated(program, X)


@pytest.mark.parametrize("number", [2**31, -(2**31) - 1])
def test_an_int64_beyond_int32_is_an_error(number):
    tt, x = start((1,), INT32, "int64")
    program = finish(tt, x, dtype="int64")
    assert emulated(program, torch.tensor([2**31 - 1]))[0].item() == 2**31 - 1
    with pytest.raises(InputError, match=f"'x' holds {number}, outside the range"):
        emulated(program, torch.tensor([number]))


def test_int64_arithmetic_that_overflows_is_an_error_but_int32_wraps():
    tt, x = start((1,), INT32, "int32")
    square = tt.multiply(x, x)
    program, big = finish(tt, square, dtype="int32"), torch.tensor([100_000], dtype=torch.int32)
    assert torch.equal(emulated(program, big)[0], big * big)
    square.value = Value((1,), DType.INT64)
    with pytest.raises(DeviceError, match="does not fit"):
        emulated(program, big)


@pytest.mark.parametrize("index", [-1, 10])
def test_an_index_out_of_bounds_is_an_error(index):
    tt, x = start((2,), UINT32, "int64", bounds=(0, 9))
    with pytest.raises(InputError, match=f"index {index}, but only 0 to 9"):
        emulated(finish(tt, x, dtype="int64"), torch.tensor([3, index]))


def test_a_finite_float_stays_finite():
    tt, x = start((4,), BFLOAT16)
    data = torch.tensor([torch.finfo(torch.float32).min, -torch.inf, torch.nan, 1])
    expected = torch.tensor([torch.finfo(torch.bfloat16).min, -torch.inf, torch.nan, 1])
    torch.testing.assert_close(emulated(finish(tt, x), data)[0], expected, equal_nan=True)


def test_outputs_share_memory_with_nothing():
    tt, x = start()
    program = finish(tt, x)
    program.outputs += [program.outputs[0], program.inputs[0]]
    addresses = {tensor.data_ptr() for tensor in (X, *emulated(program, X))}
    assert len(addresses) == 4


def test_programs_share_weights_and_state():
    made, store = [], Store(Emulator())

    def make():
        made.append(X)
        return X

    def accumulator():
        tt, x = start()
        total = tt.state("total", X.clone, Spec((2, 3), x.dtype))
        tt.copy(tt.add(total, tt.multiply(x, tt.weight("w", make, x.spec))), total)
        return Executor(finish(tt, total), store)

    first, second = accumulator(), accumulator()
    first([X])
    assert torch.equal(second([X])[0], X + 2 * X * X)
    assert len(made) == 1
    store.reset()
    assert torch.equal(first([X])[0], X + X * X)


def test_the_report_counts_live_tiles():
    tt, x = start((33, 5), BFLOAT16)
    y = tt.exp(x)
    tt.release(x)
    view = tt.reshape(tt.neg(y, output_tensor=y), (1, 33, 5))
    report = figures_of(finish(tt, tt.to_layout(view, ROW_MAJOR)))
    assert report["peak_activation_bytes"] == 2 * (64 * 32 * 2)
    assert (report["calls"], report["transfers"], report["layout_changes"]) == (4, 2, 1)
