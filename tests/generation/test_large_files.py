"""What keeps the export of a large checkpoint within its memory. `benchmarks/large_checkpoint.py` measures it."""

import copy

import pytest
import torch
from torch import nn

import tico
from tico.circle import contents
from tico.devices.cpu import streaming
from tico.generation import probing
from tico.runtime.circle_model import open_model
from tico.runtime.loaded import LoadedModel


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(300, 64), nn.LayerNorm(64), nn.Linear(64, 300)).eval()


def test_float32_in_blocks_is_the_model_in_float32(monkeypatch):
    monkeypatch.setattr(probing, "_BLOCK_ELEMENTS", 64 * 70)
    module, ids = layers().bfloat16(), torch.tensor([[0, 299, 7]])
    expected = copy.deepcopy(module).float()(ids)
    with probing.InFloat32():
        actual, dtype = module(ids), module[2].weight.dtype
    assert dtype is torch.float32
    torch.testing.assert_close(actual, expected)


def test_streamed_weights_give_the_same_and_are_checked_to_their_end(monkeypatch, tmp_path):
    for module in (streaming, contents):
        monkeypatch.setattr(module, "_BLOCK_BYTES", 20000)
    module, ids, path = layers(), torch.tensor([[0, 299, 7]]), tmp_path / "m.circle"
    tico.convert(module, (ids,)).save(path)
    with LoadedModel(model := open_model(path), "cpu") as loaded:
        loaded.backend.stream_weights()
        for _ in range(2):
            torch.testing.assert_close(loaded.run(model.main, [ids])[0], module(ids))
    content = bytearray(path.read_bytes())
    content[content.index(module[2].weight[-1].detach().numpy().tobytes())] ^= 1
    (damaged := tmp_path / "damaged.circle").write_bytes(content)
    with LoadedModel(open_model(damaged), "cpu") as loaded, pytest.raises(tico.TicoError, match="checksum"):
        loaded.backend.stream_weights()
