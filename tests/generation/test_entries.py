"""Several entry points in one file."""

import copy

import pytest
import torch
from torch import nn

import tico
from tico.jobs.describe import report_text
from tico.jobs.run import check_file, program_text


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
def test_an_entry_reads_what_another_wrote(tally, device, ideal_emulator):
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


def test_the_listing_has_every_entry(tally):
    assert program_text(tally[1], precision="bf16").count("# Signature") == 3


@pytest.mark.ttnn
def test_a_check_runs_every_entry(tally):
    report = check_file(tally[1])
    assert [name for name, figures in report["entries"].items() if figures["launches"]] == ["read", "add", "forward"]
    assert "Signature add" in report_text(report)


def test_litert_runs_the_signatures(tally, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    module = copy.deepcopy(tally[0])
    tico.CircleModel.load(tally[1]).save(tmp_path / "m.tflite")
    runner = litert.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner
    total = runner("add")(x=X.numpy(), **{"state:total": module.total.numpy()})["state:total"]
    module.add(X)
    results = runner("read")(scale=SCALE["scale"].numpy(), **{"state:total": total})
    torch.testing.assert_close(torch.tensor(results["output"]), module.read(**SCALE))
    torch.testing.assert_close(torch.tensor(results["state:total"]), module.total)


def test_wrong_names_are_refused(tally):
    module, path = tally
    with pytest.raises(tico.InputError, match="no method 'total'"):
        tico.convert_methods(module, {"total": (X,)})
    with pytest.raises(tico.InputError, match="methods' names"):
        tico.convert_methods(module, {"add": (X,)}, {"x": {0: torch.export.Dim.AUTO}})
    with tico.load(path, "cpu") as session, pytest.raises(tico.InputError, match="It has: read, add, forward"):
        session.run(X, entry="sub")
