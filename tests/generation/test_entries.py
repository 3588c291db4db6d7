"""Several entry points in one file."""

import copy

import pytest
import torch
from torch import nn

import tico


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.randn(2, 64))

    def forward(self, x):
        return self.layer(x)

    def add(self, x):
        self.total = self.total + self(x)
        return x * 2

    def read(self, *, scale):
        return self.layer(self.total * 3) * scale


X, SCALE = torch.linspace(-1, 1, 128).view(2, 64), {"scale": torch.tensor([2.0])}


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    module, path = Tally().eval(), tmp_path_factory.mktemp("entries") / "tally.circle"
    examples = {"read": ((), SCALE), "add": (X,), "forward": (X,)}
    tico.convert_methods(module, examples, {"forward": ({0: torch.export.Dim("rows")},)}).save(path)
    return module, path


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_an_entry_reads_what_another_wrote(tally, device):
    module, path = copy.deepcopy(tally[0]), tally[1]
    first = module.read(**SCALE)
    with tico.load(path, device, precision="fp32", fallback=False) as session:
        assert session.entries == ("read", "add", "forward")
        for _ in range(2):
            torch.testing.assert_close(session.run(X, entry="add"), module.add(X))
            torch.testing.assert_close(session(**SCALE), module.read(**SCALE))
        torch.testing.assert_close(session.run(X.repeat(2, 1), entry="forward"), module(X.repeat(2, 1)))
        assert session.report(entry="forward")["calls"] < session.report(entry="read")["calls"]
        session.reset()
        torch.testing.assert_close(session(**SCALE), first)


def test_the_weights_are_stored_once(tally):
    assert tally[1].stat().st_size < 2 * tally[0].layer.weight.nbytes


def test_wrong_names_are_refused(tally):
    module, path = tally
    with pytest.raises(tico.InputError, match="no method 'total'"):
        tico.convert_methods(module, {"total": (X,)})
    with pytest.raises(tico.InputError, match="methods' names"):
        tico.convert_methods(module, {"add": (X,)}, {"x": {0: torch.export.Dim.AUTO}})
    with tico.load(path, "cpu") as session, pytest.raises(tico.InputError, match="It has: read, add, forward"):
        session.run(X, entry="sub")
