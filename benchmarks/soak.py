"""Run models many times on the mock, and check that nothing grows.

    python -m benchmarks.soak [--runs 100000] [--minilm-runs 1000]

Exits with 1 if device memory or the program cache changes at all, or host memory by more than a few pages.
"""

from __future__ import annotations

import argparse
import gc
import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tico
from tico.devices.ttnn.chips.chip import TtnnDevice
from tico.devices.ttnn.chips.mock import open_mock

HOST_SLACK_BYTES = 1 << 20  # over 100,000 runs, 10 bytes a run


class Elementwise(torch.nn.Module):
    """The operators and the shape with which row-major loops have hung cards."""

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(torch.exp(torch.tanh(x * y) + x - y))


@dataclass(frozen=True)
class Usage:
    device_bytes: int
    cached_programs: int
    host_bytes: int

    @staticmethod
    def now(mock: TtnnDevice) -> Usage:
        gc.collect()
        ttnn = mock.ttnn
        kinds = ttnn.BufferType.DRAM, ttnn.BufferType.L1, ttnn.BufferType.L1_SMALL
        views = [ttnn.get_memory_view(mock.handle, kind) for kind in kinds]
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return Usage(
            sum(view.total_bytes_allocated_per_bank * view.num_banks for view in views),
            mock.handle.num_program_cache_entries(),
            resident_pages * resource.getpagesize(),
        )


def soak(module: torch.nn.Module, args: tuple[Any, ...], runs: int) -> tuple[Usage, Usage]:
    """The usage after warming up, and after `runs` more runs."""
    with tico.load(tico.convert(module.eval(), args), device="mock", fallback=False) as session:
        mock = open_mock()
        try:
            for _ in range(max(3, runs // 100)):
                session(*args)
            before = Usage.now(mock)
            for _ in range(runs):
                session(*args)
            return before, Usage.now(mock)
        finally:
            mock.close()


def elementwise() -> tuple[torch.nn.Module, tuple[Any, ...]]:
    return Elementwise(), (torch.rand(150, 72), torch.rand(150, 72))


def minilm() -> tuple[torch.nn.Module, tuple[Any, ...]]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return model, (torch.randint(1000, 2000, (1, 128)), torch.ones(1, 128, dtype=torch.int64))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--minilm-runs", type=int, default=1000)
    options = parser.parse_args()
    print("| Model | Runs | Device bytes | Cached programs | Host memory |\n|---|---|---|---|---|")
    grew = False
    for make, runs in ((elementwise, options.runs), (minilm, options.minilm_runs)):
        if runs:
            before, after = soak(*make(), runs)
            growth = after.host_bytes - before.host_bytes
            device = after.device_bytes - before.device_bytes, after.cached_programs - before.cached_programs
            print(f"| {make.__name__} | {runs:,} | {device[0]:+} | {device[1]:+} | {growth / 1024:+.0f} KiB |")
            grew |= any(device) or growth > HOST_SLACK_BYTES
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
