"""Random chains of operators that move and mix axes: on a mesh each is right, or refused."""

import random

import pytest
import torch

import tico
from tico.ir import Builder, DType, Entry, Graph, Model, Parameter, Tree, Value, ops

# A chain may need the host, which is not what is tested here.
pytestmark = [pytest.mark.filterwarnings("ignore::tico.TicoWarning"), pytest.mark.usefixtures("ideal_emulator")]


def _reshape(g, x, axis, rng):
    sizes, left = [], x.numel
    for _ in range(rng.randint(1, 3)):
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    return g.reshape(x, (*sizes, left))


def _narrow(g, x, axis, rng):
    size = rng.choice([max(1, x.shape[axis] // 2), rng.randint(1, x.shape[axis])])
    return g.narrow(x, axis, rng.choice([0, x.shape[axis] - size]), size)


def _linear(g, x, width):
    weight, bias = torch.randn(width, x.shape[-1]) / x.shape[-1] ** 0.5, torch.randn(width)
    return g.op(ops.FULLY_CONNECTED, x, g.tensor(weight), g.tensor(bias))


STEPS = [
    _reshape,
    _narrow,
    lambda g, x, axis, rng: g.move_axis(x, axis, rng.randrange(x.rank)),
    lambda g, x, axis, rng: g.concat([x, g.op(ops.TANH, x)], axis),
    lambda g, x, axis, rng: g.add(x, g.reduce(ops.MEAN, x, [axis], keep_dims=True)),
    lambda g, x, axis, rng: g.at_rank(g.reduce(ops.REDUCE_MAX, x, [axis]), max(2, x.rank - 1)),
    lambda g, x, axis, rng: g.on_last_axis(ops.SOFTMAX, x, axis),
    lambda g, x, axis, rng: g.op(ops.CUMSUM, x, axis=axis),
    lambda g, x, axis, rng: g.op(ops.TILE, x, multiples=tuple(1 + (i == axis) for i in range(x.rank))),
    lambda g, x, axis, rng: g.pad(x, [(0, x.shape[i] * (i == axis)) for i in range(x.rank)]),
    lambda g, x, axis, rng: g.gather(x, g.tensor(torch.randint(x.shape[axis], (2,))), axis),
    lambda g, x, axis, rng: g.mul(x, g.tensor(torch.randn(x.shape[axis:]))),
    lambda g, x, axis, rng: g.matmul(g.op(ops.TANH, x), x, **{rng.choice(["adjoint_lhs", "adjoint_rhs"]): True}),
]


def random_model(seed):
    rng = random.Random(seed)
    g, x = Builder(), Value((rng.choice([2, 3, 4]), 4, 4), DType.FLOAT32, name="x")
    y = _linear(g, x, 8)
    for _ in range(3):
        y = rng.choice(STEPS)(g, y, rng.randrange(y.rank), rng)
    y, tree = _linear(g, y, 4), Tree("tensor", 0)
    entry = Entry(Graph([x], g.nodes, [y]), [Parameter("x", tree)], tree, ["y"])
    return tico.CircleModel(Model({"forward": entry})), torch.randn(x.shape)


@pytest.mark.parametrize(("parallel", "refusal"), [("data", "batch cannot be split"), ("tensor", "no pair")])
def test_a_random_chain_is_right_or_refused(parallel, refusal, count=150):
    accepted = 0
    for seed in range(count):
        model, x = random_model(seed)
        try:
            session = tico.load(model, "emulator", "fp32", mesh=(1, 2), parallel=parallel)
        except tico.TicoError as error:
            assert refusal in str(error), f"seed {seed}"
            continue
        with session:
            torch.testing.assert_close(session(x), model(x), rtol=1e-3, atol=1e-3, msg=f"seed {seed}")
        accepted += 1
    assert count / 10 < accepted < count
