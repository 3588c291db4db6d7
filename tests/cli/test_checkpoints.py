"""Checkpoints as training scripts and libraries save them."""

import argparse
import json
import os
from collections import defaultdict, deque
from datetime import date, datetime, timezone
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import tico
from tests.support import Function
from tico.loading.checkpoints import load_weights

X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.Linear(3, 2)))


def other():
    return network().state_dict()


def loaded(weights):
    module = network()
    module.load_state_dict(weights)
    return module


class Settings(dict):
    pass


def prefixed(prefix, weights):
    return {prefix + key: item for key, item in weights.items()}


CHECKPOINTS = {
    "model": lambda w: {"model": w, "optimizer": {"state": {0: {"step": torch.ones(())}}}, "epoch": 3},
    "any other name": lambda w: {"net": w, "acc": 0.9},
    "nested": lambda w: {"checkpoint": {"state_dict": prefixed("model.", w)}},
    "beside an average": lambda w: {"ema": other(), "state_dict": w},
    "after another wrapper": lambda w: {"model": other(), "state_dict": w},
    "compiled, then parallel": lambda w: prefixed("module._orig_mod.", w),
    "parallel, then compiled": lambda w: prefixed("_orig_mod.module.", w),
    "a compiled part": lambda w: {key.replace("1.0.", "1._orig_mod.0."): item for key, item in w.items()},
    "any other prefix": lambda w: prefixed("backbone.", w),
    "bookkeeping": lambda w: {
        "model": w,
        "args": argparse.Namespace(data=Path("data")),
        "best": np.float64(0.9),
        "losses": np.ones(3),
    },
    "a version and a date": lambda w: {"model": w, "torch": torch.__version__, "saved": datetime.now(timezone.utc)},
    "bookkeeping among the weights": lambda w: w | {"epoch": 3, "day": date(2025, 1, 1)},
    "containers": lambda w: {"model": w, "log": defaultdict(list, loss=[1.0]), "last": deque([1, 2]), "r": range(3)},
    "in a dict of its own class": lambda w: Settings(state_dict=w, hyper_parameters=Settings(rate=Fraction(1, 9))),
    "Lightning": lambda w: {"state_dict": prefixed("model.", w) | {"loss.weight": X}, "epoch": 3},
    "Lightning with an average": lambda w: {"state_dict": prefixed("ema.module.", other()) | prefixed("model.", w)},
    "AveragedModel": lambda w: AveragedModel(loaded(w)).state_dict(),
    "ema-pytorch": lambda w: prefixed("online_model.", other()) | prefixed("ema_model.", w) | {"step": X[0]},
    "torch-ema": lambda w: {"decay": 0.9, "shadow_params": list(w.values())},
    "beside a larger teacher": lambda w: {"teacher": dict.fromkeys(w, X), "student": w},
    "float64": lambda w: {key: item.double() for key, item in w.items()},
}


@pytest.mark.filterwarnings("ignore::tico.TicoWarning")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_as_training_scripts_save_it(name, tmp_path):
    trained, fresh = network(), network()
    torch.save(CHECKPOINTS[name](trained.state_dict()), tmp_path / "w.pt")
    load_weights(fresh, str(tmp_path / "w.pt"))
    assert torch.equal(fresh(X), trained(X))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda w: w | {"head.weight": X}, "does not have: head.weight"),
        (lambda w: {"model": prefixed("module.", {"0.bias": w["0.bias"]})}, "lacks 0.weight, 1.0.weight, 1.0.bias"),
        (lambda w: w | {"0.bias": X}, r"0.bias \(\[4\], not \[3\]\)"),
        (lambda w: w | {"0.bias": np.ones(3)}, "no tensor with numbers for 0.bias"),
        (lambda w: w | {"0.bias": torch.ones(3, device="meta")}, "no tensor with numbers for 0.bias"),
        (lambda w: w | {"0.bias": torch.ones(3).to_sparse()}, "Sequential cannot load"),
        (lambda w: {"state_dict": {"other": X}}, "does not have: other"),
        (lambda w: {"student": w, "teacher": w}, "several sets of weights: student, teacher"),
        (lambda w: network(), "it needs torch.nn.modules.container.Sequential"),
        (lambda w: {"model": network()}, "it needs torch.nn.modules.container.Sequential"),
        (lambda w: w | {"0.bias": X[:3].to(torch.int8)}, r"0.bias \(int8, not float32\)\n.*dequantise"),
        (lambda w: w | {"0.bias": X[:3].to(torch.uint8)}, r"0.bias \(uint8, not float32\)"),
        (lambda w: w | {"0.bias": X[:3] * 1j}, "complex64, not float32"),
        (lambda w: X, "holds a Tensor"),
    ],
)
def test_a_checkpoint_that_does_not_fit_says_how(change, complaint, tmp_path):
    torch.save(change(network().state_dict()), tmp_path / "w.pt")
    with pytest.raises(tico.InputError, match=complaint):
        load_weights(network(), str(tmp_path / "w.pt"))


def test_a_checkpoint_gives_lazy_layers_their_sizes(tmp_path):
    trained, fresh = network(), nn.Sequential(nn.LazyLinear(3), nn.Sequential(nn.LazyLinear(2)))
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    load_weights(fresh, str(tmp_path / "w.pt"))
    assert torch.equal(fresh(X), trained(X))


def assert_loads(name, weights):
    load_weights(fresh := network(), name)
    torch.testing.assert_close(fresh.state_dict(), weights, atol=0, rtol=0)


def test_what_is_left_in_the_checkpoint_is_named_and_can_be_chosen():
    plain, averaged = other(), other()
    torch.save({"model": plain, "ema": AveragedModel(loaded(averaged)).state_dict()}, "w.pt")
    with pytest.warns(tico.TicoWarning, match="model was loaded.*--weights w.pt:ema.module"):
        assert_loads("w.pt", plain)
    assert_loads("w.pt:ema", averaged)
    with pytest.raises(tico.InputError, match=r"no part 'best'.*in: model, ema.module"):
        assert_loads("w.pt:best", plain)
    torch.save(prefixed("net.", plain) | {"loss.weight": X}, "w.pt")
    with pytest.warns(tico.TicoWarning, match="these were not: loss.weight"):
        assert_loads("w.pt", plain)


def test_a_buffer_takes_another_dtype_only_with_its_meaning():
    module = Function(None, mask=torch.zeros(4), count=torch.tensor(0))
    torch.save({"mask": X > 1, "count": torch.tensor(3.0)}, "w.pt")
    load_weights(module, "w.pt")
    assert module.mask.tolist() == [0, 0, 1, 1] and module.count == 3
    torch.save({"mask": X.to(torch.int8), "count": torch.tensor(0.5)}, "w.pt")
    with pytest.raises(tico.InputError, match=r"mask \(int8, not float32\), count \(float32, not int64\)"):
        load_weights(module, "w.pt")


def test_old_and_numpy_formats():
    torch.save({"model": (weights := other()), "day": date(2025, 1, 1)}, "w.pt", _use_new_zipfile_serialization=False)
    assert_loads("w.pt", weights)
    np.savez("w.npz", **weights, classes=["cat", "dog"], notes={"rate": 0.1})
    assert_loads("w.npz", weights)


def sharded(weights, save=save_file, name="model{}.safetensors"):
    os.mkdir("shards")
    places = {key: name.format(f"-0000{1 + at % 2}-of-00002") for at, key in enumerate(weights)}
    for shard in set(places.values()):
        save({key: weights[key] for key in weights if places[key] == shard}, f"shards/{shard}")
    index = Path(f"shards/{name.format('')}.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return index, f"shards/{shard}"


@pytest.mark.parametrize("how", [(), (torch.save, "pytorch_model{}.bin")])
def test_shards_by_index_folder_or_any_one_of_them(how):
    index, shard = sharded(weights := other(), *how)
    for name in (str(index), "shards", "shards/", shard):
        assert_loads(name, weights)
    index.unlink()
    assert_loads("shards", weights)


def test_a_folder_that_is_not_one_whole_checkpoint_says_how():
    index, shard = sharded(weights := other())
    os.remove(shard)
    with pytest.raises(tico.InputError, match=f"lists {Path(shard).name}, which is not beside it"):
        assert_loads("shards", weights)
    index.write_text("{}")
    with pytest.raises(tico.InputError, match="no index of shards"):
        assert_loads("shards", weights)
    index.unlink()
    save_file(weights, "shards/ema.safetensors")
    with pytest.raises(tico.InputError, match="several checkpoints"):
        assert_loads("shards", weights)
    with pytest.raises(tico.InputError, match="has no safetensors file"):
        assert_loads(".", weights)


def test_the_command_loads_shards_and_never_writes_over_one(tt_export):
    _, shard = sharded(weights := other())
    torch.export.save(torch.export.export(network(), (X,)), "m.pt2")
    assert "is also an input" in tt_export("m.pt2", "--weights", "shards", "-o", shard, status=2).stderr
    tt_export("m.pt2", "--weights", "shards", "-o", "m.circle")
    np.savez("x.npz", input=X, image="cat.png", day=np.datetime64("2025-01-01"), notes={"rate": 0.1})
    tt_export("run", "m.circle", "x.npz", "-o", "y.npy", "--device", "cpu")
    torch.testing.assert_close(torch.tensor(np.load("y.npy")), loaded(weights)(X))
    np.savez("x.npz", input=["a"], other=X)
    assert "input holds text" in tt_export("run", "m.circle", "x.npz", status=2).stderr
