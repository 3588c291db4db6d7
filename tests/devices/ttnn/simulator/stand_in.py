"""A child process like the simulator's, with the emulator inside, for testing the channel where there is no ttsim.

`ttnn.softmax` aborts in it as ttsim does, and `ttnn.tanh` never returns.
"""

import os
import sys
import time

from tico.devices.ttnn.chips.simulator import worker
from tico.devices.ttnn.emulator import EMULATIONS
from tico.program.calls import FUNCTIONS


class Tensor:
    __module__ = "ttnn"  # so it stays in the child

    def __init__(self, data):
        self.data = data.float()


class StandIn(worker.Worker):
    def start(self, *options):
        pass

    def call(self, name, args, kwargs):
        if name == "ttnn.softmax":
            print("[1234] ERROR: UnsupportedFunctionality: tensix_sfpswap: lreg_c=5", flush=True)
            os._exit(1)
        if name == "ttnn.tanh":
            time.sleep(600)
        args = [item.data if isinstance(item, Tensor) else item for item in args]
        return Tensor(EMULATIONS[name](*args, **FUNCTIONS[name].own_arguments(kwargs)))

    def upload(self, data, spec):
        return Tensor(data)

    def download(self, tensor):
        return tensor.data

    def deallocate(self, tensor):
        tensor.data = None

    def cached_programs(self):
        return 0

    def launch_count(self):
        return len(self._objects)


if __name__ == "__main__":
    worker.serve(StandIn(), *map(int, sys.argv[1:]))
