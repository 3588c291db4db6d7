"""Programs written by hand, so that a test can break the rules that lowering keeps."""

from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.program.builder import Calls
from tico.program.specs import FLOAT32, Spec


def start(shape=(2, 3), dtype=FLOAT32, host_dtype="float32", bounds=None):
    """A builder, and its uploaded input."""
    tt = Calls()
    return tt, tt.upload(tt.input(shape, host_dtype, "x"), Spec(shape, dtype), bounds)


def finish(tt, *results, dtype="float32"):
    tt.program.outputs += [tt.download(result, result.shape, dtype) for result in results]
    return tt.program


def emulated(program, *inputs):
    return Executor(program, Store(Emulator()))(inputs)
