"""Sizes that depend on values."""

import runpy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.circle.test_limits import opened
from tests.forms.judge import assert_runs, expected_of, reopened
from tests.forms.size_cases import CASES, distinct, masks
from tests.forms.test_control import DEVICES, stored
from tests.fuzz.files import Parts, Sketch
from tests.litert import LiteRtRefused, run_on_litert
from tests.lowering.harness import assert_close
from tests.support import Function, operators

QUICK = ("ignored_labels", "slices_at_a_tensor", "packed_data")


@cache
def exported(name):
    torch.manual_seed(0)
    module, calls, *shapes = CASES[name]()
    return reopened(tico.convert(module, calls[0], None, *shapes)), calls, expected_of(module, calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES])
def test_it_gives_what_pytorch_gives(name, device):
    if name == "slices_at_a_tensor" and torch.__version__ < "2.13":
        pytest.skip("torch 2.10 cannot trace such a slice")
    assert_runs(*exported(name), device)


@pytest.mark.parametrize("name", ["selection", "checked"])
def test_litert_gives_the_true_shape_from_the_file_as_it_is(name):
    path, calls, expected = stored(name)
    for inputs, wanted in zip(calls, expected):
        torch.testing.assert_close(run_on_litert(path, inputs), wanted)


@pytest.mark.parametrize("name", ["selection", "checked"])
def test_a_selection_is_traced(name):
    path, calls, expected = stored(name)
    assert_runs(path, calls * 2, expected * 2, "emulator", trace=True)


@pytest.mark.filterwarnings("ignore:This call ran on cpu")
@pytest.mark.parametrize("device", DEVICES[:3])
def test_a_call_fails_where_pytorch_would(device):
    path, ((x, mask), _), _ = stored("checked")
    with tico.load(path, device) as session, pytest.raises(tico.InputError, match=r"At size_cases.py:\d+, nothing is"):
        session(x, torch.zeros_like(mask))


def test_the_file_fails_on_another_runtime_too():
    path, ((x, mask), _), _ = stored("checked")
    with pytest.raises(LiteRtRefused, match=r"(?i)gather"):
        run_on_litert(path, [x, torch.zeros_like(mask)])


def test_a_script_trims_and_checks(tt_export, torch_ttnn):
    path, calls, expected = stored("checked")
    tt_export("emit", path, "-o", "out")
    script = runpy.run_path("out/ttnn_model.py")
    model, (x, mask) = script["Model"](script["open_device"]()), calls[0]
    assert_close(list(model(x, mask).values()), expected[0], 0.02)
    with pytest.raises(ValueError, match="nothing is selected"):
        model(x, torch.zeros_like(mask))


def test_a_trimmed_result_cannot_go_into_out(tt_export):
    path, calls, expected = stored("selection")
    assert "float32[3, 5], or shorter along dimension 0" in tt_export("inspect", path).output
    with pytest.raises(tico.InputError, match="The size of output depends on the inputs' values"):
        tico.load(path, "cpu").run(calls[0], out=expected[0][0].clone())


def test_only_the_caller_may_read_a_trimmed_tensor():
    s = Sketch()
    cut = s.op("SLICE", [s.input([4]), s.constant([0]), s.input([1], "int32")], [-1])
    model = tico.CircleModel(opened(s))
    assert model(torch.arange(4.0), torch.tensor([2]).int()).tolist() == [0, 1]
    with pytest.raises(tico.InputError, match="TRIM"):
        model(torch.arange(4.0), torch.tensor([5]).int())
    s.op("EXP", [cut], [-1])
    with pytest.raises(tico.FileFormatError, match="computed from data, and not just for a result"):
        opened(s)
    (parts := Parts(stored("selection")[0].read_bytes())).notes["entries"][0]["trimmed"] = [1]
    with pytest.raises(tico.FileFormatError, match="trims an output that there is not"):
        opened(parts)


def _tight(x, mask):
    rows = x[mask]
    torch._check(rows.shape[0] <= 4)
    return rows


FAILING = {
    "outside the range that the model states": _tight,
    "equally long are not": lambda x, mask: x[mask] + x[mask.roll(1) & (x[:, 0] > -9) & (torch.arange(7) != 2)],
    "outside its tensor": lambda x, mask: x[~mask][torch.tensor([2])],
}


@pytest.mark.slow
@pytest.mark.parametrize("complaint", FAILING)
def test_what_the_capture_assumed_is_checked(complaint):
    module, x, (some, every, _) = Function(FAILING[complaint]), distinct(7, 4), masks(7)
    model = tico.convert(module, (x, some))
    with pytest.raises((RuntimeError, IndexError)):
        module(x, every)
    with pytest.raises(tico.InputError, match=complaint):
        model(x, every)


REFUSED = {
    r"aten.zeros.*nothing bounds it.*torch._check": lambda x, n: torch.zeros(n.item()),
    r"aten.layer_norm.*select after it": lambda x, n: F.layer_norm(x[:n].T, (x[:n].shape[0],)),
}


@pytest.mark.slow
@pytest.mark.parametrize("complaint", REFUSED)
def test_what_cannot_be_padded_is_refused_with_its_line(complaint):
    with pytest.raises(tico.ExportError, match=rf"(?s){complaint}.*test_sizes.py:\d+"):
        tico.convert(Function(REFUSED[complaint]), (distinct(7, 4), torch.tensor(3)))


@pytest.mark.slow
def test_a_sequence_is_not_really_packed_and_its_lengths_are_checked():
    def forward(m, x, lengths):
        return m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    x = torch.randn(3, 2, 4)
    model = tico.convert(Function(forward, rnn=nn.GRU(4, 4)), (x, torch.tensor([3, 2])))
    assert not {"SCATTER_ND", "TRIM", "CUMSUM"} & operators(model).keys()
    for device in ("cpu", "emulator"):
        with tico.load(model, device) as session, pytest.raises(tico.InputError, match="index -1"):
            session(x, torch.tensor([3, 0]))


@pytest.mark.slow
def test_half_floats_are_trimmed_and_verified(tmp_path):
    module, args = Function(lambda x, mask: (y := x[mask] * 2, y)), (distinct(7, 4).bfloat16(), masks(7)[0])
    (model := tico.convert(module, args)).save(path := tmp_path / "model.tflite")
    torch.testing.assert_close(tico.CircleModel.load(path)(*args), module(*args))
    assert tico.verify(module, model, args, device="emulator", layers=True).passed


@pytest.mark.ttnn
@pytest.mark.slow
def test_ttnn_takes_a_detector_s_size():
    args = torch.rand(25200, 85), torch.rand(25200)
    model = tico.convert(Function(lambda boxes, scores: boxes[scores > 0.5]), args)
    assert assert_runs(model, [args], [()], "mock")["calls"] < 50


def test_a_mask_may_broadcast_what_it_selects_from():
    x, mask = distinct(3), masks(3, 3)[0]
    torch.testing.assert_close(tico.convert(Function(torch.masked_select), (x, mask))(x, mask), x.masked_select(mask))


def test_numbers_are_returned_as_python_s():
    module = Function(lambda x: (x.max().item(), (x > 0).all().item(), x.argmax().item()))
    result = tico.convert(module, (distinct(4),))(x := distinct(4))
    assert result == module(x) and list(map(type, result)) == [float, bool, int]


@pytest.mark.slow
def test_the_parts_of_a_split_have_to_add_up():
    model, ((x, _), *_), _ = exported("sizes_from_a_tensor")
    with pytest.raises(tico.InputError, match="fails on these inputs"):
        model(x, torch.tensor([2, 2]))


@pytest.mark.ttnn
def test_check_finds_lengths_that_a_packed_sequence_takes(tt_export):
    exported("packed_data")[0].save("model.circle")
    assert "accepted every call" in tt_export("check", "model.circle").output
