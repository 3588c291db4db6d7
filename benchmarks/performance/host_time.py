"""Host time of a warm run on the mock: a session against the script that `tt-export emit` writes for the same file.

Neither side reads its results back, since the mock never completes a read. Both convert and upload their inputs.
"""

import runpy
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import torch

import tico
from tico.devices.ttnn.chips.mock import open_mock
from tico.runtime.session import loaded_model
from tico.runtime.structure import bind
from tico.standalone.script import SCRIPT, WEIGHTS, Script


def script_model(session, mock, folder):
    """The emitted script's model, on the session's own device."""
    runner = loaded_model(session).latest_runner()
    if runner.program.host_steps:
        raise ValueError("The model has host operators, so no plain script makes the same calls.")
    script = Script(runner.program, loaded_model(session).model.main, mock.arch, mock.ttnn_version)
    (folder / SCRIPT).write_text(script.text)
    torch.save(script.saved, folder / WEIGHTS)
    model = runpy.run_path(str(folder / SCRIPT))["Model"](mock.handle)
    model.download = lambda tensor, shape, dtype: None
    return model


@contextmanager
def timers(path, args=(), kwargs=None):
    """Gives {"ours": ..., "script": ...}. Each takes no arguments and makes one warm run."""
    kwargs = kwargs or {}
    with tico.load(path, device="mock") as session, closing(open_mock()) as mock, tempfile.TemporaryDirectory() as home:
        session(*args, **kwargs)
        inputs, model = bind(loaded_model(session).model.main, args, kwargs), script_model(session, mock, Path(home))
        sides = {"ours": lambda: session(*args, **kwargs), "script": lambda: model(*inputs)}
        launches = set()
        for run in sides.values():
            run()
            before = mock.launch_count()
            run()
            launches.add(mock.launch_count() - before)
        assert len(launches) == 1, f"the two sides launch different operations: {launches}"
        try:
            yield sides
        finally:
            vars(model).clear()  # its tensors must not outlive the device


def medians(sides, rounds):
    """The CPU seconds of each side, which take turns."""
    times = {name: [] for name in sides}
    for _ in range(rounds):
        for name, run in sides.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}
