"""Rotary frequencies that depend on a sequence's length: LongRoPE and dynamic NTK.

transformers chooses them for a whole call, from its largest position. A step holds several sequences, so here each
token has its own.
"""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tico.generation.settings import Switch


@dataclass
class Rotary:
    """A rotary module's frequencies for one type of layer, or for all."""

    module: Any
    layer_type: str | None
    kind: str

    @property
    def _prefix(self) -> str:
        return f"{self.layer_type}_" if self.layer_type else ""

    @property
    def _settings(self) -> dict[str, Any]:
        settings = self.module.config.rope_parameters
        return settings[self.layer_type] if self.layer_type else settings

    @property
    def grows(self) -> bool:
        """Beyond the switch, dynamic NTK has other frequencies for every length. LongRoPE has one more set."""
        return self.kind != "longrope"

    @property
    def switch(self) -> int:
        """The longest sequence that has the first frequencies."""
        config = self.module.config
        return config.max_position_embeddings if self.grows else self._settings["original_max_position_embeddings"]

    @property
    def longest(self) -> int:
        return int(self.module.config.max_position_embeddings * (self._settings["factor"] if self.grows else 1))

    @contextmanager
    def for_lengths(self, lengths: Tensor | None) -> Iterator[None]:
        """Hold it to the frequencies for `lengths`, one for each token, or else to the first ones."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        module, types = self.module, self.module.rope_type
        chosen = getattr(module, f"{self._prefix}original_inv_freq")
        if lengths is not None:
            length = lengths[:, None] if self.grows else self.switch + 1
            later, _ = ROPE_INIT_FUNCTIONS[self.kind](module.config, seq_len=length, layer_type=self.layer_type)
            chosen = torch.where(lengths[:, None] > self.switch, later, chosen)
        fixed = types | {self.layer_type: "default"} if self.layer_type else "default"
        with patch.dict(module._buffers, {f"{self._prefix}inv_freq": chosen}), patch.object(module, "rope_type", fixed):
            yield

    def can_follow(self) -> bool:
        """Whether the module takes a row of frequencies for each token, and then gives what it does by itself."""
        positions = torch.tensor([[self.switch - 1, self.switch + 9]])
        x, rest = torch.zeros(1), [self.layer_type] if self.layer_type else []
        fresh = copy.deepcopy(self.module)
        try:
            alone = [fresh(x, position.view(1, 1), *rest) for position in positions[0]]
            with self.for_lengths(positions[0] + 1):
                together = self.module(x, positions, *rest)
            torch.testing.assert_close(together, tuple(torch.cat(parts, 1) for parts in zip(*alone)), rtol=0, atol=2e-3)
        except (AssertionError, RuntimeError, TypeError):
            return False
        return True


def varying_rotaries(model: Any) -> list[Rotary]:
    found = []
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if kind == "longrope" or "dynamic" in str(kind):
                found.append(Rotary(module, layer_type, str(kind)))
    return found


def switch_of(model: Any, rotaries: Sequence[Rotary]) -> Switch | None:
    """None if the frequencies never change, or if we cannot follow them."""
    if not rotaries or not all(rotary.can_follow() for rotary in rotaries):
        return None
    # Phi-3's own generation drops its cache at the switch. That of other models keeps the keys as they were turned.
    preparing = inspect.unwrap(type(model).prepare_inputs_for_generation).__code__
    refills = "original_max_position_embeddings" in preparing.co_names
    return Switch(min(rotary.switch for rotary in rotaries), any(rotary.grows for rotary in rotaries), refills)


@contextmanager
def frequencies_for(rotaries: Sequence[Rotary], lengths: Tensor | None) -> Iterator[None]:
    with ExitStack() as patches:
        for rotary in rotaries:
            patches.enter_context(rotary.for_lengths(lengths))
        yield
