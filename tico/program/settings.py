"""The choices that decide which Program a Graph becomes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tico.program.target import Target, target_of


@dataclass(frozen=True)
class Settings:
    precision: str = "bf16"
    overrides: Mapping[str, str] = field(default_factory=dict)
    """The modules that have another precision, by path."""
    arch: str | None = None
    """None leaves the choice to the device."""
    mesh: tuple[int, int] | None = None
    parallel: str = "data"
    float32_state: frozenset[str] | None = None
    """The states that are float32 at any precision, where Programs share them. None leaves it to the one Graph."""
    optimize: bool = True
    """False gives the plain plan, without placement."""
    assumes_alignment: bool = True
    """Whether a prefill is taken to start where ttnn's kernels can. The Program's Guard then says where that is."""

    @property
    def chips(self) -> int:
        return self.mesh[0] * self.mesh[1] if self.mesh else 1

    @property
    def target(self) -> Target:
        return target_of(self.arch, self.mesh)

    @property
    def formats(self) -> dict[str, str]:
        return {"": self.precision, **self.overrides}
