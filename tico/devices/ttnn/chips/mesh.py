"""Several chips of the real ttnn as one Device. ttnn's mesh device makes each call on all of them."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from tico.devices.ttnn.chips.chip import TtnnDevice
from tico.devices.ttnn.device import Handle
from tico.errors import DeviceError
from tico.program.per_chip import Shards
from tico.program.specs import Spec


class TtnnMesh(TtnnDevice):
    """The fabric works only on all the chips that ttnn sees, so all are opened, and a smaller mesh is a submesh."""

    def _open(self, **sizes: int) -> Handle:
        ttnn, (rows, columns) = self.ttnn, self.mesh
        # This comes first, since the fabric hangs a board of one chip.
        if (chips := ttnn.get_num_devices()) < rows * columns:
            raise DeviceError(
                f"mesh={self.mesh} needs {rows * columns} chips, and ttnn sees {chips}. "
                "Use a smaller mesh, or more cards: device_id leaves one, and TT_VISIBLE_DEVICES can list several."
            )
        with ExitStack() as undo:
            if self.has_fabric:
                ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
                undo.callback(ttnn.set_fabric_config, ttnn.FabricConfig.DISABLED)
            handle = ttnn.open_mesh_device(dispatch_core_config=self._dispatch_cores(), **sizes)
            undo.callback(ttnn.close_mesh_device, handle)
            if (shape := _shape_around(self.mesh, tuple(handle.shape))) != tuple(handle.shape):
                handle.reshape(ttnn.MeshShape(*shape))
            if shape != self.mesh:
                handle = handle.create_submesh(ttnn.MeshShape(*self.mesh))
                undo.callback(ttnn.close_mesh_device, handle)
            self._undo = undo.pop_all()
        return handle

    def _dispatch_cores(self) -> Any:
        # An n300 dispatches from Ethernet cores. The mock and the simulator cannot, so they give up a row of workers.
        return self.ttnn.DispatchCoreConfig(self.ttnn.DispatchCoreType.WORKER)

    def _stop(self) -> None:
        self.handle = None
        self._undo.close()

    def _on_host(self, data: Any, spec: Spec) -> Handle:
        if not isinstance(data, Shards):
            return super()._on_host(data, spec)  # ttnn copies it to every chip
        dtype, layout = self.resolve([spec.dtype, spec.layout])
        mapper = self.ttnn.ShardTensorToMesh(self.handle, dim=0)
        return self.ttnn.from_torch(torch.cat(data.parts), dtype, layout=layout, mesh_mapper=mapper)

    def download(self, tensor: Handle) -> Any:
        return Shards([self.ttnn.to_torch(part) for part in self.ttnn.get_device_tensors(tensor)])


class CardMesh(TtnnMesh):
    def _dispatch_cores(self) -> Any:
        return None  # ttnn's own choice for the board


def _shape_around(mesh: tuple[int, int], machine: tuple[int, ...]) -> tuple[int, int]:
    """An arrangement of the machine's chips that holds `mesh`: the machine's own, if that does."""
    chips = machine[0] * machine[1]
    for rows in (machine[0], *range(1, chips + 1)):
        if chips % rows == 0 and rows >= mesh[0] and chips // rows >= mesh[1]:
            return rows, chips // rows
    raise DeviceError(f"mesh={mesh} does not fit into chips that are joined as {machine}. Use another shape.")
