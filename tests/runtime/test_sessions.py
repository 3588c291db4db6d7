"""What a session does on any device that runs a Program, shown on the emulator."""

import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tico
from tests.devices.models import Counter, Mlp, X, converted, two_layers
from tests.zoo import ZOO
from tico.devices.ttnn import device as device_module
from tico.devices.ttnn.emulator import EMULATIONS, Emulator
from tico.errors import DeviceError, TicoWarning
from tico.ir import ops
from tico.lowering.select.registry import RULES

pytestmark = pytest.mark.usefixtures("ideal_emulator")


@pytest.fixture(scope="module")
def mlp():
    return converted(Mlp())


@pytest.fixture
def sine_on_host(monkeypatch):
    monkeypatch.setitem(RULES, ops.SIN, [])


def counting(monkeypatch, method):
    calls, original = [], getattr(Emulator, method)
    monkeypatch.setattr(Emulator, method, lambda *args: calls.append(method) or original(*args))
    return calls


def test_weights_go_to_the_device_once(monkeypatch):
    uploads, module = counting(monkeypatch, "upload"), two_layers()
    with tico.load(converted(module, X), device="emulator", precision="fp32") as session:
        session(X)
        torch.testing.assert_close(session(-X), module(-X))
        report = session.report()
    assert len(uploads) == 4 + 2  # the weights, and the input of each run
    assert (report["host_ops"], report["calls"], report["transfers"]) == ([], 2, 2)
    assert report["weight_bytes"] == 4 * 32 * 32 * 4  # four tiles of float32
    assert "launches" not in report


def test_a_host_operator_is_announced_listed_and_run(mlp, sine_on_host):
    with pytest.warns(TicoWarning, match=r"SIN at .*models\.py:\d+: ttnn has nothing like SIN") as caught:
        session = tico.load(mlp, device="emulator", precision="fp32")
    with session:
        torch.testing.assert_close(session(X), Mlp()(X))
        (listed,) = session.report()["host_ops"]
    assert listed["operator"] == "SIN"
    assert caught.pop(TicoWarning).filename == __file__


def test_without_fallback_a_host_operator_is_refused(mlp, sine_on_host):
    with pytest.raises(DeviceError, match=r"fallback=False.*\n  SIN at .*models\.py"):
        tico.load(mlp, device="emulator", fallback=False)


@pytest.mark.parametrize("trace", [False, True])
def test_state_stays_on_the_device_until_a_reset(trace, monkeypatch):
    captures, replays = counting(monkeypatch, "capture"), counting(monkeypatch, "replay")
    with tico.load(converted(Counter()), device="emulator", precision="fp32", trace=trace) as session:
        for _ in range(2):
            reference = Counter()
            for step in range(3):
                torch.testing.assert_close(session(X + step), reference(X + step))
            session.reset()
        assert session.report()["transfers"] == 2
    assert (len(captures), len(replays)) == ((1, 5) if trace else (0, 0))


@pytest.mark.filterwarnings("ignore::tico.errors.TicoWarning")
def test_a_trace_is_refused_where_the_host_works_between_calls(mlp, sine_on_host):
    with pytest.raises(DeviceError, match=r"trace=True.*SIN"):
        tico.load(mlp, device="emulator", trace=True)


def test_a_timeout_names_the_stuck_call_and_its_line(mlp, monkeypatch):
    unstuck = threading.Event()
    monkeypatch.setitem(EMULATIONS, "ttnn.sin", lambda x: unstuck.wait() and x.sin())
    monkeypatch.setattr(device_module, "_GRACE_SECONDS", 0.01)
    with tico.load(mlp, device="emulator", precision="fp32", timeout=1) as session:
        try:
            with pytest.raises(DeviceError, match=r"timed out after 1 s.*\n  in ttnn\.sin.*\n  from .*models\.py:\d+"):
                session(X)
            with pytest.raises(DeviceError, match="still stuck"):
                session(X)
        finally:
            unstuck.set()
        monkeypatch.setattr(device_module, "_GRACE_SECONDS", 60)
        torch.testing.assert_close(session(X), Mlp()(X))


def test_threads_get_their_own_results(mlp):
    inputs = [X * scale for scale in range(32)]
    with tico.load(mlp, device="emulator", precision="fp32", trace=True) as session, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session, inputs))
    torch.testing.assert_close(results, list(map(Mlp(), inputs)))


@pytest.mark.parametrize("device", ["mock", "ttnn"])
def test_without_ttnn_the_error_says_what_to_install(mlp, device, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "ttnn" else find_spec(name, *rest)
    )
    monkeypatch.setattr("tico.devices.ttnn.chips.chip._chosen", None)
    with pytest.raises(DeviceError, match=r"pip install \"\.\[ttnn\]\""):
        tico.load(mlp, device=device)


@pytest.mark.parametrize("name", ["gpt2", "resnet50", "smollm2"])
def test_the_callers_default_device_changes_nothing(name, tmp_path):
    module, _, inputs = ZOO[name].tiny()
    tico.convert(module, (), inputs).save(tmp_path / "m.circle")
    with torch.device("meta"), tico.load(tmp_path / "m.circle", "emulator", "fp32", fallback=False) as session:
        actual = session(**inputs).logits
    torch.testing.assert_close(actual, module(**inputs).logits, rtol=1e-4, atol=1e-4)
