"""One OpInfo entry: export its samples, write the file, and run that in every way."""

import importlib.util
import re
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

import tico
from tests.conformance.compare import difference, differences
from tests.conformance.samples import DTYPES, Calls, calls_of
from tests.litert import LiteRtRefused, run_on_litert
from tico.circle_model import open_model

CHUNK = 64
PATIENCE = 2
"""After this many refused samples of one dtype the entry cannot pass, and the rest are left untried."""
HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None


@dataclass
class Outcome:
    """Counts are of samples, over all dtypes."""

    name: str
    samples: int = 0
    passed: int = 0
    untried: int = 0
    refusals: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    """Wrong values, and errors other than a refusal at export."""
    litert_agreed: int = 0
    litert_differences: list = field(default_factory=list)
    litert_refusals: list = field(default_factory=list)
    seconds: float = 0

    @property
    def status(self):
        if self.faults:
            return "wrong"
        if not self.samples:
            return "no samples"
        return "passed" if self.passed == self.samples else "refused"


def _reason(error):
    lines = str(error).splitlines()
    line = lines[1] if lines[0].startswith("The model cannot be exported") else lines[0]
    return re.sub(r" \(\d+ times\)|torch.export cannot capture Calls: ", "", line).strip()[:200]


def _note(notes, text):
    if text not in notes:
        notes.append(text)


def _on_litert(outcome, module, path, expected):
    if not any(isinstance(x, torch.Tensor) for results in expected for x in results):
        return
    try:
        flat = iter(run_on_litert(path, module.inputs()))
    except LiteRtRefused as refusal:
        _note(outcome.litert_refusals, str(refusal)[:200])
        return
    got = [[next(flat) if isinstance(x, torch.Tensor) else x for x in results] for results in expected]
    lines = differences(module.calls, got, expected)
    outcome.litert_differences += lines
    outcome.litert_agreed += len(module.calls) - len(lines)


def _judge(outcome, module, model, path):
    model.save(path)
    after = module.inputs()
    expected, wrong = module(*after), {}
    for way in ("folded", "unfolded"):
        inputs = module.inputs()
        got = tico.CircleModel(open_model(path, fold=way == "folded"))(*inputs)
        wrong |= dict.fromkeys(differences(module.calls, got, expected), way)
        wrong |= {f"an input is left as {found}": way for found in map(difference, inputs, after) if found}
    outcome.faults += [f"{way}: {line}" for line, way in wrong.items()]
    outcome.passed += max(len(module.calls) - len(wrong), 0)
    if HAS_LITERT:
        _on_litert(outcome, module, path, expected)


def _exports(outcome, calls, path):
    """Whether export took the calls. If so, they have been judged."""
    module = Calls(calls)
    try:
        try:
            model = tico.convert(module, tuple(module.inputs()))
        except tico.TicoError as error:
            if len(calls) == 1:
                _note(outcome.refusals, _reason(error))
            return False
        _judge(outcome, module, model, path)
    except Exception as error:
        if len(calls) > 1:
            return False
        outcome.faults.append(f"{calls[0]}: {type(error).__name__}: {error}")
    return True


def _run_calls(outcome, calls, path, patience):
    """A refused group is halved until the refused samples stand alone."""
    pending = [calls[first : first + CHUNK] for first in range(0, len(calls), CHUNK)]
    refused = 0
    while pending and refused < patience:
        group = pending.pop()
        if _exports(outcome, group, path):
            continue
        if len(group) == 1:
            refused += 1
        elif outcome.passed or outcome.faults:
            pending += [group[: len(group) // 2], group[len(group) // 2 :]]
        else:  # most likely all are refused, which single ones show sooner
            pending += [part for part in (group[1:-1], group[:1], group[-1:]) if part]
    outcome.untried += sum(map(len, pending))


def run_entry(entry, patience=PATIENCE):
    outcome, started = Outcome(entry.full_name), time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder) / "calls.circle"
        for dtype in (dtype for dtype in DTYPES if dtype in entry.supported_dtypes("cpu")):
            calls = calls_of(entry, dtype)
            outcome.samples += len(calls)
            _run_calls(outcome, calls, path, patience)
    outcome.seconds = round(time.process_time() - started, 2)
    return outcome
