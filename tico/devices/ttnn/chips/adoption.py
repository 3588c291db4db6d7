"""Running on a mesh that other code has opened, and will close."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tico.devices.ttnn.chips.chip import TtnnDevice, shared_device
from tico.devices.ttnn.chips.mesh import TtnnMesh
from tico.devices.ttnn.chips.mock import Mock, MockMesh
from tico.devices.ttnn.device import Handle
from tico.errors import DeviceError


class _Adopted(TtnnDevice):
    compiles = False

    def __init__(self, name: str, handle: Handle, mesh: tuple[int, int]) -> None:
        # This passes over the constructor of a Mock, which would lay out a second machine.
        TtnnDevice.__init__(self, name, {}, can_trace=name != "mock", mesh=mesh)
        self.overlaps_uploads = False  # that needs a second queue
        self._adopted = handle

    def _open(self, **sizes: int) -> Handle:
        return self._adopted

    def _stop(self) -> None:
        self.handle = None


class _AdoptedMesh(_Adopted, TtnnMesh):
    pass


class _AdoptedMock(_Adopted, Mock):
    pass


class _AdoptedMockMesh(_Adopted, MockMesh):
    pass


_KINDS = {"ttnn": (_Adopted, _AdoptedMesh), "mock": (_AdoptedMock, _AdoptedMockMesh)}


@contextmanager
def adopting(name: str, handle: Handle) -> Iterator[None]:
    """Sessions that are opened inside on the device `name`, "ttnn" or "mock", take this handle.

    A mesh of several chips needs its fabric set, and a trace needs a trace region.
    """
    if name == "mock" and not os.environ.get("TT_METAL_MOCK_CLUSTER_DESC_PATH"):
        raise DeviceError("The open mesh is not the mock's. Put `tt-export mock` before the command.")
    rows, columns = handle.shape
    mesh, is_mesh = (rows, columns), rows * columns > 1
    with closing(shared_device(name, lambda: _KINDS[name][is_mesh](name, handle, mesh), mesh, is_mesh)) as device:
        if device.handle is not handle:
            raise DeviceError("This process has opened its chips already, so it cannot take on another mesh.")
        yield
