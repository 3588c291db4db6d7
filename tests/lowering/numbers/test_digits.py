"""What flows into an index, a rounding or an angle keeps its digits at the default precision, and nothing else pays."""

import random

import pytest
import torch
from torch import nn

import tico
from tests.fuzz.files import Parts
from tests.lowering.harness import Net, assert_close, check, program_of
from tests.lowering.numbers.digit_cases import CASES, boxes, overlap
from tico.program.specs import BFLOAT16


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["emulator", pytest.param("simulator", marks=pytest.mark.simulator)])
def test_cases(device, name):
    CASES[name].check(device)


def agrees_over(calls, module, x, tolerance=0.01):
    with tico.load(tico.convert(module, (x,)), "emulator", fallback=False) as session:
        for _ in range(calls):
            assert_close(session(x), module(x), tolerance)


def test_a_phase_accumulates():
    agrees_over(20, Net(lambda m, step: m.phase.add_(step).sin(), phase=torch.rand(8) * 500), torch.rand(8) * 30)


def test_a_float_counter_goes_beyond_256():
    agrees_over(20, Net(lambda m, x: x / m.count.add_(1), count=torch.tensor(250.0)), torch.randn(4))


def test_a_slow_average_moves():
    agrees_over(30, Net(lambda m, x: m.mean.lerp_(x, 0.001) * 1, mean=torch.ones(4)), torch.full((4,), 2.0))


def test_entry_points_agree_on_the_format_of_their_state():
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("time", torch.zeros(3))

        def set(self, time):
            return self.time.copy_(time * 3) * 1

        def read(self, scale):
            return self.time.sin() * scale

    clock, time, scale = Clock().eval(), torch.tensor([501.0, 733.3, 90.7]), torch.ones(3)
    with tico.load(tico.convert_methods(clock, {"set": (time,), "read": (scale,)}), "emulator", fallback=False) as s:
        s.run((time,), entry="set")
        clock.set(time)
        assert_close(s.run((scale,), entry="read"), clock.read(scale), 0.01)


def test_layers_beside_coordinates_stay_in_bfloat16():
    def forward(m, x):
        return m.first(x), x.floor(), (m.second(m.norm(x + m.first(x))) * 2).sin()

    net = Net(forward, first=nn.Linear(32, 32), norm=nn.LayerNorm(32), second=nn.Linear(32, 8))
    layers = [call for call in check(net, torch.randn(4, 32)).calls if call.function.endswith(("linear", "norm"))]
    assert len(layers) == 3 and {x.dtype for call in layers for x in call.operands} == {BFLOAT16}


def test_a_cache_stays_in_bfloat16():
    net = Net(lambda m, rows, at: m.cache.index_copy_(0, at, rows) * 2, cache=torch.zeros(8, 4))
    program = program_of(tico.convert(net, (torch.randn(2, 4), torch.tensor([1, 5]))))
    assert [state.tensor.dtype for state in program.states] == [BFLOAT16]


def test_a_model_in_bfloat16_rounds_as_pytorch_does():
    x = (torch.rand(50) * 9).bfloat16()
    with tico.load(tico.convert(Net(lambda m, x: (x * 100).long()), (x,)), "emulator", fallback=False) as session:
        assert torch.equal(session(x), (x * 100).long())


@pytest.mark.parametrize("suffix", ["circle", "tflite"])
def test_the_file_keeps_what_the_example_showed(tmp_path, suffix):
    net, path = Net(lambda m, *args: overlap(*args)), tmp_path / f"boxes.{suffix}"
    count = {0: torch.export.Dim("count", min=2)}
    tico.convert(net, boxes(), dynamic_shapes={"inputs": (count, count)}).save(path)
    assert Parts(path.read_bytes()).notes["format"] == 2
    others = torch.rand(6, 4) * 20 + torch.tensor([0, 0, 50, 50]), torch.tensor([70, 70, 5, 5, 70, 0])
    with tico.load(path, "emulator", fallback=False) as session:
        assert_close(session(*others), net(*others), 0.01)


@pytest.mark.parametrize("function", [lambda x: (x - 0.45) / 0.22, lambda x: (x * 1000).sin()])
def test_other_files_keep_version_1(tmp_path, function):
    tico.convert(Net(lambda m, x: function(x)), (torch.rand(3, 40),)).save(path := tmp_path / "plain.circle")
    assert Parts(path.read_bytes()).notes["format"] == 1


# On quarters below 2^20 these steps are exact in float32 in any order, so the integers must be equal.
STEPS = {
    "scale": lambda x, y: x * 3,
    "shift": lambda x, y: x + 301.25,
    "subtract": lambda x, y: x - y,
    "largest": lambda x, y: torch.maximum(x, y),
    "clamp": lambda x, y: x.clamp(-700.5, 1900.75),
    "choose": lambda x, y: torch.where(x > y, x + 1, y - 1),
    "size": lambda x, y: x.abs(),
    "flip": lambda x, y: x.flip(0),
    "turn": lambda x, y: x.T,
    "join": lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    "running sum": lambda x, y: x.cumsum(1),
    "sum": lambda x, y: x.sum(0) - y,
    "below the top": lambda x, y: x.amax(1, keepdim=True) - x,
    "product": lambda x, y: x @ (torch.eye(4) + torch.eye(4).roll(1, 0)),
    "round": lambda x, y: x.round() + 1 - y,
    "wrap": lambda x, y: x % 512,
    "sort": lambda x, y: x.sort(1).values,
}
ENDS = {
    "integer": lambda x, table: x.long(),
    "floor": lambda x, table: x.floor().int(),
    "cell": lambda x, table: (x // 8).long(),
    "lookup": lambda x, table: table[x.long() % len(table)],
    "place": lambda x, table: x.argmax(1),
    "count": lambda x, table: (x > 401).sum(1),
    "angle": lambda x, table: x.cos(),
}


@pytest.mark.parametrize("seed", [*range(14), *(pytest.param(n, marks=pytest.mark.slow) for n in range(14, 200))])
def test_random_index_arithmetic(seed):
    choose = random.Random(seed)
    steps, end = choose.choices(list(STEPS), k=choose.randint(1, 4)), list(ENDS)[seed % len(ENDS)]

    def forward(m, x, y):
        for step in steps:
            x = STEPS[step](x, y)
        return ENDS[end](x, m.table)

    net = Net(forward, table=torch.randn(97))
    # The example is all zeros, so that only the operators can show the need.
    model = tico.convert(net, (torch.zeros(4, 4), torch.zeros(4, 4)))
    inputs = torch.randint(1400, 1800, (2, 4, 4), generator=torch.Generator().manual_seed(seed)) / 4
    with tico.load(model, "emulator", fallback=False) as session:
        torch.testing.assert_close(
            session(*inputs), net(*inputs), rtol=0.01 * (end in ("lookup", "angle")), atol=0.01, msg=f"{steps}, {end}"
        )
