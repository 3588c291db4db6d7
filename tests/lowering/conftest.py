import pytest

from tico.devices.ttnn.chips.mock import open_mock


@pytest.fixture(scope="module")
def mock():
    """Held open, so that each session need not open it again."""
    device = open_mock()
    yield device
    device.close()
