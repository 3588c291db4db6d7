"""Programs written by hand, so that a test can break the rules that lowering keeps."""

from tico.lowering.builder import Calls
from tico.lowering.specs import FLOAT32, Spec
from tico.runtime.emulator import Emulator
from tico.runtime.executor import Executor
from tico.runtime.store import Store


def start(shape=(2, 3), dtype=FLOAT32, host_dtype="float32", bounds=None):
    """A builder, and its uploaded input."""
    tt = Calls()
    return tt, tt.upload(tt.input(shape, host_dtype, "x"), Spec(shape, dtype), bounds)


def finish(tt, *results, dtype="float32"):
    tt.program.outputs += [tt.download(result, result.shape, dtype) for result in results]
    return tt.program


def emulated(program, *inputs):
    return Executor(program, Store(Emulator()))(inputs)
