"""`--golden`, `verify`, `--html`, `doctor` and progress."""

import importlib.metadata
import importlib.util
import io
import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import ROOT
from tico.support.terminal import doing, progress, table

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.parts = nn.ModuleDict({"<img src=x>[red]": nn.Linear(32, 32), "last": nn.Linear(32, 8)})

    def forward(self, x):
        first, last = self.parts.values()
        x = first(x)  # </td></title><script>document.title = "ran"</script>
        x = torch.tanh(x)
        return {"logits": last(x)}

    def get_example_inputs(self):
        return (torch.randn(4, 32, generator=torch.Generator().manual_seed(1)),)
"""
ROUNDS_BADLY = MODEL.replace("torch.tanh(x)", "torch.layer_norm(torch.tanh(x) + 300, [32])")
ONLY_ON_THE_HOST = MODEL.replace("torch.tanh(x)", "x * (x.long() < 2**40)")


def write(text, name="net.py"):
    Path(name).write_text(text)
    return name


def test_a_golden_file_holds_pytorchs_results_and_needs_no_source(tt_export):
    tt_export(write(MODEL), "-o", "m.circle", "--golden", "g.safetensors")
    scope = {}
    exec(MODEL, scope)
    tensors = load_file("g.safetensors")
    assert torch.equal(tensors["output/logits"], scope["Net"]()(tensors["input/x"])["logits"])
    os.remove("net.py")
    assert "Matches PyTorch on cpu" in tt_export("verify", "m.circle", "--golden", "g.safetensors").stdout
    result = tt_export("verify", "m.circle", "--golden", "g.safetensors", "--device", "emulator", "--layers")
    assert "on emulator at bf16" in result.stdout and "parts.<img src=x>[red]" in result.stdout
    tt_export("verify", "m.circle", "--golden", "g.safetensors", "--device", "emulator", "--rel-l2", "1e-5", status=1)

    save_file(tensors | {"output/logits": tensors["output/logits"] * 2}, "doubled")
    assert "--against" in tt_export("verify", "m.circle", "--golden", "doubled", status=1).stdout
    tt_export("verify", "m.circle", "--golden", "doubled", "--max-error", "0.6", "--rel-l2", "0.6")


def test_a_golden_file_is_enough_to_find_the_operator_on_a_device(tt_export):
    tt_export(write(ROUNDS_BADLY), "-o", "m.circle", "--no-verify", "--golden", "g")
    text = tt_export("verify", "m.circle", "--golden", "g", "--device", "emulator", status=1).stdout
    assert "net.py:14" in text and "ttnn." in text and "rounding" in text
    tt_export("verify", "m.circle", "--golden", "g", "--device", "emulator", "--precision", "fp32")


def test_a_mismatch_leaves_earlier_files(tt_export):
    tt_export(write(MODEL), "-o", "m.circle", "--golden", "g")
    lying = write(MODEL.replace("last(x)", "last(x) * (2 if torch.compiler.is_exporting() else 1)"), "lying.py")
    before = {name: Path(name).read_bytes() for name in ("m.circle", "g")}
    assert "DOES NOT match" in tt_export(lying, "-o", "m.circle", "--golden", "g", status=1).stdout
    assert before == {name: Path(name).read_bytes() for name in before} and not list(Path().glob(".*.part"))


def test_against_other_weights_names_the_weight(tt_export):
    tt_export(write(MODEL), "-o", "m.tflite")
    tt_export("verify", "m.tflite", "--against", "net.py")
    other = write(MODEL.replace("    def forward", "        self.parts.last.bias.data += 1\n    def forward"), "b.py")
    assert "parts.last.bias" in tt_export("verify", "m.tflite", "--against", other, status=1).stdout


def test_against_a_pt2(tt_export):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Softmax(-1)).eval()
    torch.export.save(torch.export.export(module, (torch.randn(2, 8),)), "m.pt2")
    tt_export("m.pt2", "-o", "m.circle")
    text = tt_export("verify", "m.circle", "--against", "m.pt2", "--layers").stdout
    assert all(name in text for name in ("FULLY_CONNECTED", "TANH", "SOFTMAX")) and "WRONG" not in text


def test_bad_input_is_refused_and_nothing_is_lost(tt_export):
    tt_export(write(MODEL), "-o", "m.circle", "--golden", "g")
    Path("cut").write_bytes(Path("g").read_bytes()[:-9])
    save_file({"input/y": torch.ones(1), "output/logits": torch.ones(1)}, "foreign")
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    refusals = {
        "verify m.circle": "one of --golden",
        "verify m.circle --golden g --against net.py": "one of --golden",
        "verify m.circle --golden missing": "Cannot read",
        "verify m.circle --golden cut": "no whole golden file",
        "verify m.circle --golden m.circle": "no whole golden file",
        "verify m.circle --golden foreign": "the model takes x",
        "verify m.circle --golden g --min-pcc 2": "min_pcc",
        "verify m.circle --golden g --html g": "also an input",
        "check m.circle --html m.circle": "also an input",
        "net.py -o m.circle --golden net.py": "also an input",
        "net.py -o new --golden new": "two names",
        "net.py -o new --golden nowhere/g": "Cannot write nowhere/g",
    }
    for command, message in refusals.items():
        assert message in tt_export(*command.split(), status=2).stderr
    assert before == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data

    def assert_whole_and_inert(self):
        assert self.tags.count("svg") == 2 and self.tags.count("section") == 5
        assert not {"script", "img", "link"} & set(self.tags) and not {"src", "href"} & self.attributes
        assert "parts.<img src=x>[red]" in self.text and '<script>document.title = "ran"</script>' in self.text


@pytest.fixture
def page(tt_export):
    tt_export(write(ROUNDS_BADLY), "-o", "m.circle")
    tt_export("verify", "m.circle", "--against", "net.py", "--device", "emulator", "--html", "page.html", status=1)
    return Path("page.html").resolve()


def test_the_page_keeps_names_and_source_as_text(page):
    found = Page(page.read_text(encoding="utf-8"))
    found.assert_whole_and_inert()
    assert "First to go wrong" in found.text and "net.py:14" in found.text


def test_the_page_in_chromium(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("Chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, timeout=120, check=True)
    Page(shown.stdout.decode()).assert_whole_and_inert()
    assert b"<title>m.circle</title>" in shown.stdout


@pytest.mark.ttnn
def test_the_page_of_check_counts_the_launches_of_the_report(tt_export):
    tt_export(write(MODEL), "-o", "m.circle")
    report = json.loads(tt_export("check", "m.circle", "--json", "--html", "page.html").stdout)
    found = Page(Path("page.html").read_text(encoding="utf-8"))
    found.assert_whole_and_inert()
    assert f"{report['launches']} ttnn launches" in found.text


def test_the_page_lists_host_operators(tt_export):
    tt_export(write(ONLY_ON_THE_HOST), "-o", "m.circle")
    tt_export("verify", "m.circle", "--against", "net.py", "--html", "page.html")
    _, _, listed = Page(Path("page.html").read_text(encoding="utf-8")).text.partition("Host operators")
    assert "net.py:14" in listed


def test_doctor_tries_each_device(tt_export):
    rows = {line.split()[0]: line.split()[1] for line in tt_export("doctor").stdout.splitlines() if line[:2] == "  "}
    assert rows["torch"] == importlib.metadata.version("torch") and rows["cpu"] == rows["emulator"] == "yes"
    assert rows["mock"] == ("yes" if importlib.util.find_spec("ttnn") else "no")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with progress("Loading"):
        doing("Writing [/x]")
    assert "Writing [/x]" in stream.getvalue() if terminal else not stream.getvalue()


def test_a_table_shows_names_as_they_are():
    assert "[bold]x[/y] :smile:" in table(["name"], [["[bold]x[/y] :smile:"]])


def test_a_stored_golden_file_still_verifies(tt_export):
    stored = ROOT / "tests/stored/golden"
    assert "Matches PyTorch" in tt_export("verify", stored / "v1.circle", "--golden", stored / "v1.safetensors").stdout
