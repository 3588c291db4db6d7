"""The emulator enforces ttnn's rules for traces, and the Replayer keeps them."""

import pytest
import torch

from tests.devices.ttnn.programs import finish, start
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.emulator.table import Fault
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.devices.ttnn.execution.tracing import Replayer, traceable
from tico.errors import DeviceError
from tico.program.specs import FLOAT32, Spec

X = torch.arange(6.0).reshape(2, 3)
SPEC = Spec((2, 3), FLOAT32)


def test_a_capture_takes_no_transfers():
    device = Emulator()
    tensor = device.upload(X, SPEC)
    with pytest.raises(Fault, match="cannot write from the host"):
        device.capture(lambda: device.upload(X, SPEC))
    with pytest.raises(Fault, match="cannot read to the host"):
        device.capture(lambda: device.download(tensor))


def test_a_capture_needs_a_warm_run():
    tt, x = start()
    executor = Executor(finish(tt, tt.exp(x)), Store(Emulator()))
    slots = executor.start([X])
    executor.run(executor.plan[:1], slots)
    with pytest.raises(DeviceError, match="must have run once"):
        executor.device.capture(lambda: executor.run(executor.plan[1:2], slots))


def test_a_replay_overwrites_buffers_allocated_after_the_capture():
    device = Emulator()
    before = device.upload(X, SPEC)
    trace = device.capture(lambda: None)
    after = device.upload(X, SPEC)
    device.replay(trace)
    assert torch.equal(device.download(before), X)
    assert device.download(after).isnan().all()


def test_a_download_that_is_overwritten_later_still_gives_the_earlier_value():
    tt, x = start()
    finish(tt, x)
    program = finish(tt, tt.neg(x, output_tensor=x))
    replayer = Replayer(Executor(traceable(program), Store(Emulator())))
    for scale in (1, 2, 3):
        torch.testing.assert_close(replayer([X * scale]), [X * scale, -X * scale])


def test_weights_uploaded_after_a_capture_survive():
    store = Store(Emulator())

    def scaled_by(number):
        tt, x = start()
        program = finish(tt, tt.multiply(x, tt.weight(number, lambda: torch.full((2, 3), number), SPEC)))
        return Replayer(Executor(traceable(program), store))

    double = scaled_by(2.0)
    double([X])
    double([X])
    triple = scaled_by(3.0)
    for step in range(3):
        torch.testing.assert_close(double([X + step]) + triple([X + step]), [2 * (X + step), 3 * (X + step)])
