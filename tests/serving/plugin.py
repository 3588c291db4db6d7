"""The calls that vllm-tt-plugin makes at commit fc07f3dd, in its order, with its keywords and types.

Run as a script with a folder, it opens a mesh of all chips as the plugin does, and prints what happened on it.
"""

import gc
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers


class Plugin:
    def __init__(self, folder, mesh=None, **flags):
        """`flags` are those of `vllm serve`, over the folder's own."""
        (metadata,) = (json.loads(path.read_text()) for path in Path(folder).glob("*/vllm_metadata.json"))
        config = transformers.AutoConfig.from_pretrained(folder)
        assert config.architectures[0] == metadata["arch"]
        given = {key.replace("-", "_"): one for key, one in json.loads(Path(folder, "vllm.yaml").read_text()).items()}
        given = {"max_model_len": config.max_position_embeddings} | given | flags
        longest, self.batch, self.block_size = given["max_model_len"], given["max_num_seqs"], given["block_size"]
        module, _, name = metadata["main_class"].partition(":")
        kind = getattr(import_module(module), name)
        assert all(callable(getattr(kind, name)) for name in ("forward", "embed_input_ids", "compute_logits"))
        assert "vllm_config" in inspect.signature(kind).parameters

        self.model = kind.initialize_vllm_model(
            config, mesh, self.batch, max_seq_len=longest, tt_data_parallel=1, optimizations=None
        )
        tokens = kind.get_max_tokens_all_users(
            model_name=str(folder), num_devices=1, tt_data_parallel=1, max_model_len=longest, max_num_seqs=self.batch
        )
        self.blocks, self.width = -(-tokens // self.block_size) + self.batch, -(-longest // self.block_size)
        self.cache = self.model.allocate_kv_cache((self.blocks, 1, self.block_size, 32), torch.float32, 1)
        for traces in (False, True):
            common = dict(kv_cache=self.cache, enable_trace=traces, can_sample_on_device=False)
            self.model.warmup_model_prefill(**common)
            self.model.warmup_model_decode(**common, max_batch_size=self.batch, num_blocks=self.width)

    def prefill(self, texts, tables, starts):
        tokens = _padded(texts, max(map(len, texts)), 7)
        lengths = dict(prompt_lens=np.array(list(map(len, texts))), start_pos=np.array(starts, np.int32))
        more = dict(kv_cache=self.cache, enable_trace=True, empty_slots=list(range(len(texts))))
        return self.model.prefill_forward(tokens=tokens, page_table=self._table(tables), **lengths, **more)

    def decode(self, texts, tables):
        """For the last token of each."""
        idle = self.batch - len(texts)
        return self.model.decode_forward(
            tokens=_padded([text[-1:] for text in texts] + [[0]] * idle, 1, 0),
            page_table=torch.cat([self._table(tables), torch.zeros(idle, self.width, dtype=torch.int32)]),
            kv_cache=self.cache,
            start_pos=torch.tensor([len(text) - 1 for text in texts] + [-1] * idle, dtype=torch.int32),
            slot_remap=torch.arange(self.batch),
            enable_trace=True,
            read_from_device=True,
        )

    def _table(self, tables):
        """vLLM does not clear a row's tail, so it may name a block that is now another request's."""
        return _padded(tables, self.width, tables[0][0])


def _padded(rows, width, fill):
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.int32)


if __name__ == "__main__":
    import ttnn

    chip = json.loads(Path(sys.argv[1], "vllm.yaml").read_text())["additional-config"]["tt"]
    if (chips := ttnn.get_num_devices()) > 1:
        ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    cores = ttnn.DispatchCoreConfig(ttnn.DispatchCoreType.WORKER)  # the mock of an n300 has no others
    mesh = ttnn.open_mesh_device(
        ttnn.MeshShape(1, chips), dispatch_core_config=cores, l1_small_size=chip["l1_small_size"]
    )
    plugin = Plugin(sys.argv[1], mesh)
    warm, launched = mesh.num_program_cache_entries(), ttnn._ttnn.get_device_operation_id()
    shapes = [plugin.prefill([[5] * 40], [[1, 2]], [0]).shape, plugin.decode([[5] * 41], [[1, 2]]).shape]
    seen = {"shapes": shapes, "warm": warm, "new_programs": mesh.num_program_cache_entries() - warm}
    seen["launches"] = ttnn._ttnn.get_device_operation_id() - launched
    del plugin
    gc.collect()
    seen["is_still_open"] = ttnn.from_torch(torch.ones(32, 32), device=mesh).is_allocated()
    ttnn.close_mesh_device(mesh)
    print(json.dumps(seen))
