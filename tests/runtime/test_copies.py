"""Copying and pickling a model, and what a forked child can do with a session."""

import copy
import multiprocessing
import pickle
import threading

import pytest
import torch
from torch import nn

import tico
from tests.support import Function
from tico.runtime.session import loaded_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

X = torch.randn(256, 256)
COPIES = [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))]


def summing():
    return Function(lambda self, x: self.net(self.total.add_(x)), net=nn.Linear(256, 256), total=torch.zeros(256, 256))


@pytest.fixture(scope="module")
def linear():
    module = nn.Linear(256, 256).eval().requires_grad_(False)
    return module, tico.convert(module, (X,))


@pytest.mark.parametrize("copied", COPIES)
def test_a_copy_goes_on_from_the_same_state_by_itself(copied, tmp_path):
    module = summing()
    tico.convert(module, (X,)).save(tmp_path / "m.circle")
    model = copied(tico.CircleModel.load(tmp_path / "m.circle"))
    torch.testing.assert_close(model(X), first := module(X))
    twin, twins_module = copied(model), copy.deepcopy(module)
    for pair, x in (((twin, twins_module), X), ((model, module), -X), ((twin, twins_module), X)):
        torch.testing.assert_close(*(one(x) for one in pair))
    with tico.load(twin, "cpu") as session:  # a new session starts from the saved state
        torch.testing.assert_close(session(X), first)


@pytest.mark.parametrize("copied", COPIES)
def test_a_session_says_what_to_copy_instead(copied, linear):
    with tico.load(linear[1], "cpu") as session, pytest.raises(tico.InputError, match="Pass on the CircleModel"):
        copied(session)


def in_a_child(work):
    """What `work` returns or raises in a forked process."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        try:
            theirs.send(work().numpy())
        except tico.TicoError as error:
            theirs.send(error)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("device", ["cpu", "litert", "emulator"])
def test_a_forked_child_goes_on_with_a_session(device, linear):
    if device == "litert":
        pytest.importorskip("ai_edge_litert")
    with tico.load(linear[1], device) as session:
        session(X)
        actual = torch.from_numpy(in_a_child(lambda: session(-X)))
    torch.testing.assert_close(actual, linear[0](-X), atol=0.05 if device == "emulator" else 1e-5, rtol=0)


def test_a_fork_during_another_threads_call(linear):
    sessions = [tico.load(model, "cpu") for model in (linear[1], tico.convert(summing(), (X,)))]
    inside, done = threading.Event(), threading.Event()

    def call():
        with loaded_model(sessions[0]).lock, loaded_model(sessions[1]).lock:
            inside.set()
            done.wait()

    threading.Thread(target=call).start()
    inside.wait()
    try:
        torch.testing.assert_close(torch.from_numpy(in_a_child(lambda: sessions[0](X))), linear[0](X))
        assert "another thread was in a call" in str(in_a_child(lambda: sessions[1](X)))
    finally:
        done.set()


@pytest.mark.simulator
def test_the_simulator_stays_with_the_parent(linear):
    with tico.load(linear[1], "simulator") as session:
        assert "spawn" in str(in_a_child(lambda: session.close() or session(X)))
        torch.testing.assert_close(session(X), linear[0](X), atol=0.05, rtol=0)


@pytest.mark.ttnn
def test_ttnn_stays_with_the_parent(linear):
    with tico.load(linear[1], "mock") as session:
        for work in (lambda: session(X), lambda: session.close() or tico.load(linear[1], "mock")):
            error = in_a_child(work)
            assert isinstance(error, tico.DeviceError) and "spawn" in str(error)
        assert session(X).shape == X.shape
