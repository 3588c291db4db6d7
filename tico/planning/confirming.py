"""Holding a plan to the real ttnn: the whole model runs on the mock, with memory in place of its weights."""

from __future__ import annotations

from contextlib import closing
from typing import Any
from unittest.mock import patch

from tico.devices.ttnn.chips.mock import open_mock
from tico.errors import DeviceError
from tico.planning.workloads import Choice, Workload, run_on_zeros


def confirmation(workload: Workload, choice: Choice) -> dict[str, Any]:
    """The figures are one chip's."""
    card, has_fabric = choice.card, workload.options(choice)["parallel"] == "tensor"
    with closing(open_mock(card.arch, card.mesh, has_fabric)) as mock, patch.object(mock, "reads_weights", False):
        try:
            with workload.on_the_mock(choice) as (loaded, entries):
                reports = {name: loaded.prepare(entry).report() for name, entry in entries.items()}
                before = mock.cached_programs()
                run_on_zeros(loaded, [*entries.values()][-1])
                view = mock.ttnn.get_memory_view(mock.handle, mock.ttnn.BufferType.DRAM)
                return {
                    "passed": True,
                    "allocated_bytes": view.total_bytes_allocated_per_bank * view.num_banks,
                    "host_ops": max(len(report["host_ops"]) for report in reports.values()),
                    "new_programs": mock.cached_programs() - before,
                    "launches": {name: report["launches"] for name, report in reports.items()},
                    "seconds": {name: report["estimate"]["seconds"] for name, report in reports.items()},
                }
        except DeviceError as error:
            return {"passed": False, "reason": str(error)}
