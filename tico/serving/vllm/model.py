"""The model class that the plugin drives. vLLM schedules, owns the page tables and samples; this computes logits."""

from __future__ import annotations

import json
import math
import warnings
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from tico.devices.registry import DEVICES
from tico.devices.ttnn.chips.adoption import adopting
from tico.errors import DeviceError, InputError, TicoWarning
from tico.generation.engine.opening import open_runner
from tico.generation.engine.runner import Row, Runner
from tico.generation.entries import STEP
from tico.generation.settings import PAGE_SIZE
from tico.runtime.circle_model import open_model
from tico.serving.vllm.folder import KEY, fingerprint, longest_for

_AGAIN = "Write the folder again with `tt-export vllm`."


class CircleForCausalLM:
    """The methods are in the order in which the plugin calls them. Folders name this class, so it keeps its path."""

    model_capabilities = {"supports_prefix_caching": True}

    _runner: Runner
    _pages_in_block: int

    def __init__(
        self, ours: dict[str, Any], mesh_device: Any, sequences: int, longest: int, vllm_config: Any = None
    ) -> None:
        """`ours` is our part of the folder's config.json."""
        self._model = model = open_model(ours["file"])
        self._device, self._options = ours["device"], ours["options"]
        self._mesh_device, self._sequences, self._longest = mesh_device, sequences, longest
        most = longest_for(model, longest)
        if fingerprint(model) != ours["fingerprint"]:
            raise InputError(f"{ours['file']} no longer has the tokenizer and settings of the folder. {_AGAIN}")
        if longest > most:
            raise InputError(f"The file takes {most} tokens in vLLM, and not {longest}. Give --max-model-len {most}.")
        self._is_paged = STEP in model.entries
        if sequences > 1 and not self._is_paged:
            raise InputError("The file has a cache for one sequence. Give --max-num-seqs 1, or export it again.")
        if not DEVICES[self._device].gives_numbers:
            warnings.warn("The mock gives no numbers, so vLLM's answers mean nothing.", TicoWarning, stacklevel=2)

    @classmethod
    def initialize_vllm_model(
        cls,
        hf_config: Any,
        mesh_device: Any,
        max_batch_size: int,
        max_seq_len: int,
        tt_data_parallel: int = 1,
        optimizations: str | None = None,
    ) -> CircleForCausalLM:
        if not hasattr(hf_config, KEY):
            raise InputError(f"The model's config.json names no Circle file. {_AGAIN}")
        if tt_data_parallel != 1:
            raise InputError("The file cannot run as lanes of one process. Give each replica a process of its own.")
        if optimizations is not None:
            raise InputError("The plugin's `optimizations` do not apply. Give --precision to `tt-export vllm` instead.")
        return cls(getattr(hf_config, KEY), mesh_device, max_batch_size, max_seq_len)

    @classmethod
    def get_max_tokens_all_users(cls, model_name: str, max_model_len: int = 0, **_: Any) -> int:
        """`model_name` is the folder."""
        return max(json.loads(Path(model_name, "config.json").read_bytes())[KEY]["cache_tokens"], max_model_len)

    def allocate_kv_cache(self, shape: Sequence[int], dtype: Any, num_layers: int) -> Runner:
        """Load the model, since its cache is its state. vLLM chooses the blocks, and the file all else."""
        blocks, _, block_size, _ = shape
        page_size, options = math.gcd(block_size, PAGE_SIZE), dict(self._options)
        if self._is_paged and page_size < PAGE_SIZE and DEVICES[self._device].runs_programs:
            raise InputError(f"A chip needs whole tiles, and a block has {block_size} tokens. Give --block-size 32.")
        self._pages_in_block = block_size // page_size
        needs_mesh = self._device in ("ttnn", "mock")
        if needs_mesh and self._mesh_device.get_num_devices() > 1:
            options |= {"mesh": tuple(self._mesh_device.shape), "parallel": "tensor"}
        # vLLM gives block 0 to no sequence, and so page 0 is free for padding, as the Runner needs it.
        tokens = blocks * block_size - page_size if self._is_paged else None
        with adopting(self._device, self._mesh_device) if needs_mesh else nullcontext():
            runner = open_runner(
                self._model, self._device, self._sequences, tokens, self._longest, page_size, **options
            )
        weakref.finalize(self, runner.loaded.close)
        self._runner = runner
        return runner

    def warmup_model_prefill(self, **_: Any) -> None:
        """Loading has compiled and traced every shape."""

    warmup_model_decode = warmup_model_prefill

    def prefill_forward(
        self, tokens: Tensor, page_table: Tensor, prompt_lens: Any, start_pos: Any = None, **_: Any
    ) -> Tensor:
        """Each row has its first `start_pos` tokens in blocks that it shares, and ends at `prompt_lens`."""
        ends = list(map(int, prompt_lens))
        starts = [0] * len(ends) if start_pos is None else list(map(int, start_pos))
        logits = {}
        # A row may share blocks that another row of this call has yet to fill. That one starts earlier.
        for place in sorted(range(len(ends)), key=starts.__getitem__):
            start, end = starts[place] - starts[place] % self._runner.grain, ends[place]
            row = Row(tokens[place, start:end].tolist(), start, self._pages(page_table[place], end))
            logits[place] = self._runner.prefill_all(row)
        return self._checked(torch.stack([logits[place] for place in range(len(ends))]))

    def decode_forward(self, tokens: Tensor, page_table: Tensor, start_pos: Tensor, **_: Any) -> Tensor:
        """Idle rows have the position -1."""
        active, most = (start_pos >= 0).nonzero()[:, 0], self._runner.most_rows
        given = zip(tokens[active].tolist(), start_pos[active].tolist(), page_table[active])
        rows = [Row(token, position, self._pages(blocks, position + 1)) for token, position, blocks in given]
        logits = self._checked(
            torch.cat([self._runner.decode(rows[at : at + most]) for at in range(0, len(rows), most)])
        )
        return logits.new_zeros(len(tokens), *logits.shape[1:]).index_copy_(0, active, logits)

    def forward(self, input_ids: Any = None, positions: Any = None) -> NoReturn:
        """vLLM knows a generator of text by these three names, and by `vllm_config` above. The plugin calls none."""
        raise InputError("This model runs only through Tenstorrent's plugin for vLLM. Install vllm-tt-plugin.")

    embed_input_ids = compute_logits = forward

    def _pages(self, blocks: Tensor, length: int) -> list[int]:
        """Only those that hold `length` tokens. A row's tail may name others' blocks, which padding would spoil."""
        count, each = math.ceil(length / self._runner.page_size), self._pages_in_block
        pages = (block * each + part for block in blocks[: math.ceil(count / each)].tolist() for part in range(each))
        return list(pages)[:count]

    def _checked(self, logits: Tensor) -> Tensor:
        if not DEVICES[self._device].gives_numbers:
            return torch.zeros(len(logits), 1, logits.shape[1])
        if not logits.amax(1).isfinite().all():  # a NaN in a page would reach its next holder through the mask
            raise DeviceError("The model's logits are not finite. Try a higher precision, or export in float32.")
        return logits[:, None].float()
