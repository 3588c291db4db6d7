"""The cases at the limits of ttnn's kernels, on those kernels."""

import pytest

from tests.lowering.kernel_cases import CASES


@pytest.mark.simulator
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("arch", ["wormhole", "blackhole"])
def test_real_kernels_agree_with_pytorch(arch, name):
    CASES[name].check("simulator", arch)
