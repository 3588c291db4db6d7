"""The cases at the limits of ttnn's kernels, on those kernels."""

import pytest

from tests.lowering.kernel_cases import CASES
from tico.runtime.backend import Options
from tico.runtime.simulator import open_simulator

pytestmark = pytest.mark.simulator


@pytest.fixture(scope="module", params=["wormhole", "blackhole"])
def arch(request):
    """Its chip is held open, so that each session need not start it again."""
    device = open_simulator(Options(arch=request.param))
    yield request.param
    device.close()


@pytest.mark.parametrize("name", CASES)
def test_real_kernels_agree_with_pytorch(name, arch):
    CASES[name].check("simulator", arch)
