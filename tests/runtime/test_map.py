"""`session.map`, and traces that live side by side."""

import itertools

import pytest
import torch
from torch import nn

import tico
from tests.devices.models import Counter, Mlp, X, converted
from tests.runtime.test_sessions import counting
from tests.support import Function
from tico.devices.ttnn.emulator import Emulator
from tico.ir import ops
from tico.lowering.select.registry import RULES

pytestmark = pytest.mark.usefixtures("ideal_emulator")
BATCHES = [X * scale for scale in range(1, 8)]


@pytest.fixture(scope="module")
def mlp():
    return tico.convert(Mlp().eval(), (X,), dynamic_shapes=({0: torch.export.Dim("rows", max=64)},))


def traced(model, **options):
    return tico.load(model, "emulator", "fp32", trace=True, **options)


@pytest.mark.parametrize(
    ("options", "overlapped"),
    [
        ({"device": "cpu"}, 0),
        ({"device": "emulator"}, 0),
        ({"device": "emulator", "trace": True}, len(BATCHES) - 1),
        ({"device": "emulator", "trace": True, "timeout": 60}, 0),
        ({"device": "emulator", "trace": True, "mesh": (1, 2)}, 0),
    ],
    ids=str,
)
def test_each_batch_gets_its_result(mlp, options, overlapped, monkeypatch):
    started = counting(monkeypatch, "start_replay")
    batches = [*BATCHES[:4], (BATCHES[4],), {"x": BATCHES[5]}, BATCHES[6].numpy()]
    with tico.load(mlp, precision="fp32", **options) as session:
        torch.testing.assert_close(list(session.map(batches)), list(map(Mlp(), BATCHES)))
    assert len(started) == overlapped


def test_a_batch_is_uploaded_while_the_one_before_it_is_queued(mlp, monkeypatch):
    queued, write_ahead = [], Emulator.write_ahead
    monkeypatch.setattr(Emulator, "write_ahead", lambda *a: queued.append(len(a[0]._queued)) or write_ahead(*a))
    with traced(mlp) as session:
        list(session.map(BATCHES))
    assert queued[-4:] == [1] * 4


def test_a_model_with_state_takes_no_batch_ahead():
    reference = Counter()
    with traced(converted(Counter())) as session:
        for result, x in zip(itertools.islice(session.map(BATCHES), 4), BATCHES):
            torch.testing.assert_close(result, reference(x))
        torch.testing.assert_close(session(X), reference(X))


@pytest.mark.filterwarnings("ignore::tico.errors.TicoWarning")
def test_an_endless_source_may_reuse_its_tensor(monkeypatch):
    monkeypatch.setitem(RULES, ops.SIN, [])
    module, taken = Function(lambda x: (x, x.exp(), (x * 2).sin(), x.sin())), []

    def source():
        x = torch.empty_like(X)
        for scale in itertools.count(1):
            taken.append(scale)
            yield x.copy_(X * scale)

    with traced(converted(module)) as session:
        results = session.map(source())
        assert not taken
        torch.testing.assert_close(list(itertools.islice(results, 7)), list(map(module, BATCHES)))
    assert len(taken) == 8


@pytest.mark.parametrize("bad", [torch.tensor([[1, 2, 99]]), torch.zeros(1, 3), "text", None], ids=str)
def test_a_bad_batch_fails_after_the_results_before_it(bad):
    module, good = nn.Embedding(10, 8), [torch.tensor([[n, 2, 3]]) for n in range(5)]
    with traced(converted(module, good[0])) as session:
        results = []
        with pytest.raises(tico.InputError):
            results.extend(session.map([*good, bad, *good]))
        torch.testing.assert_close(results, list(map(module, good)))
        torch.testing.assert_close(list(session.map(good)), results)


def test_maps_and_calls_may_interleave_and_be_abandoned(mlp):
    module, others = Mlp(), [-x[:2] if place % 3 else -x for place, x in enumerate(BATCHES)]
    with traced(mlp) as session:
        for x, y, first, second in zip(BATCHES[:-1], others, session.map(BATCHES), session.map(others)):
            torch.testing.assert_close([first, second, session(x + 1)], [module(x), module(y), module(x + 1)])
        late = session.map(BATCHES)
        next(late)
    torch.testing.assert_close(next(late), module(BATCHES[1]))  # it was under way when the session closed
    with pytest.raises(tico.InputError, match="closed"):
        next(late)


@pytest.mark.parametrize("batches", [X, {"x": X}, 3])
def test_one_batch_is_no_list_of_them(mlp, batches):
    with tico.load(mlp, "cpu") as session, pytest.raises(tico.InputError, match="call the session"):
        session.map(batches)


@pytest.mark.parametrize("can_fence", [True, False])
def test_a_new_shape_leaves_the_other_traces(mlp, can_fence, monkeypatch):
    if not can_fence:
        monkeypatch.setattr(Emulator, "fence_traces", lambda self: False)
    captures, module = counting(monkeypatch, "capture"), Mlp()
    with traced(mlp) as session:
        for newest in range(2, 12):
            for rows in (newest, *range(2, newest + 1)):
                x = torch.randn(rows, 8)
                torch.testing.assert_close(session(x), module(x))
    assert (len(captures) == 10) == can_fence
