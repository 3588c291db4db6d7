"""`tt-export repro`. Refusals come from the mock; wrong results and crashes are planted in the emulator."""

import os
import re
import runpy
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import tico
from tests.support import Function
from tico.devices.backend import Options
from tico.devices.ttnn.emulator import Emulator
from tico.devices.ttnn.emulator.table import EMULATIONS
from tico.ir import ops
from tico.jobs.repro import distinct, write_problems
from tico.lowering import lower
from tico.lowering.select.registry import RULES, Rule
from tico.runtime.circle_model import open_model
from tico.standalone.probe import Probe
from tico.standalone.scan import scan

X = torch.linspace(-1, 1, 256).reshape(8, 32)
WHOLE = torch.arange(1, 9).reshape(2, 4) % 3


def program_of(module, *args):
    return lower(open_model(tico.convert(module.eval(), args)).main.graph, Options())


class Faulty(Emulator):
    """Passes each call of one function through `fault`."""

    def __init__(self, name, fault):
        super().__init__()
        self._name, self._fault = name, fault

    def bind(self, call):
        function, args, kwargs = super().bind(call)
        return partial(self._fault, function) if call.function == self._name else function, args, kwargs


def changed(change):
    def fault(function, *args, **kwargs):
        result = function(*args, **kwargs)
        result.write(change(result.read()), None)
        return result

    return fault


def raising(error):
    def fault(function, *args, **kwargs):
        raise error

    return fault


def swapped(function, first, second, **kwargs):
    if first.spec.shape == X.shape:
        raise TypeError("incompatible function arguments")
    return function(second, first, **kwargs)


def probed(module, device, **options):
    found = []
    Probe(program_of(module, X), device, found.append, **options)([X])
    return distinct(found)


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1), nn.Linear(32, 32), nn.Softmax(-1))


@pytest.mark.parametrize(
    ("fault", "kind", "category"),
    [
        (changed(lambda y: y * 2), "wrong result", "wrong answer"),
        (changed(lambda y: y + torch.randn_like(y) * y.std() / 5), "wrong result", "low PCC"),
        (raising(RuntimeError("no room for 123 bytes")), "refused call", "unsupported case"),
        (raising(TypeError("incompatible function arguments")), "refused call", "argument mismatch"),
    ],
)
def test_a_fault_is_one_problem_however_often_it_occurs(fault, kind, category):
    (problem,) = probed(network(), Faulty("ttnn.linear", fault))
    assert (problem.kind, problem.category, problem.operator_category) == (kind, category, "matmul")
    assert [source.module for source, _ in problem.uses] == ["0", "2"]


def test_arguments_that_work_when_swapped_are_in_the_wrong_order():
    (problem,) = probed(Function(lambda m, x: x.maximum(m.row), row=torch.randn(32)), Faulty("ttnn.maximum", swapped))
    assert problem.category == "argument order"


def test_a_sound_device_has_no_problems():
    convolution = nn.Sequential(nn.Unflatten(0, (1, 2, 4)), nn.Conv2d(2, 8, 3), nn.MaxPool2d(2))
    assert probed(network(), Emulator()) == probed(convolution, Emulator()) == []


@pytest.mark.parametrize("with_weights", [False, True])
def test_the_reproducer_of_a_wrong_result_fails_only_with_the_fault(tmp_path, monkeypatch, torch_ttnn, with_weights):
    module = nn.Linear(32, 32)
    problems = probed(module, Faulty("ttnn.linear", changed(lambda y: y * 2)), with_weights=with_weights)
    write_problems(problems, tmp_path, "emulator", Options(), force=False)
    saved = torch.load(tmp_path / "01_linear_wrong_answer.pt", weights_only=True)
    assert set(saved) == ({"expected", "x0", "x1", "x2"} if with_weights else {"expected"})
    assert torch.allclose(saved["expected"][0], module(X), atol=0.02) == with_weights

    test = runpy.run_path(str(tmp_path / "test_01_linear_wrong_answer.py"))["test_01_linear_wrong_answer"]
    test()
    right = EMULATIONS["ttnn.linear"]
    monkeypatch.setitem(EMULATIONS, "ttnn.linear", lambda *args, **kwargs: right(*args, **kwargs) * 2)
    with pytest.raises(AssertionError, match="relative L2 error 1"):
        test()


def _ends(function, *args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def _hangs(function, *args, **kwargs):
    time.sleep(600)


def _setup(path, fault):
    return lower(open_model(path).main.graph, Options()), [X], Faulty("ttnn.softmax", fault)


@pytest.mark.parametrize(
    ("fault", "timeout", "reason"),
    [(_ends, None, "ended with signal 9"), pytest.param(_hangs, 5, "did not return in 5 s", marks=pytest.mark.slow)],
)
def test_a_call_that_never_comes_back_is_a_crash(tmp_path, fault, timeout, reason):
    tico.convert(network().eval(), (X,)).save(path := tmp_path / "model.circle")
    (problem,) = scan(partial(_setup, path, fault), timeout=timeout)
    assert (problem.operator, problem.category) == ("ttnn.softmax", "crash")
    assert reason in problem.reason


@pytest.fixture
def plain_pow(monkeypatch):
    """Leaves POW only ttnn's own function, which takes no integer exponents."""
    monkeypatch.setitem(RULES, ops.POW, [Rule(lambda tt, a, b: tt.pow(tt.tiles(a), tt.tiles(b)))])


def test_each_distinct_fallback_gets_a_ticket_whose_text_stays_text(tt_export, plain_pow):
    model = tico.convert(Function(lambda a, b: (a**b, a[0] ** b[1], a + 2**40)), (WHOLE, WHOLE + 1))
    for node in open_model(model).main.graph.nodes:
        node.source = replace(node.source, text="```\n# heading")
    model.save("model.circle")
    assert "Found 2 problems" in tt_export("repro", "model.circle", "--device", "emulator").output
    ticket = Path("repro/01_pow_unsupported_case.md").read_text()
    facts = ["category: elementwise", "category: unsupported case", "[2, 4] | int32 | TILE", "int64[4]", "- torch 2."]
    assert all(fact in ticket for fact in facts) and "has not been run" in ticket
    assert "\n# heading" not in ticket and "````text" in ticket
    assert "ttnn.add(x0, x1)" in Path("repro/test_02_add_unsupported_case.py").read_text()
    assert "--force" in tt_export("repro", "model.circle", "--device", "emulator", status=2).output


def test_a_model_without_problems_writes_nothing(tt_export):
    tico.convert(network().eval(), (X,)).save("model.circle")
    assert "Found no problem." in tt_export("repro", "model.circle", "--device", "emulator").output
    assert not Path("repro").exists()


@pytest.mark.ttnn
def test_a_reproducer_fails_on_the_mock_for_the_reason_in_its_ticket(tt_export, plain_pow, capfd):
    tico.convert(Function(lambda a, b: a**b), (WHOLE, WHOLE + 1)).save("model.circle")
    assert "its test fails on mock" in tt_export("repro", "model.circle", "--device", "mock").output
    ticket = Path("repro/01_pow_unsupported_case.md").read_text()
    reason = re.search(r"it fails with:\n\n```text\n(.*)", ticket)[1]
    assert "ttnn.pow does not take int32" in ticket and "INT32 is not supported" in reason
    tt_export("mock", sys.executable, "-m", "pytest", "repro", status=1)
    printed = capfd.readouterr().out
    assert reason in printed and "1 failed" in printed
