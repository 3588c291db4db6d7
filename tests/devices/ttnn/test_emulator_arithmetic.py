"""Single numbers through the emulator's kernels, with figures from the ISA documents or from the simulator."""

from math import inf, nan

import pytest
import torch

from tests.devices.ttnn.programs import emulated, finish, start
from tico.devices.ttnn.emulator import Fault, emulated_results, exact_results
from tico.program.specs import BFLOAT8_B, BFLOAT16, FLOAT32, INT32, Spec, compute_config
from tico.program.steps import Call, DeviceTensor


def one_call(name, *operands, dtype=BFLOAT16, result=None, **options):
    """The call and its numbers. A list is a tensor."""
    numbers, args = {}, []
    for operand in operands:
        if isinstance(operand, list):
            data = torch.tensor(operand, dtype=torch.float32 if dtype.is_float else torch.int64)
            numbers[operand := DeviceTensor(Spec(data.shape, dtype))] = data
        args.append(operand)
    return Call(f"ttnn.{name}", tuple(args), options, (DeviceTensor(Spec((), result or dtype)),)), numbers


def kernel(*args, **options):
    return emulated_results(*one_call(*args, **options), "wormhole")[0].flatten().tolist()


def ones(first, last):
    """The number whose mantissa bits from `first` to `last` are set. Bit 0 is the implicit one."""
    return sum(2.0**-place for place in range(first, last + 1))


PHASES = [ones(0, 4) * ones(0, 6), ones(5, 9) * ones(0, 6), ones(0, 4) * ones(7, 10), ones(5, 9) * ones(7, 10)]
"""SrcASrcB.md, "Fidelity phases (floating-point)": the bits of SrcA and of SrcB that each phase multiplies."""


@pytest.mark.parametrize(("fidelity", "phases"), [("LoFi", 1), ("HiFi2", 2), ("HiFi3", 3), ("HiFi4", 4)])
def test_each_fidelity_multiplies_the_bits_that_the_isa_documents_list(fidelity, phases):
    x = [[ones(0, 23)]]
    assert kernel("matmul", x, x, dtype=FLOAT32, compute_kernel_config=compute_config(fidelity)) == [
        sum(PHASES[:phases])
    ]


def test_the_second_matrix_is_the_one_that_lofi_cuts_most():
    """It passes through SrcA, as the simulator shows."""
    config, x = {"compute_kernel_config": compute_config("LoFi")}, [[ones(0, 7)]]
    assert kernel("matmul", [[1.0]], x, **config) == [ones(0, 4)]
    assert kernel("matmul", x, [[1.0]], **config) == [ones(0, 6)]


def test_a_sum_rounds_ties_away_from_zero_and_a_product_to_even():
    """As on the simulator, where the first runs on the matrix engine and the second on the vector engine."""
    assert kernel("add", [256.0, -256.0], [1.0, -1.0]) == [258, -258]
    assert kernel("multiply", [3.0], [87.0]) == [260]


def test_float32_sums_and_products_keep_every_digit():
    assert kernel("add", [1.0], [2.0**-23], dtype=FLOAT32) == [1 + 2**-23]
    assert kernel("sum", [1.0, 2.0**-23], -1, dtype=FLOAT32) == [1 + 2**-23]


def test_a_scalar_has_the_format_of_its_tensor():
    """From the simulator: 0.3 is rounded to 0.30078125 for arithmetic and comparisons, and cut for a choice."""
    assert kernel("gt", [0.30078125], 0.3) == [0]
    assert kernel("maximum", [0.0], 0.3) == kernel("where", [0.0], [0.0], 0.3) == [0.298828125]


def test_bfloat16_loses_nan_and_float32_keeps_it():
    """From the simulator."""
    assert kernel("sqrt", [-100.0]) == kernel("log", [-100.0]) == kernel("square", [nan]) == [inf]
    assert abs(kernel("tanh", [nan])[0]) == 1
    assert torch.tensor(kernel("sqrt", [-100.0], dtype=FLOAT32) + kernel("tanh", [nan], dtype=FLOAT32)).isnan().all()


def test_functions_fail_where_the_simulator_shows_that_they_do():
    assert kernel("softplus", [-6.0]) == [0]
    assert abs(kernel("sin", [1e10], dtype=FLOAT32)[0]) > 1e6
    assert kernel("softmax", [[-inf] * 3], compute_kernel_config=compute_config()) == [1 / 32] * 3


def test_poison_outlives_kernels_that_lose_nan():
    tt, x = start(dtype=BFLOAT16)
    program = finish(tt, tt.tanh(tt.exp(tt.typecast(tt.abs(x), BFLOAT8_B))))
    absolute, fill, cast, *_ = program.calls
    assert emulated(program, torch.ones(2, 3))[0].isfinite().all()
    cast.args = (absolute.results[0], BFLOAT8_B)
    program.steps.remove(fill)
    assert emulated(program, torch.ones(2, 3))[0].isnan().all()


def test_exact_results_are_not_rounded_but_integers_truncate_and_wrap():
    (third,) = exact_results(*one_call("divide", [1.0], [3.0]))
    assert (third.dtype, third.item()) == (torch.float64, 1 / 3)
    assert exact_results(*one_call("typecast", [-2.75], INT32, result=INT32))[0].item() == -2
    assert exact_results(*one_call("add", [2**31 - 1], 1, dtype=INT32))[0].item() == -(2**31)
    with pytest.raises(Fault, match="out of range"):
        exact_results(*one_call("gather", [5, 6], 0, [2], dtype=INT32))
