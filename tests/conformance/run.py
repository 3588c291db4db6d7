"""One OpInfo entry: export its samples, write the file, and run that in every way."""

import importlib.util
import random
import re
import tempfile
import time
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch._export.utils
import torch.fx.config

import tico
from tests.conformance.compare import difference, differences
from tests.conformance.reasons import NO_CONVERTER
from tests.conformance.samples import DTYPES, Calls, calls_of
from tests.litert import LiteRtRefused, run_on_litert
from tico.runtime.circle_model import open_model

CHUNK = 64
PATIENCE = 8
"""After this many refused samples, the rest of an entry are left untried. Sooner, if none has passed."""
HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None
_list_operators_once = cache(getattr(torch._export.utils, "_materialize_cpp_cia_ops", lambda: None))


@dataclass
class Outcome:
    """Counts are of samples, over all dtypes."""

    name: str
    samples: int = 0
    passed: int = 0
    untried: int = 0
    left_out: int = 0
    """By a limit on the samples of an entry."""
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
        if self.passed < self.samples:
            return "refused"
        return "sampled" if self.left_out else "passed"


def _reason(error):
    lines = str(error).splitlines()
    line = lines[1] if lines[0].startswith("The model cannot be exported") else lines[0]
    return re.sub(r" \(\d+ times\)|torch.export cannot capture Calls: ", "", line).strip()[:200]


def _all_lack_a_converter(error, count):
    found = re.match(rf".*\n.*{NO_CONVERTER} \((\d+) times", str(error))
    return found is not None and int(found[1]) >= count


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
            if len(calls) == 1 or _all_lack_a_converter(error, len(calls)):
                _note(outcome.refusals, _reason(error))
            return False
        _judge(outcome, module, model, path)
    except Exception as error:
        if len(calls) > 1:
            return False
        outcome.faults.append(f"{calls[0]}: {type(error).__name__}: {error}")
    return True


def _hopeless(outcome, refused):
    if outcome.passed or outcome.faults:
        return refused >= PATIENCE
    return refused >= 2 or any(NO_CONVERTER in reason for reason in outcome.refusals)


def _run_calls(outcome, calls, path, every_sample):
    """A refused group is halved until the refused samples stand alone."""
    pending, refused = [calls[first : first + CHUNK] for first in range(0, len(calls), CHUNK)], 0
    if len(calls) > CHUNK:  # so that an entry which is refused outright costs little
        pending = [
            *(group for group in (pending[0][1:], *pending[1:-1], pending[-1][:-1]) if group),
            calls[:1],
            calls[-1:],
        ]
    while pending and (every_sample or not _hopeless(outcome, refused)):
        group = pending.pop()
        if _exports(outcome, group, path):
            continue
        if len(group) == 1:
            refused += 1
        elif outcome.passed or outcome.faults:
            pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        else:  # most likely all are refused, which single ones show sooner
            pending += [part for part in (group[1:-1], group[-1:], group[:1]) if part]
    outcome.untried = sum(map(len, pending))


def run_entry(entry, every_sample=False, most=None):
    """With `most`, only a seeded choice of that many samples."""
    outcome, started = Outcome(entry.full_name), time.process_time()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), _quicker_torch():
        warnings.simplefilter("ignore")
        calls = [call for dtype in DTYPES if dtype in entry.supported_dtypes("cpu") for call in calls_of(entry, dtype)]
        if most and len(calls) > most:
            outcome.left_out = len(calls) - most
            calls = random.Random(0).sample(calls, most)
        outcome.samples = len(calls)
        _run_calls(outcome, calls, Path(folder) / "calls.circle", every_sample)
    outcome.seconds = round(time.process_time() - started, 2)
    return outcome


@contextmanager
def _quicker_torch():
    """Recording source lines, listing torch's operators again and looking for a test on the stack change no value."""
    with (
        mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None, create=True),
        mock.patch("torch.testing._internal.opinfo.core.extract_test_fn", lambda: None, create=True),
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True),
        mock.patch.object(torch._export.utils, "_materialize_cpp_cia_ops", _list_operators_once, create=True),
    ):
        yield
