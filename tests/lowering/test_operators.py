"""Each elementwise, movement, indexing and reduction operator on the device, against PyTorch."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import tico
from tests.lowering.harness import Net, check, ideal_emulator

BIG = 2**25 + 1  # float32 cannot hold it
_generator = torch.Generator().manual_seed(0)


def floats(*shape, scale=4):
    """Eighths, which bfloat16 holds, so that rounding cannot move a comparison or a floor."""
    return torch.randint(-8 * scale, 8 * scale, shape, generator=_generator) / 8


def ints(*shape, low=-BIG, high=BIG, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator, dtype=dtype)


def places(size, *shape):
    return ints(*shape, low=0, high=size)


def mask(*shape):
    return places(2, *shape).bool()


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def picks(x, i):
    return [x.index_select(axis, i) for axis in range(x.ndim)]


def comparisons(a, b):
    return a == b, a != b, a < b, a <= b, a > b, a >= b, a > 1, 1 - a


def divisions(a, b):
    return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4, a % -4, 100 // b


def extremes(x):
    return [f(x, axis) for f in (torch.argmax, torch.argmin, torch.amax, torch.amin) for axis in (0, 1, 2)]


def wrapping(a, b):
    return (a + b) > 50, (a * b).long(), (-a).long(), (a - b) // 3


DIVISORS = torch.tensor([3, -3, 7, -1, 2])
CASES = {
    "rounding": (each(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign), floats(3, 7)),
    "activations": (each(F.elu, F.softplus, F.hardtanh, F.leaky_relu, F.hardswish, F.hardsigmoid), floats(3, 7)),
    "near zero": (each(torch.expm1, torch.log1p), floats(3, 7) / 64),
    "atan2": (torch.atan2, floats(3, 7), floats(7)),
    "powers": (lambda a, b: (a**2, a**3, a.abs() ** 1.5, 2**a, (a.abs() + 1) ** b), floats(3, 7), floats(7, scale=1)),
    "integer powers": (lambda a: (a**2, a**5, a.sign(), a.abs()), ints(9, low=-70, high=70)),
    "integer exponents": (
        lambda a, b: (a**b, 3 ** b.clamp(0, 19), a.to(torch.int8) ** (b + 9).to(torch.int8)),
        torch.tensor([2, -3, 0, 0, -1, -1, 1, 5, -1, 40000]),
        torch.tensor([30, 7, 0, 5, 101, 100, -3, -1, -3, 2]),
    ),
    "float comparisons": (comparisons, floats(9, 7, scale=1), floats(7, scale=1)),
    "integer comparisons": (comparisons, BIG + places(3, 4, 7), BIG + places(3, 7)),
    "comparison with a number that rounds": (lambda a: (a == 0.1, a <= 0.1), torch.tensor([0.1, 0.2, 0.0])),
    "float divisions": (divisions, floats(3, 5), DIVISORS.float()),
    "integer divisions": (divisions, ints(3, 5), DIVISORS),
    "bits": (lambda a, b: (a ^ b, a >> b, a >> 40, ~a), ints(3, 5), places(40, 5)),
    "logic": (lambda a, b: (a & b, a | b, ~a, a ^ b, a == b), mask(3, 5), mask(5)),
    "uint8 wraps": (wrapping, *(ints(20, low=0, high=256, dtype=torch.uint8) for _ in range(2))),
    "int8 wraps": (wrapping, *(ints(20, low=-128, high=128, dtype=torch.int8) for _ in range(2))),
    "narrowing casts": (lambda a: [a.to(t).long() for t in (torch.uint8, torch.int8, torch.int16)], ints(20)),
    "float to integer": (lambda a: (a.int(), a.bool()), torch.tensor([2.999, -2.999, 1001.5, 0.0])),
    "integer to float and back": (lambda a: (a * 0.5).long(), 1001 + places(50, 9)),
    "a mask counted in floats": (lambda a: a.float().cumsum(0).long(), mask(2000)),
    "lowest float stays finite": (lambda a: (1 - a) * torch.finfo().min * a, mask(9).float()),
    "select": (lambda c, a, i: (a.masked_fill(c, -torch.inf), i.where(c, BIG)), mask(3, 1), floats(3, 5), ints(5)),
    "rank 0": (lambda a, i: (3 - a.exp() * a, i + 1, a.sum(), a.expand(2, 3), a > i), floats(), ints()),
    "broadcast at rank 5": (torch.add, floats(2, 3, 4, 5, 6), floats(1, 3, 1, 5, 6)),
    "broadcast at rank 7": (torch.mul, floats(2, 1, 2, 1, 2, 1, 3), floats(1, 2, 1, 2, 1, 2, 1)),
    "select at rank 6": (torch.where, mask(2, 1, 1, 2, 1, 3), floats(2, 2, 3, 1, 2, 3), floats(3)),
    "unary at rank 8": (torch.tanh, floats(*[2] * 8)),
    "permute at rank 8": (lambda a: a.permute(7, 5, 3, 1, 6, 4, 2, 0).exp(), floats(*[2] * 8)),
    "slices at rank 6": (lambda a: a.exp()[1:, :, ::2, :, 1, 1:], floats(2, 2, 3, 2, 2, 3)),
    "pads": (lambda a: (F.pad(a, (3, 0, 1, 2), value=-1.5), F.pad(a.exp(), (0, 2, 0, 1))), floats(2, 5, 6)),
    "pad at rank 6": (lambda a: F.pad(a, (1, 0) * 6), floats(*[2] * 6)),
    "integer pads": (lambda a: [F.pad(a, (1, 2), value=n) for n in (0, 7, -100, BIG)], ints(2, 5)),
    "long rows": (
        lambda a, b: (torch.cat([a, b], 1), a[:, 1::2], F.pad(a, (4, 8)), a.repeat(1, 2), b[:, :1].expand(1, 70000)),
        ints(1, 70000),
        ints(1, 20),
    ),
    "numbers beside rank 6": (lambda a: a.exp().flatten(0, 3).masked_fill(a.flatten(0, 3) > 0, 1), floats(*[2] * 6)),
    "mask pad": (lambda a: F.pad(a, (1, 2), value=True), mask(2, 5)),
    "mirror pads": (lambda a: [F.pad(a, (2, 1, 1, 3), mode) for mode in ("reflect", "replicate")], floats(1, 2, 5, 6)),
    "flips": (lambda a, i: (a.flip(0), a.flip(1, 2), i.flip(0)), floats(3, 4, 5), ints(7)),
    "no elements": (
        lambda a, b: (a.sum(1), a.prod(1), torch.cat([a, b], 1), F.pad(a, (1, 1), value=2.0), a + 1),
        floats(3, 0),
        floats(3, 2),
    ),
    "gather of floats": (picks, floats(4, 5, 6), places(4, 7)),
    "gather of integers": (picks, ints(4, 5, 6), places(4, 7)),
    "gather of a mask": (picks, mask(4, 5), places(4, 7)),
    "gather from a vector": (lambda a, b, i: (a[i], b[i]), floats(9), ints(9), places(9, 2, 3, 2)),
    "negative indices": (lambda a, i: a[:, i], floats(3, 7, 2), torch.tensor([[-7, 2], [-1, 6]])),
    "coordinates": (
        lambda a, i, j: (a[i, j], a[:, i, j], a[i, :, j]),
        floats(4, 5, 6),
        places(4, 3, 1),
        places(4, 2) - 4,
    ),
    "elements": (lambda a, i: [a.gather(axis, i) for axis in range(3)], floats(4, 5, 6), places(4, 3, 4, 2)),
    "integer elements": (lambda a, i: a.gather(0, i), ints(9), places(9, 20)),
    "scatter": (lambda a, i, b: a.index_put((i,), b), floats(6, 3), torch.tensor([4, 0]), floats(2, 3)),
    "scatter sums": (lambda a, i, b: a.index_put((i, i), b, True), floats(4, 5, 3), places(4, 9), floats(9, 3)),
    "integer scatter sums": (lambda a, i, b: a.scatter_add(1, i, b), ints(2, 4), places(4, 2, 7), ints(2, 7)),
    "sums": (lambda a: (a.sum(), a.mean((0, 2)), a.exp().sum(-1, keepdim=True)), floats(3, 5, 7).abs()),
    "sum at rank 7": (lambda a: (a.sum((0, 2, 4, 6)), a.amax((1, 2))), floats(*[2] * 7).abs()),
    "integer sums": (lambda a, m: (a.sum(0), a.sum(), m.sum(1)), ints(3, 5), mask(2, 2000)),
    "products": (lambda a, i: (a.prod(1), a.prod(), i.prod(0)), floats(2, 3).abs() + 1, ints(3, 4, low=500, high=999)),
    "any and all": (lambda a: (a.any(0), a.all(1), a.any(), a.all()), mask(3, 2)),
    "running sums": (lambda a, i: (a.cumsum(0), a.cumsum(-1), i.cumsum(1)), floats(*[2] * 6).abs(), ints(3, 9)),
    "float extremes": (extremes, floats(3, 5, 40, scale=1)),
    "integer extremes": (extremes, BIG + places(3, 3, 5, 7)),
    "argmax of a long row": (lambda a: a.argmax(), floats(70000)),
    "argmax of many rows": (lambda a: a.argmax(0), floats(3, 600)),
    "top k": (
        lambda a: (a.topk(3), a.topk(2, 0, largest=False)),
        torch.randperm(120, generator=_generator).view(3, 40) / 2,
    ),
    "stable sorts": (
        lambda a, i: (a.sort(stable=True, descending=True), i.sort(stable=True, descending=True)),
        floats(3, 40, scale=1),
        BIG + places(4, 2, 9),
    ),
    "top of one": (lambda a: a.topk(1), floats(3, 1)),
}


@cache
def exported(name):
    function, *inputs = CASES[name]
    return tico.convert(Net(lambda m, *inputs: function(*inputs)), inputs), inputs, function(*inputs)


def assert_each_close(results, expected, tolerance):
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        allowed = tolerance * wanted.is_floating_point()
        torch.testing.assert_close(result, wanted, rtol=allowed, atol=allowed / 16)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2**-6), ("fp32", 1e-5)])
@pytest.mark.parametrize("name", CASES)
def test_emulator_gives_what_pytorch_does(name, precision, tolerance):
    model, inputs, expected = exported(name)
    with ideal_emulator(precision == "fp32"), tico.load(model, device="emulator", precision=precision) as session:
        assert session.report()["host_ops"] == []
        results = session(*inputs)
        assert_each_close(results, expected, tolerance)
        for result in tree_leaves(results):
            result.fill_(1)
        session.run(inputs, out=results)
        assert_each_close(results, expected, tolerance)


@pytest.mark.ttnn
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("name", CASES)
def test_the_mock_accepts(name, precision, mock):
    model, inputs, expected = exported(name)
    with tico.load(model, device="mock", precision=precision) as session:
        assert session.report()["host_ops"] == []
        assert [x.shape for x in tree_leaves(session(*inputs))] == [x.shape for x in tree_leaves(expected)]


def test_a_quotient_is_not_rounded_before_its_floor_is_taken():
    net = Net(lambda m, x, y: (x // y, x // 7))
    program = check(net, torch.tensor([1000.0, -1000.0, 6.0]), torch.tensor([7.0, 3.0, 2.0]))
    assert {call.results[0].dtype.name for call in program.calls if call.function == "ttnn.divide"} == {"FLOAT32"}
