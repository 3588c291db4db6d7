"""A mesh that is smaller than the machine, on mocks of 4 and 8 Blackholes. Each runs this file as a child."""

import json
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tico.devices.ttnn.chips.boards import BOARDS
from tico.devices.ttnn.chips.mock import MockMesh
from tico.errors import DeviceError

LINKS = {
    4: [(0, 1, 4), (2, 3, 4), (0, 2, 8), (1, 3, 8)],
    8: [(a, a + 1, 4) for a in (0, 2, 4, 6)] + [(1, 2, 6), (5, 6, 6)] + [(a, a + 4, 8) for a in range(4)],
}
"""Two chips and the first of the channels between them, for a grid of two rows."""


class Machine:
    def __init__(self, chips):
        self.chips = chips

    def cluster_description(self):
        p150, chips = BOARDS["blackhole", 1], range(self.chips)
        lanes = range(4 if self.chips == 4 else 2)
        return json.dumps(
            {
                "boards": [[{"board_id": p150.board_id + n}, {"board_type": "p150"}, {"chips": [n]}] for n in chips],
                "arch": dict.fromkeys(chips, "blackhole"),
                "chips": {},
                "chips_with_mmio": [{n: n} for n in chips],
                "ethernet_connections": [
                    [{"chip": n, "chan": first + lane} for n in ends]
                    for *ends, first in LINKS[self.chips]
                    for lane in lanes
                ],
                "harvesting": {n: {"noc_translation": True, **p150.harvesting} for n in chips},
            }
        )


def opened(machine, mesh, fabric):
    machine.mesh = tuple(mesh)
    try:
        machine.open(fabric)
    except DeviceError as error:
        return str(error)
    ttnn = machine.ttnn
    x = ttnn.from_torch(torch.zeros(1, 1, 32, 256), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=machine.handle)
    parts = len(ttnn.get_device_tensors(ttnn.all_reduce(x) if fabric else ttnn.add(x, x)))
    found = [list(machine.handle.shape), parts, ttnn.get_fabric_config() != ttnn.FabricConfig.DISABLED]
    del x
    machine.close()
    return found


@pytest.mark.ttnn
@pytest.mark.parametrize(
    ("chips", "meshes", "refused", "reason"),
    [(4, [[1, 2], [1, 4], [2, 2]], [1, 8], "needs 8 chips, and ttnn sees 4"), (8, [[1, 2], [2, 2]], [3, 3], "sees 8")],
)
def test_any_mesh_that_fits_opens_with_and_without_the_fabric(chips, meshes, refused, reason):
    tries = [(mesh, fabric) for fabric in (False, True) for mesh in meshes]
    command = [
        sys.executable,
        "-m",
        "tests.lowering.mesh.test_submeshes",
        str(chips),
        json.dumps([(refused, True), *tries]),
    ]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    refusal, *found = json.loads(child.stdout.splitlines()[-1])
    assert reason in refusal
    assert found == [[mesh, mesh[0] * mesh[1], fabric] for mesh, fabric in tries]


if __name__ == "__main__":
    mock = MockMesh(Machine(int(sys.argv[1])))
    print(json.dumps([opened(mock, *one) for one in json.loads(sys.argv[2])]))
