"""An int64 beyond int32, or an index outside its tensor, is an error. The mock shows it without any numbers."""

import pytest
import torch

import tico
from tests.lowering.harness import Net, check

TABLE = torch.arange(24.0).reshape(4, 6)
each_device = pytest.mark.parametrize("device", ["emulator", pytest.param("mock", marks=pytest.mark.ttnn)])

# The function, an input that just fits, and one that does not.
OVERFLOWS = {
    "input": (lambda m, a: a > 0, [2**31 - 1], [2**31]),
    "sum": (lambda m, a: a + 1, [2**31 - 2], [2**31 - 1]),
    "product on the way": (lambda m, a: a * a // 7, [46340], [46341]),
    "total": (lambda m, a: a.sum(), [2**30, 2**30 - 1], [2**30, 2**30]),
    "running total": (lambda m, a: a.cumsum(0), [2**30, -(2**30), 2**30], [2**30, 2**30, -(2**30)]),
    "cast": (lambda m, a: a.long(), [2e9], [3e9]),
}
STRAYS = {
    "rows": (lambda m, i: m.table.index_select(0, i), [3], [4]),
    "columns": (lambda m, i: m.table.index_select(1, i), [5], [-1]),
    "from the end": (lambda m, i: m.table[i], [-4], [-5]),
    "computed": (lambda m, i: torch.embedding(m.table, i.cumsum(0)), [1, 2], [2, 2]),
    "one coordinate": (lambda m, i: m.table[i // 10, i % 10], [35], [6]),
    "scatter": (lambda m, i: m.table.index_add(0, i, m.table[:1]), [3], [4]),
}


def assert_refused(case, device, message):
    function, fits, too_far = case
    module, fits = Net(function, table=TABLE), torch.tensor(fits)
    with tico.load(tico.convert(module, (fits,)), device=device, fallback=False) as session:
        with pytest.raises(tico.TicoError, match=message):
            session(torch.tensor(too_far))
        result, expected = session(fits), module(fits)
    assert result.shape == expected.shape if result.is_meta else torch.equal(result, expected)


@each_device
@pytest.mark.parametrize("name", OVERFLOWS)
def test_overflow(name, device):
    assert_refused(OVERFLOWS[name], device, "outside the range of the device's int32")


@each_device
@pytest.mark.parametrize("name", STRAYS)
def test_index_out_of_range(name, device):
    assert_refused(STRAYS[name], device, r"index -?\d+(, but only 0 to \d exist| is out of range)")


def test_int32_wraps_as_in_pytorch():
    check(Net(lambda m, a: a * a), torch.tensor([100_000], dtype=torch.int32))


def test_a_constant_beyond_int32_takes_its_operator_to_the_host():
    a = torch.tensor([1, -2])
    model = tico.convert(Net(lambda m, a: a + 2**40), (a,))
    with pytest.warns(UserWarning, match="beyond the device's int32"):
        session = tico.load(model, device="emulator")
    with session:
        assert torch.equal(session(a), a + 2**40)
