"""`torch.cond` and `torch.while_loop`. Tracing a branch takes torch a second, so most tests take the stored files."""

import runpy
import textwrap
from functools import cache

import pytest
import torch
from torch import nn

import tico
from tests.circle.test_stored import calls as stored_calls
from tests.forms.control_cases import CASES
from tests.forms.judge import assert_runs, expected_of, reopened
from tests.fuzz.target import STORED
from tests.litert import run_on_litert
from tests.lowering.harness import assert_close
from tests.support import Function
from tico.ir import Builder, DType, Entry, Graph, Model, Parameter, Tree, Value
from tico.ir.control import loop

NAMES = ("branch", "loop", "nested", "dynamic_control")
DEVICES = ["cpu", "litert", "emulator", pytest.param("mock", marks=pytest.mark.ttnn)]
QUICK = ("cheap_branches",)


@cache
def exported(name):
    torch.manual_seed(0)
    module, calls, *shapes = CASES[name]()
    return reopened(tico.convert(module, calls[0], None, *shapes)), calls, expected_of(module, calls)


def stored(name):
    path = STORED / f"v2/{name}.circle"
    return path, *zip(*stored_calls(path))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_it_gives_what_pytorch_gives(name, device):
    if (name, device) == ("nan_test_after_a_branch", "litert"):
        with pytest.raises(tico.DeviceError, match=r"IF at .* leads to NaN"):
            assert_runs(*exported(name), device)
    else:
        assert_runs(*exported(name), device)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_file_runs(name, device):
    assert_runs(*stored(name), device)


@pytest.mark.parametrize("name", NAMES)
def test_litert_runs_the_file_as_it_is(name):
    path, calls, expected = stored(name)
    for inputs, wanted in zip(calls, expected):
        torch.testing.assert_close(run_on_litert(path, inputs), wanted)


def test_only_a_loop_s_condition_comes_to_the_host():
    path, _, _ = stored("loop")
    with tico.load(path, "emulator") as session:
        (step,) = (step for step in session._loaded.latest_runner().program.steps if hasattr(step, "body"))
    transfers = [x for each in (step.condition, step.body) for x in each.steps if "load" in type(x).__name__]
    assert [x.result.shape for x in transfers] == [()]


@pytest.mark.parametrize("name", [QUICK[0], pytest.param("counted", marks=pytest.mark.slow)])
def test_what_needs_no_decision_is_traced(name):
    model, calls, expected = exported(name)
    assert_runs(model, calls * 2, expected * 2, "emulator", trace=True)


def test_a_trace_and_a_split_batch_are_refused_with_the_line():
    path, _, _ = stored("nested")
    with pytest.raises(tico.DeviceError, match=r"the host decides between them \(a loop control_cases.py:\d+\)"):
        tico.load(path, "emulator", trace=True)
    with pytest.raises(tico.DeviceError, match=r"WHILE at control_cases.py:\d+.* reads the batch"):
        tico.load(path, "emulator", mesh=(1, 2))


def test_a_layer_in_a_branch_has_its_own_precision():
    path, calls, expected = stored("branch")
    sizes = [
        assert_runs(path, calls, expected, "emulator", precision=p)["weight_bytes"] for p in ("bf16", {"a": "bfp8"})
    ]
    assert sizes[1] < sizes[0]


def endless():
    g, x, tree = Builder(), Value((2,), DType.FLOAT32, name="x"), Tree("tensor", 0)
    results = loop(g, [x], [], lambda g, v: [g.greater(g.narrow(v, 0, 0, 1), 0)], lambda g, v: [g.add(v, 1)])
    entry = Entry(Graph([x], g.nodes, results), [Parameter("x", tree)], tree, ["output"])
    return tico.CircleModel(Model({"forward": entry}))


@pytest.mark.filterwarnings("ignore:This call ran on cpu")
@pytest.mark.parametrize("device", DEVICES[:3])
def test_a_timeout_ends_a_loop(device):
    timing_out = pytest.raises(tico.DeviceError, match=r"(?s)timed out after 0.2 s.* loop")
    with tico.load(endless(), device, timeout=0.2) as session, timing_out:
        session(torch.ones(2))


def test_a_loop_that_takes_no_step_returns_a_copy():
    x = -torch.ones(2)
    endless()(x).zero_()
    assert x.tolist() == [-1, -1]


@pytest.mark.parametrize("name", NAMES[:3])
def test_a_script_branches_and_loops(tt_export, torch_ttnn, name):
    path, calls, expected = stored(name)
    tt_export("emit", path, "-o", "out")
    script = runpy.run_path("out/ttnn_model.py")
    model = script["Model"](script["open_device"]())
    for inputs, wanted in zip(calls, expected):
        assert_close(list(model(*inputs).values()), wanted, 0.02)


def test_inspect_shows_the_nested_graphs_and_programs(tt_export):
    path, _, _ = stored("nested")
    graph, program = (tt_export("inspect", path, option).output for option in ("--graph", "--program"))
    assert "\n      then_branch:\n" in graph and "1  FULLY_CONNECTED" in graph
    assert "\n      then:\n" in program and "ttnn.linear" in program


@pytest.mark.slow
def test_layers_are_verified_around_a_branch():
    module, calls = CASES["convolutions"]()
    report = tico.verify(module, tico.convert(module, calls[0]), calls[0], device="emulator", layers=True)
    assert report.passed and "IF" in [layer.operator for layer in report.layers]


@pytest.mark.slow
def test_a_branch_that_ignores_the_batch_runs_on_a_mesh():
    def forward(m, x, flag):
        return x * torch.cond(flag, lambda: m.layer(m.shift), lambda: m.shift * 2)

    module = Function(forward, layer=nn.Linear(32, 32), shift=nn.Parameter(torch.randn(32)))
    calls = [(torch.randn(4, 32), torch.tensor(flag)) for flag in (True, False)]
    assert_runs(tico.convert(module, calls[0]), calls, expected_of(module, calls), "emulator", mesh=(1, 2))


@pytest.mark.slow
def test_half_floats_are_widened_in_a_branch(tmp_path):
    module, calls = CASES["two_heads"]()
    module, calls = module.bfloat16(), [(x.bfloat16(),) for (x,) in calls]
    tico.convert(module, calls[0]).save(path := tmp_path / "model.tflite")
    for (x,), wanted in zip(calls, expected_of(module, calls)):
        assert_close(run_on_litert(path, [x.float()]), wanted.float(), 0.01)
        assert_close(tico.CircleModel.load(path)(x), wanted, 0.01)


@pytest.mark.slow
def test_a_program_is_left_as_it_was():
    module, calls = CASES["cheap_branches"]()
    program = torch.export.export(module, calls[0])
    before = str(program)
    assert_runs(tico.convert_from_exported_program(program), calls, expected_of(module, calls), "cpu")
    assert str(program) == before


def test_every_refusal_inside_a_branch_is_listed():
    module = Function(lambda x: torch.cond(x.sum() > 0, lambda: torch.histc(x, 2), lambda: torch.rand(2)))
    with pytest.raises(tico.ExportError, match=r"(?s)2 reasons.*histc.*test_control.py:\d+.*random numbers"):
        tico.convert(module, (torch.eye(2),))


PYTHON_BRANCHES = {
    "assigns": "if x.sum() > 0 and not x.max() > 9:\n    x += 1\n    y = x * 2\nelse:\n    y = x - 1\nreturn x + y",
    "returns": "if x.mean().item() > 0:\n    return x\nx = x.cos()\nreturn x",
    "loops": "while x.abs().max() > 1:\n    half = x / 2\n    x = half\nreturn x",
}


def _module_of(path, body):
    path.write_text(f"import torch\ndef forward(x):\n    x = x * 1\n{textwrap.indent(body, '    ')}\n")
    return Function(runpy.run_path(str(path))["forward"])


@pytest.mark.parametrize("name", PYTHON_BRANCHES)
def test_the_error_for_a_python_branch_has_code_that_does_the_same(tmp_path, name):
    module, calls = _module_of(tmp_path / "before.py", body := PYTHON_BRANCHES[name]), [(torch.full((2,), 3.0),)]
    with pytest.raises(tico.ExportError, match=r"(?s)before.py:4.*torch\.(cond|while_loop)\(") as caught:
        tico.convert(module, calls[0])
    rewritten = textwrap.dedent(str(caught.value).partition("Write it like this:\n")[2])
    after = _module_of(tmp_path / "after.py", f"{rewritten}\n{body.splitlines()[-1]}")
    calls.append((torch.full((2,), -5.0),))
    torch.testing.assert_close(expected_of(after, calls), expected_of(module, calls))


def test_a_file_without_them_stays_at_version_1(tmp_path):
    tico.convert(Function(torch.relu), (torch.ones(2),)).save(path := tmp_path / "model.circle")
    assert b'{"format":1,' in path.read_bytes() and b'{"format":2,' in stored("branch")[0].read_bytes()
