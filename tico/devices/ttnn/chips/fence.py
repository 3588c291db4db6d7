"""Keeps new buffers out of the DRAM in which traces have their temporaries.

ttnn's allocator takes that memory for free, although each replay writes to it. So before anything lasting is allocated,
placeholders fill every hole up to the highest address that a trace uses. They go again for the next capture, and all
traces share the same memory.
"""

from __future__ import annotations

from typing import Any

_WORD_BYTES = 4
_MOST_OF_FREE_DRAM = 0.25


class Fence:
    def __init__(self, ttnn: Any, handle: Any) -> None:
        self._ttnn, self._handle = ttnn, handle
        self._ends: dict[int, int] = {}
        """For each trace, by its identity, the end of what it uses of each bank."""
        self._placeholders: list[Any] = []
        self._stands = False

    def begin_capture(self) -> None:
        self._take_down()
        # Only ttnn's record of its allocations shows the buffers that a call makes for itself.
        self._ttnn._ttnn.graph.begin_graph_capture(self._ttnn.graph.RunMode.NORMAL)

    def end_capture(self, trace: Any) -> None:
        nodes = self._ttnn._ttnn.graph.end_graph_capture()
        buffers = [node["params"] for node in nodes if node["node_type"].startswith("buffer")]
        ends = (int(x["address"]) + int(x.get("max_size_per_bank", 0)) for x in buffers if _is_placed_in_dram(x))
        self._ends[id(trace)] = max(ends, default=0)

    def release(self, trace: Any) -> None:
        """Its results leave holes, which may lie where other traces write."""
        self._ends.pop(id(trace), None)
        self._take_down()

    def put_up(self) -> bool:
        """False if that would take too much of the DRAM that is left."""
        if not self._stands:
            holes, free = self._holes()
            if sum(holes) > _MOST_OF_FREE_DRAM * free:
                return False
            # The allocator may put one into another hole than it was cut for.
            while holes:
                self._placeholders += map(self._placeholder, holes)
                holes, _ = self._holes()
            self._stands = True
        return True

    def _take_down(self) -> None:
        self._placeholders, self._stands = [], False

    def _holes(self) -> tuple[list[int], int]:
        """The sizes of the free blocks that a trace may write to, and all that is free, in bytes of one bank."""
        ttnn, dram = self._ttnn, self._ttnn.BufferType.DRAM
        view = ttnn.get_memory_view(self._handle, dram)
        end = max(self._ends.values(), default=0) - ttnn.get_allocator_base_address(self._handle, dram)
        free = [(int(block["address"]), int(block["size"])) for block in view.block_table if block["allocated"] == "no"]
        return [min(size, end - start) for start, size in free if start < end], view.total_bytes_free_per_bank

    def _placeholder(self, size: int) -> Any:
        """One page, which takes that many bytes of every bank."""
        ttnn = self._ttnn
        shape = ttnn.Shape([1, -(-size // _WORD_BYTES)])
        return ttnn.allocate_tensor_on_device(
            shape, ttnn.uint32, ttnn.ROW_MAJOR_LAYOUT, self._handle, ttnn.DRAM_MEMORY_CONFIG
        )


def _is_placed_in_dram(buffer: dict[str, Any]) -> bool:
    return buffer.get("type") == "DRAM" and "address" in buffer
