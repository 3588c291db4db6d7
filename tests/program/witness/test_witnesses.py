"""Declarations and emulations against the mock, ttnn's golden functions and PyTorch."""

import pytest
import torch

from tests.program.witness import attention, conv, decoding, elementwise, matmul, movement, norm, paging, reduction
from tests.program.witness.random_rows import random_rows
from tests.program.witness.rows import T
from tests.program.witness.rows import row as call_of
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.emulator import EMULATIONS, Emulator
from tico.devices.ttnn.emulator.formats import rounded
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.devices.ttnn.execution.transfers import to_device
from tico.program.calls import FUNCTIONS, Refused, shared_operand
from tico.program.specs import BFLOAT4_B, BFLOAT8_B, BFLOAT16, FLOAT32, INT32, ROW_MAJOR, TILE, UINT32, Memory
from tico.program.steps import Call

ROWS = [
    row
    for family in (elementwise, movement, reduction, matmul, norm, attention, decoding, paging, conv)
    for row in family.ROWS
]
# One rounding of the result, and the order of a sum.
TOLERANCES = {FLOAT32: 1e-5, BFLOAT16: 2**-8, BFLOAT8_B: 2**-6}


@pytest.fixture(scope="module")
def mock():
    device = open_mock()
    yield device
    device.close()


def test_every_function_has_an_emulation_and_a_row():
    assert set(EMULATIONS) == set(FUNCTIONS)
    on_one_chip = {
        name for name in FUNCTIONS if FUNCTIONS[name].family != "collective"
    }  # tests/lowering/mesh has the rest
    assert {row.function for row in ROWS} == on_one_chip


def assert_emulator_gives(row, expected):
    expected = expected if isinstance(expected, (tuple, list)) else [expected]
    for result, actual, wanted in zip(row.build()[1].results, row.run(Emulator()), expected, strict=True):
        tolerance = TOLERANCES.get(result.dtype, 0)
        torch.testing.assert_close(actual, wanted.to(actual.dtype), rtol=tolerance, atol=tolerance / 8)


@pytest.mark.parametrize("row", [row for row in ROWS if row.reference], ids=str)
def test_emulator_matches_pytorch(row, ideal_emulator):
    args, kwargs = row.arguments(row.samples())
    assert_emulator_gives(row, row.reference(*args, **kwargs))


@pytest.mark.ttnn
@pytest.mark.parametrize("row", [row for row in ROWS if not row.reference], ids=str)
def test_emulator_matches_the_golden_function(row, mock, ideal_emulator):
    function, _, _ = mock.bind(row.build()[1])
    args, kwargs = row.arguments(data if data.is_floating_point() else data.int() for data in row.samples())
    golden = mock.ttnn.get_golden_function(function)
    assert_emulator_gives(row, golden(*mock.resolve(args), **{key: mock.resolve(x) for key, x in kwargs.items()}))


def check_on_mock(program, call, mock):
    executor = Executor(program, Store(mock))
    slots = executor.start([])
    executor.run(executor.plan, slots)
    operands = {slots[executor.slot[x]].buffer_address(): x for x in call.operands if x.memory is not Memory.HOST}
    for result in call.results:
        real, spec = slots[executor.slot[result]], result.spec
        assert (tuple(real.shape), real.dtype, real.layout) == mock.resolve((spec.shape, spec.dtype, spec.layout))
        if spec.memory.is_interleaved:
            assert real.memory_config() == mock.resolve(spec.memory)
            assert spec.layout is ROW_MAJOR or tuple(real.padded_shape) == spec.padded_shape
        shared = operands.get(real.buffer_address())
        is_written = FUNCTIONS[call.function].out in call.kwargs or FUNCTIONS[call.function].writes is not None
        assert shared is shared_operand(call) or (shared is None and not is_written)


@pytest.mark.ttnn
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_declaration_matches_the_mock(row, mock):
    check_on_mock(*row.build(), mock)
    if FUNCTIONS[row.function].out:
        check_on_mock(*row.build(into=True), mock)


@pytest.mark.ttnn
@pytest.mark.parametrize("seed", range(15))
def test_declarations_match_the_mock_on_random_shapes(seed, mock):
    for row in random_rows(seed):
        check_on_mock(*row.build(), mock)


REFUSED = [
    call_of("softmax", T((5, 8), layout=ROW_MAJOR), dim=-1),
    call_of("matmul", T((2, 2, 3, 5)), T((2, 1, 5, 7))),
    call_of("pad", T((5, 8)), [(1, 0), (0, 0)], 0),
    call_of("sign", T((5, 8), INT32)),
    call_of("embedding", T((1, 5), UINT32, ROW_MAJOR, low=0), T((8, 32), FLOAT32, ROW_MAJOR)),
    call_of("scaled_dot_product_attention", *[T((1, 2, 32, 20))] * 3),
    call_of("max_pool2d", T((1, 4, 4, 32), FLOAT32, ROW_MAJOR), 1, 4, 4, 32, [2, 2], [2, 2], [0, 0], [1, 1]),
    call_of("upsample", T((1, 4, 4, 3)), [2, 2]),
]


@pytest.mark.ttnn
@pytest.mark.parametrize("row", REFUSED, ids=str)
def test_the_mock_refuses_what_a_declaration_refuses(row, mock):
    with pytest.raises(Refused):
        row.build()
    operands = [mock.upload(to_device(data, x.spec, ""), x.spec) for x, data in zip(row.operands, row.samples())]
    function, args, kwargs = mock.bind(Call(row.function, *row.arguments(operands), ()))
    with pytest.raises(RuntimeError):
        function(*args, **kwargs)


@pytest.mark.ttnn
@pytest.mark.parametrize("dtype", [BFLOAT16, BFLOAT8_B, BFLOAT4_B], ids=lambda dtype: dtype.name)
def test_rounding_equals_ttnn_bit_for_bit(dtype, mock):
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(3, 70, 41, generator=generator)
    data[1] *= 2.0 ** torch.randint(-30, 30, (70, 41), generator=generator)
    data[2] = torch.randint(-512, 512, (70, 41), generator=generator) / 256  # ties
    data[0, :5, 0] = torch.tensor([torch.inf, -torch.inf, 3e38, -0.0, 1e-40])
    data[0, 5] *= 1e-37
    ttnn = mock.ttnn
    theirs = ttnn.to_torch(ttnn.from_torch(data, mock.resolve(dtype), layout=mock.resolve(TILE))).float()
    assert torch.equal(rounded(data, dtype).view(torch.int32), theirs.view(torch.int32))
