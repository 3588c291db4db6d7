"""Meshes on each machine of the mock, also smaller ones than the machine. Each runs this file as a child."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tico.devices.ttnn.chips.boards import BOARDS
from tico.devices.ttnn.chips.mock import MockMesh
from tico.errors import DeviceError
from tico.program.target import target_of

slow = pytest.mark.slow


def opened(machine, mesh, fabric):
    machine.mesh = tuple(mesh)
    try:
        machine.open(fabric)
    except DeviceError as error:
        return str(error)
    ttnn, grid = machine.ttnn, machine.handle.compute_with_storage_grid_size()
    x = ttnn.from_torch(torch.zeros(1, 1, 32, 256), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=machine.handle)
    parts = len(ttnn.get_device_tensors(ttnn.all_reduce(x) if fabric else ttnn.add(x, x)))
    rows, columns = target_of(machine.arch, machine.mesh).grid
    has_grid = grid.y >= rows and grid.x >= columns
    found = [list(machine.handle.shape), parts, ttnn.get_fabric_config() != ttnn.FabricConfig.DISABLED, has_grid]
    del x
    machine.close()
    return found


@pytest.mark.ttnn
@pytest.mark.parametrize(
    ("arch", "chips", "meshes"),
    [
        ("blackhole", 4, [[1, 2], [1, 4], [2, 2]]),
        ("wormhole", 8, [[1, 8], [2, 2]]),
        pytest.param("blackhole", 2, [[1, 2]], marks=slow),
        pytest.param("blackhole", 8, [[1, 8], [2, 2]], marks=slow),
        pytest.param("wormhole", 4, [[1, 4], [2, 2]], marks=slow),
        pytest.param("wormhole", 32, [[8, 4], [4, 4]], marks=slow),
    ],
)
def test_any_mesh_that_fits_opens_with_and_without_the_fabric(arch, chips, meshes):
    tries = [(mesh, fabric) for fabric in (False, True) for mesh in meshes]
    arguments = arch, str(chips), json.dumps([([3, chips], True), *tries])
    command = [sys.executable, "-m", "tests.lowering.mesh.test_submeshes", *arguments]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    refusal, *found = json.loads(child.stdout.splitlines()[-1])
    assert f"needs {3 * chips} chips, and ttnn sees {chips}" in refusal
    assert found == [[mesh, mesh[0] * mesh[1], fabric, True] for mesh, fabric in tries]


if __name__ == "__main__":
    mock = MockMesh(BOARDS[sys.argv[1], int(sys.argv[2])])
    print(json.dumps([opened(mock, *one) for one in json.loads(sys.argv[3])]))
