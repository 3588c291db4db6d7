"""Several chips of the real ttnn as one Device. ttnn's mesh device makes each call on all of them."""

from __future__ import annotations

from typing import Any

import torch

from tico.lowering.shards import Shards
from tico.lowering.specs import Spec
from tico.runtime.device import Handle
from tico.runtime.ttnn_device import TtnnDevice


class TtnnMesh(TtnnDevice):
    def _open(self, **sizes: int) -> Handle:
        # An n300's default is to dispatch from Ethernet cores, with which ttnn's own checks refuse many of its calls.
        dispatch = self.ttnn.DispatchCoreConfig(self.ttnn.DispatchCoreType.WORKER)
        # The fabric carries the collectives. It must never be on for one chip, where it hangs the board.
        self.ttnn.set_fabric_config(self.ttnn.FabricConfig.FABRIC_1D)
        try:
            return self.ttnn.open_mesh_device(self.ttnn.MeshShape(*self.mesh), dispatch_core_config=dispatch, **sizes)
        except BaseException:
            self.ttnn.set_fabric_config(self.ttnn.FabricConfig.DISABLED)
            raise

    def _stop(self) -> None:
        handle, self.handle = self.handle, None
        self.ttnn.close_mesh_device(handle)
        self.ttnn.set_fabric_config(self.ttnn.FabricConfig.DISABLED)

    def _on_host(self, data: Any, spec: Spec) -> Handle:
        if not isinstance(data, Shards):
            return super()._on_host(data, spec)  # ttnn copies it to every chip
        dtype, layout = self.resolve([spec.dtype, spec.layout])
        mapper = self.ttnn.ShardTensorToMesh(self.handle, dim=0)
        return self.ttnn.from_torch(torch.cat(data.parts), dtype, layout=layout, mesh_mapper=mapper)

    def download(self, tensor: Handle) -> Any:
        return Shards([self.ttnn.to_torch(part) for part in self.ttnn.get_device_tensors(tensor)])
