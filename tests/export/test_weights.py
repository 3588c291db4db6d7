"""Weights that export may not copy in memory: mapped from a checkpoint, owned by numpy, or large and folded."""

import gc
import tempfile

import pytest
import torch
from torch import nn

import tico
from tests.support import Function, assert_exports

SHAPE = (96, 64)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr("tico.ir.spool._MEMORY_BYTES", 0)
    monkeypatch.setattr("tico.ir.spool._FILE_BYTES", 60_000)
    for module in ("tico.ir.data", "tico.rewrites.constants.storing"):
        monkeypatch.setattr(f"{module}.CHUNK_BYTES", 5000)


def mapped(path, weight, offset=0):
    """As safetensors leaves a weight: a private mapping, which need not be aligned."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(offset) + weight.numpy().tobytes())
    storage = torch.UntypedStorage.from_file(str(path), False, offset + weight.nbytes)
    return torch.empty(0).set_(storage[offset:]).view(weight.shape)


def product(weight):
    return Function(lambda m, x: x @ m.w, w=nn.Parameter(weight))


@pytest.mark.parametrize("changed_before", [False, True])
@pytest.mark.parametrize("name", ["model.safetensors", f"blobs/{'5a' * 32}"])
def test_a_mapped_weight_is_exported_as_it_is_at_the_time(name, changed_before, tmp_path):
    module, x = product(mapped(tmp_path / name, torch.randn(SHAPE), offset=5)), torch.randn(2, SHAPE[0])
    if changed_before:
        module.w.data[70] += 1
    expected, model = module(x).detach(), tico.convert(module, (x,))
    tico.convert(product(module.w.detach().clone()), (x,)).save(tmp_path / "plain.circle")
    module.w.data.zero_()
    del module
    (tmp_path / name).unlink() if "blobs" in name else (tmp_path / name).write_bytes(b"saved over")
    model.save(tmp_path / "m.circle")
    torch.testing.assert_close([model(x), tico.CircleModel.load(tmp_path / "m.circle")(x)], [expected] * 2)
    assert (tmp_path / "m.circle").read_bytes() == (tmp_path / "plain.circle").read_bytes()


def test_a_checkpoint_that_was_replaced_is_not_read(tmp_path):
    weight, x = torch.randn(SHAPE), torch.randn(2, SHAPE[0])
    module = product(mapped(tmp_path / "weights", weight))
    (tmp_path / "newer").write_bytes(bytes(weight.nbytes))
    (tmp_path / "newer").replace(tmp_path / "weights")
    torch.testing.assert_close(tico.convert(module, (x,))(x), x @ weight)


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_a_weight_in_numpys_memory(has_temporary_folder, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_temporary_folder else tmp_path / "missing"))
    array, x = torch.randn(SHAPE[::-1]).numpy().copy().T, torch.randn(2, SHAPE[0])
    expected, model = x @ torch.from_numpy(array), tico.convert(product(torch.from_numpy(array)), (x,))
    array[:] = 0
    torch.testing.assert_close(model(x), expected)
    assert not list(tmp_path.iterdir())


def test_an_array_that_views_a_weight_stays_the_modules():
    module, x = product(torch.randn(SHAPE)), torch.randn(2, SHAPE[0])
    array = module.w.detach().numpy()
    expected, model = module(x).detach(), tico.convert(module, (x,))
    array[:] = 0
    module.w.data += 1
    torch.testing.assert_close(model(x), expected)
    assert (array == 1).all()


def test_large_constants_are_folded_in_parts():
    parts = {"w": torch.randn(1, 100, 70), "row": torch.randn(70), "column": torch.randn(100, 1)}
    assert_exports(Function(lambda m, x: x + (m.w * m.row - m.column).tanh().flip(1), **parts), torch.randn(70))
    norm = nn.BatchNorm2d(33)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    assert_exports(nn.Sequential(nn.Conv2d(20, 33, 3), norm), torch.randn(1, 20, 4, 4))


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold()
    with pytest.raises(tico.ExportError):
        tico.convert(Function(torch.histc), (torch.randn(3),))
    assert gc.get_threshold() == before


@pytest.mark.parametrize("is_viewed_first", [True, False])
@pytest.mark.parametrize("is_detached", [True, False])
def test_a_write_through_dlpack_changes_the_module_and_not_the_file(is_viewed_first, is_detached):
    module, x = Function(lambda m, x: x @ m.w, w=torch.randn(SHAPE)), torch.randn(2, SHAPE[0])

    def viewed():
        return torch.from_dlpack(module.w.detach() if is_detached else module.w)

    view = viewed() if is_viewed_first else None
    expected, model = module(x), tico.convert(module, (x,))
    (viewed() if view is None else view).zero_()
    torch.testing.assert_close([model(x), module(x)], [expected, expected * 0])
