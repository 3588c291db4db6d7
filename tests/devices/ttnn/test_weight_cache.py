"""Tiled weights on disk. The mock has no numbers, so these tests read the host tensors on their way to it."""

import os
import resource
import shutil
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from torch import nn

import tico
from tests.devices.models import converted
from tico.devices.ttnn.cache import disk_cache
from tico.devices.ttnn.cache.disk_cache import Damaged, DiskCache
from tico.devices.ttnn.cache.fingerprint import Fingerprints, Opaque
from tico.devices.ttnn.chips.mock import open_mock
from tico.devices.ttnn.execution import store
from tico.errors import InputError, TicoWarning
from tico.jobs import doctor
from tico.lowering.mesh import lower_for_mesh
from tico.program.specs import FLOATS, Spec
from tico.runtime.choice import checked_options
from tico.runtime.inputs import graph_for

pytestmark = pytest.mark.filterwarnings("error::tico.errors.TicoWarning")
X = torch.ones(2, 64)
A, B, C = (letter * 64 for letter in "abc")


class Product(nn.Module):
    def __init__(self, weight, transposed=False):
        super().__init__()
        self.weight, self.transposed = nn.Parameter(weight.clone()), transposed

    def forward(self, x):
        return nn.functional.linear(x, self.weight) if self.transposed else x @ self.weight


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TT_EXPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TT_EXPORT_CACHE_GB", raising=False)
    return tmp_path / "cache" / "weights"


@pytest.fixture(scope="module")
def weight():
    return torch.randn(64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model(weight):
    return converted(Product(weight), X)


@pytest.fixture
def mock():
    with closing(open_mock()) as device:
        yield device


@pytest.fixture
def load(mock, monkeypatch):
    """Gives the one matrix that reaches the device, and whether it had to be made."""
    sent, made, to_device, convert = [], [], mock.ttnn.to_device, store.to_device

    def spy(tensor, *args, **kwargs):
        sent.append(mock.ttnn.to_torch(tensor))
        return to_device(tensor, *args, **kwargs)

    monkeypatch.setattr(mock.ttnn, "to_device", spy)
    monkeypatch.setattr(store, "to_device", lambda *args: made.append(args) or convert(*args))

    def load(model, **options):
        del sent[:], made[:]
        with tico.load(model, "mock", fallback=False, **options) as session:
            (matrix,) = sent
            assert session(X).shape == (2, 64)
        return matrix, bool(made)

    return load


def assert_loads(loaded, expected, is_made):
    assert torch.equal(loaded[0], expected) and loaded[1] == is_made


@pytest.mark.ttnn
def test_a_second_load_makes_nothing_even_from_a_file(load, model, weight, tmp_path):
    assert_loads(load(model), weight.bfloat16(), True)
    assert_loads(load(model), weight.bfloat16(), False)
    model.save(tmp_path / "m.circle")
    assert_loads(load(tmp_path / "m.circle"), weight.bfloat16(), False)


@pytest.mark.ttnn
def test_whatever_decides_the_bytes_is_in_the_key(load, model, weight, mock, monkeypatch):
    load(model)
    assert_loads(load(model, precision="fp32"), weight, True)
    assert_loads(load(converted(Product(weight, transposed=True), X)), weight.T.bfloat16(), True)
    other = weight.clone()
    other[37, 11] += 1
    assert_loads(load(converted(Product(other), X)), other.bfloat16(), True)
    blocks = mock.ttnn.to_torch(mock.ttnn.from_torch(weight, mock.ttnn.bfloat4_b, layout=mock.ttnn.TILE_LAYOUT))
    for is_made in (True, False):
        assert_loads(load(model, precision="bfp4"), blocks, is_made)
    for name, changed in {"ttnn_version": "0.99.0", "name": "ttnn"}.items():
        with monkeypatch.context() as patch:
            patch.setattr(mock, name, changed)
            patch.setattr("tico.devices.ttnn.chips.mock.shared_device", lambda *_: mock.open() or mock)
            assert_loads(load(model), weight.bfloat16(), True)
    assert_loads(load(model), weight.bfloat16(), False)


@pytest.mark.ttnn
@pytest.mark.parametrize("damage", ["flipped", "truncated", "empty", "swapped"])
def test_a_damaged_entry_never_reaches_ttnn(load, model, weight, folder, mock, monkeypatch, damage):
    load(converted(Product(-weight), X))
    (other,) = folder.iterdir()
    load(model)
    (entry,) = set(folder.iterdir()) - {other}
    content = entry.read_bytes()
    flipped = content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]
    entry.write_bytes(dict(flipped=flipped, truncated=content[:4096], empty=b"", swapped=other.read_bytes())[damage])
    with monkeypatch.context() as patch, pytest.warns(TicoWarning, match="damaged entry"):
        patch.setattr(mock.ttnn, "load_tensor", None)
        assert_loads(load(model), weight.bfloat16(), True)
    assert_loads(load(model), weight.bfloat16(), False)


@pytest.mark.ttnn
@pytest.mark.parametrize("room", [100, 8192])
def test_a_write_that_is_cut_short_leaves_no_entry(load, model, weight, folder, room):
    load(model, precision="fp32")  # so that ttnn has written its kernels
    load(model)
    shutil.rmtree(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(TicoWarning, match="cannot be written"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            loaded = load(model)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_loads(loaded, weight.bfloat16(), True)
    assert not list(folder.iterdir())


@pytest.mark.ttnn
def test_a_folder_that_cannot_be_made_only_warns(load, model, weight, folder):
    folder.parent.write_text("a file")
    with pytest.warns(TicoWarning, match="cannot be written.*TT_EXPORT_CACHE"):
        assert_loads(load(model), weight.bfloat16(), True)
    assert "cannot be written" in doctor._cache_line()


@pytest.mark.ttnn
@pytest.mark.parametrize("version", ["0.60.1", "0.63.0", "built from source"])
def test_it_is_skipped_where_the_version_says_too_little(model, folder, mock, monkeypatch, version):
    monkeypatch.setattr(mock, "ttnn_version", version)
    tico.load(model, "mock").close()
    assert not folder.exists()


@pytest.mark.ttnn
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(70, 45), (3, 1, 33), (2, 2, 2, 40, 64)])
def test_a_large_weight_is_padded_as_ttnn_pads_it(mock, monkeypatch, tmp_path, shape, dtype):
    monkeypatch.setattr("tico.devices.ttnn.chips.chip._LARGE_BYTES", 0)
    ttnn, spec = mock.ttnn, Spec(shape, dtype)
    data = store.to_device(torch.randn(shape), spec, "")
    ours, theirs = tmp_path / "ours.tensorbin", tmp_path / "theirs.tensorbin"
    ttnn.dump_tensor(ours, mock._weight_on_host(lambda: data, spec))
    ttnn.dump_tensor(theirs, ttnn.from_torch(data, mock.resolve(dtype), layout=ttnn.TILE_LAYOUT))
    assert ours.read_bytes() == theirs.read_bytes()


def test_each_chips_share_has_its_own_name():
    def names(mlp):
        model = converted(mlp, X)._model
        options = checked_options(model, mesh=(1, 2), parallel="tensor")
        weights = lower_for_mesh(graph_for(model.main, {}), options).split_weights
        return {Fingerprints().of(weight.make) for weight in weights}

    mlp = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False))
    before = names(mlp)
    assert len(before) == 2 and names(mlp) == before
    with torch.no_grad():
        mlp[0].weight[63, 0] += 1
    assert len(names(mlp) & before) == 1
    with pytest.raises(Opaque):
        Fingerprints().of(lambda: X)


def add(cache, key, size=1000):
    cache.add(key, size + 16, lambda path: path.write_bytes(key[0].encode() * size))


def test_the_longest_unused_entries_go_first_and_no_other_file(folder):
    for age, key in enumerate((A, B)):
        add(DiskCache(folder, 2500), key)
        os.utime(folder / f"{key}.tensorbin", (age, age))
    (folder / "mine.tensorbin").write_bytes(bytes(5000))
    assert DiskCache(folder, 2500).find(A)
    add(DiskCache(folder, 2500), C)
    assert {path.stem for path in folder.iterdir()} == {A, C, "mine"}


def test_a_model_over_the_bound_keeps_its_first_weights(folder):
    cache = DiskCache(folder, 2500)
    for key in (A, B, C):
        add(cache, key)
    assert {path.stem for path in folder.iterdir()} == {A, B}


def test_it_does_not_fill_the_disk(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(5000))
    with pytest.raises(OSError, match="nearly full"):
        add(DiskCache(folder, 2500), A)


def test_writers_at_once_never_show_half_an_entry(folder):
    def work(number):
        cache, key = DiskCache(folder, 700_000), (A, B, C)[number % 3]
        add(cache, key, 300_000)
        return cache.find(key)

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(work, range(60))))
    entry = next(folder.iterdir())
    entry.write_bytes(entry.read_bytes()[1:])
    with pytest.raises(Damaged):
        DiskCache(folder, 0).find(entry.stem)


def test_the_environment_places_and_bounds_it(tmp_path, monkeypatch):
    monkeypatch.delenv("TT_EXPORT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TT_EXPORT_CACHE_GB", "0.5")
    add(disk_cache.configured(), A, 1984)
    assert f"{tmp_path}/tt-export/weights\n  1 tiled weights, 2.0 kB of at most 500.0 MB" in doctor._cache_line()
    monkeypatch.setenv("TT_EXPORT_CACHE_GB", "lots")
    with pytest.raises(InputError, match="TT_EXPORT_CACHE_GB is 'lots'"):
        disk_cache.configured()
    monkeypatch.setenv("TT_EXPORT_CACHE", "off")
    assert disk_cache.configured() is None
