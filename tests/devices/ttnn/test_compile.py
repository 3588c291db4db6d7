"""The mock with the real compiler. A process has one compiler, so what needs SFPI runs this file as a child."""

import os
import subprocess
import sys
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from tests.devices.models import Counter, converted
from tests.program.witness.compile import compile_rows, in_turn
from tests.program.witness.conv import on_host
from tests.program.witness.rows import T
from tests.support import ROOT
from tico.devices.ttnn.chips import sfpi
from tico.devices.ttnn.chips.chip import ttnn_directory
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.device import reason_of
from tico.devices.ttnn.execution.executor import Executor
from tico.devices.ttnn.execution.store import Store
from tico.errors import DeviceError
from tico.program.builder import Calls
from tico.program.specs import DEVICE, ROW_MAJOR, TtnnObject
from tico.program.steps import Call, DeviceTensor
from tico_cli import main

LOG = """TT_THROW @ /project/program.cpp:419: tt::exception
info:
Failed to generate binaries for reader TT_THROW @ /project/build.cpp:149: tt::exception
info:
ncrisc build failed. Log: In file included from ../kernel_includes.hpp:2,
/root/kernels/reader.cpp: In function 'void kernel_main()':
/root/kernels/reader.cpp:79:40: error: static assertion failed
   79 |     static_assert(bytes <= BURST);
/root/kernels/api.hpp:45:33: error: another
backtrace:
 --- libtt_metal.so
"""


def test_a_failed_build_is_told_by_the_compiler_s_first_error():
    assert reason_of(RuntimeError(LOG)) == (
        "the kernel reader does not build: reader.cpp:79:40: error: static assertion failed, "
        "at `static_assert(bytes <= BURST);`"
    )


@pytest.mark.ttnn
def test_check_says_what_it_could_compile(tmp_path, monkeypatch):
    converted(Counter()).save(path := str(tmp_path / "m.circle"))
    monkeypatch.setenv(sfpi.VARIABLE, str(tmp_path))
    plain = CliRunner().invoke(main, ["check", path]).output
    assert "Kernels were not compiled" in plain and "--compile" not in plain
    with monkeypatch.context() as patch:
        patch.setattr("tico.devices.ttnn.chips.chip._chosen", None)
        refused = CliRunner().invoke(main, ["check", path, "--compile"])
    assert refused.exit_code == 2 and sfpi.RELEASES in refused.output

    (compiler := tmp_path / sfpi.COMPILER).parent.mkdir(parents=True)
    compiler.write_text("#!/bin/sh\necho 'g++ (tenstorrent/sfpi:1.2.3[4])'")
    compiler.chmod(0o700)
    assert "--compile builds them with SFPI 1.2.3" in CliRunner().invoke(main, ["check", path]).output
    too_late = CliRunner().invoke(main, ["check", path, "--compile"])
    assert too_late.exit_code == 2 and "placeholder" in too_late.output


def test_rows_take_turns_within_the_budget():
    def fail(device):
        raise DeviceError("no")

    rows = [SimpleNamespace(run=fail)] * 100
    tried, errors = compile_rows(rows, None, deadline=10, clock=count().__next__)
    assert tried == len(errors) == 5
    assert in_turn(range(20), "a") == in_turn(range(20), "a")
    assert {first for commit in range(100) for first in in_turn(range(20), str(commit))[:3]} == set(range(20))


@pytest.mark.ttnn
@pytest.mark.slow
def test_a_kernel_that_does_not_build_fails_on_the_mock(tmp_path):
    try:
        sfpi.find_sfpi(ttnn_directory("mock"))
    except DeviceError:
        pytest.skip("SFPI is not installed")
    converted(Counter()).save(path := str(tmp_path / "m.circle"))
    kept = sfpi.kernels_folder()
    child = subprocess.run(
        [sys.executable, "-m", "tests.devices.ttnn.test_compile", path],
        env=os.environ | {"TT_EXPORT_CACHE": str(kept.parent) if kept else "off"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "Every kernel builds with SFPI" in child.stdout, child.stderr
    reason, call = child.stdout.partition("REFUSED ")[2].splitlines()
    assert "does not build" in reason and "error: static assertion failed" in reason
    assert "ttnn.conv2d(" in call


def too_wide_a_window():
    """A row of this window is longer than the one packet in which the kernel reads it. Lowering would not make it."""
    tt = Calls()
    image = tt.weight("image", torch.zeros(1, 1, 1000, 32).clone, T((1, 1, 1000, 32), layout=ROW_MAJOR).spec)
    weight = tt.weight("weight", torch.zeros(32, 32, 1, 129).clone, on_host(32, 32, 1, 129).spec)
    sizes = {"in_channels": 32, "out_channels": 32, "batch_size": 1, "input_height": 1, "input_width": 1000}
    config = TtnnObject("ttnn.Conv2dConfig")(shard_layout=TtnnObject("ttnn.TensorMemoryLayout.HEIGHT_SHARDED"))
    kwargs = {"input_tensor": image, "weight_tensor": weight, "device": DEVICE, "conv_config": config, **sizes}
    tt.program.steps.append(Call("ttnn.conv2d", (), {**kwargs, "kernel_size": (1, 129)}, (DeviceTensor(image.spec),)))
    return tt.program


if __name__ == "__main__":
    print(CliRunner().invoke(main, ["check", sys.argv[1], "--compile"]).output)
    with closing(open_mock()) as mock, pytest.raises(DeviceError) as refusal:
        Executor(too_wide_a_window(), Store(mock))([])
    print("REFUSED", refusal.value)
