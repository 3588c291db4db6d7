"""Arguments, results, state and refusals, as the module's user sees them."""

import collections
import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import tico
from tests.support import Function, assert_exports


def reloaded(model, tmp_path):
    model.save(tmp_path / "m.circle")
    return tico.CircleModel.load(tmp_path / "m.circle")


class Options(nn.Module):
    def forward(self, x, pair, scale=2.0, *, extra=None, name="a"):
        return x * scale + pair[0] - pair[1]["b"] + (0 if extra is None else extra)


def test_keyword_nested_and_constant_arguments(tmp_path):
    x, a, b, extra = torch.randn(4, 3)
    module, pair = Options().eval(), (a, {"b": b})
    model = reloaded(tico.convert(module, (x,), {"extra": extra, "scale": 3.0, "pair": pair}), tmp_path)
    expected = module(x, pair, 3.0, extra=extra)
    torch.testing.assert_close(model(x, pair, 3.0, extra=extra), expected)
    torch.testing.assert_close(model(extra=extra, pair=[a, {"b": b}], x=x), expected)
    for call, complaint in [
        (lambda: model(x, pair, 2.0, extra=extra), "scale was fixed at 3.0"),
        (lambda: model(x, pair), "got no 'extra'"),
        (lambda: model(x, pair, 3.0, extra), "4 positional"),
        (lambda: model(x, (a, {"c": b}), extra=extra), r"keys \['b'\]"),
        (lambda: model(x[:2], pair, extra=extra), r"x should be float32\[3\], and is float32\[2\]"),
        (lambda: model(x.long(), pair, extra=extra), "is int64"),
    ]:
        with pytest.raises(tico.InputError, match=complaint):
            call()


@dataclasses.dataclass
class Boxes:
    corners: torch.Tensor
    scores: list
    note: torch.Tensor | None = None


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


def test_results_keep_their_structure(tmp_path):
    x = torch.randn(3)
    module = Function(lambda x: {"pair": Pair(-x, x), 3: [None, 7, "text"], "boxes": Boxes(x + 1, [x * 2])})
    result = reloaded(tico.convert(module, (x,)), tmp_path)(x)
    assert list(result) == ["pair", 3, "boxes"] and result[3] == [None, 7, "text"]
    assert type(result["pair"]) is Pair and type(result["boxes"]) is Boxes and result["boxes"].note is None
    torch.testing.assert_close(
        [*result["pair"], result["boxes"].corners, *result["boxes"].scores], [-x, x, x + 1, x * 2]
    )


def test_a_dataclass_argument():
    boxes = Boxes(torch.randn(2), [torch.randn(2)])
    assert_exports(lambda b: b.corners + b.scores[0], boxes)


def test_a_class_that_is_not_imported_gets_a_stand_in(tmp_path):
    kind = collections.namedtuple("Vanishing", "first second")
    model = reloaded(tico.convert(Function(lambda x: kind(x, -x)), (x := torch.randn(2),)), tmp_path)
    torch.testing.assert_close(model(x).second, -x)


def test_results_share_memory_with_nothing():
    model = assert_exports(Function(lambda m, x: (x, m.w, x.view(-1), x), w=torch.ones(100)), x := torch.randn(2, 3))
    before = x.clone()
    for result in model(x):
        result.zero_()
    torch.testing.assert_close((x, model(x)[1]), (before, torch.ones(100)))


def test_one_example_given_twice_stays_two_inputs():
    x, y = torch.randn(2, 3)
    torch.testing.assert_close(tico.convert(Function(lambda a, b: a - 2 * b), (x, x))(x, y), x - 2 * y)


def test_non_contiguous_inputs_and_numpy_arrays():
    x = torch.randn(4, 6).t()
    model = assert_exports(lambda a: a.reshape(-1)[::5] * 2, x)
    for array in (x.numpy().astype(">f8"), np.asfortranarray(x.numpy()), x.numpy()[::-1][::-1]):
        torch.testing.assert_close(model(array), x.reshape(-1)[::5] * 2)


def test_as_strided_is_refused_with_a_non_contiguous_example():
    with pytest.raises(tico.ExportError, match="contiguous"):
        tico.convert(Function(lambda x: x.as_strided((2, 2), (1, 2))), (torch.randn(3, 4).t(),))


def test_tied_weights_are_stored_once(tmp_path):
    table, head = nn.Embedding(500, 100), nn.Linear(100, 500, bias=False)
    head.weight = table.weight
    assert_exports(nn.Sequential(table, head), torch.tensor([3, 499])).save(tmp_path / "m.circle")
    assert table.weight.nbytes < (tmp_path / "m.circle").stat().st_size < 1.05 * table.weight.nbytes


def test_training_on_does_not_change_an_exported_model():
    module, x = nn.Linear(40, 40).eval(), torch.randn(40)
    expected, model = module(x).detach(), tico.convert(module, (x,))
    module.weight.data.zero_()
    torch.testing.assert_close(model(x), expected)


def test_training_mode_gets_a_warning():
    with pytest.warns(tico.TicoWarning, match="training mode"):
        tico.convert(nn.Linear(2, 2), (torch.randn(2),))


def test_an_ordered_dict_stays_one():
    assert_exports(lambda x: collections.OrderedDict(b=x, a=-x), torch.randn(2))


def add_in_place(m, x):
    m.total.add_(x)
    return m.total * 2


def assign(m, x):
    m.total = m.total + x
    return m.total * 2


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("step", [add_in_place, assign])
def test_state_is_carried_and_reset(step, device, tmp_path):
    start, x = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])
    module = Function(step, total=start.clone())
    model = reloaded(tico.convert(module, (x,)), tmp_path)
    assert torch.equal(module.total, start)
    with tico.load(model, device) as session:
        for _ in range(2):
            torch.testing.assert_close([session(x), session(x)], [(start + x) * 2, (start + 2 * x) * 2])
            session.reset()


def test_a_changed_input_is_written_back(tmp_path):
    def scale_row(x, y):
        x[0].mul_(y)
        return x.sum()

    x, y = torch.randn(2, 3), torch.randn(3)
    ours, theirs = x.clone(), x.clone()
    model = reloaded(tico.convert(Function(scale_row), (ours, y)), tmp_path)
    assert torch.equal(ours, x)
    torch.testing.assert_close((model(ours, y), ours), (scale_row(theirs, y), theirs))


@pytest.mark.filterwarnings("error::tico.TicoWarning")
@pytest.mark.parametrize(
    "kind", [torch.clone, torch.Tensor.bfloat16, torch.Tensor.numpy], ids=["float32", "bfloat16", "numpy"]
)
def test_a_changed_input_that_overlaps_another_gets_a_warning(kind):
    rows = kind(torch.zeros(3, 3))
    examples = tuple(torch.as_tensor(row).clone() for row in rows[:2])
    model = tico.convert(Function(lambda a, b: a.add_(1) + b), examples)
    model(rows[:, 0], rows[:, 1])
    with pytest.warns(tico.TicoWarning, match="shares memory"):
        model(rows[:, 0], rows[0])


def test_out_fills_the_callers_tensors():
    x = torch.randn(3)
    with tico.load(tico.convert(Function(lambda x: (x + 1, {"k": -x})), (x,)), "cpu") as session:
        out = (torch.empty(3), {"k": torch.empty(3)})
        assert session.run((x,), out=out) is out
        torch.testing.assert_close(out, (x + 1, {"k": -x}))
        with pytest.raises(tico.InputError, match=r"should be float32\[3\]"):
            session.run((x,), out=(torch.empty(1, 3), out[1]))
    with pytest.raises(tico.InputError, match="closed"):
        session(x)


def test_auto_says_which_device_it_took(capsys):
    with tico.load(tico.convert(nn.ReLU().eval(), (torch.randn(2),))) as session:
        assert f"running on {session.device}" in capsys.readouterr().err


def helper(x):
    return torch.histc(x).abs()


def test_one_error_lists_every_unsupported_operator_with_its_line():
    def unsupported(x):
        noise = torch.rand_like(x)
        return helper(x + noise), x.long().bincount()

    with pytest.raises(tico.ExportError) as caught:
        tico.convert(Function(unsupported), (torch.randn(8),))
    line = unsupported.__code__.co_firstlineno + 1
    assert f"test_interface.py:{line}: noise = torch.rand_like(x)" in str(caught.value)
    assert "return torch.histc(x).abs()" in str(caught.value) and "aten.bincount" in str(caught.value)


def test_a_branch_on_data_is_explained_with_its_line():
    with pytest.raises(tico.ExportError, match=r"(?s)depends on the values.*if x.sum\(\) > 0"):
        tico.convert(Function(lambda x: x if x.sum() > 0 else -x), (torch.randn(2),))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda scripted: scripted, nn.Sequential], ids=["whole", "inside"])
def test_torchscript_is_refused_with_the_fix(wrap):
    with pytest.raises(tico.TicoError, match=r"TorchScript.*nn\.Module") as caught:
        tico.convert(wrap(torch.jit.script(nn.Linear(3, 2))).eval(), (torch.randn(2, 3),))
    assert "<string>" not in str(caught.value)


def test_reshaping_an_input_in_place_is_refused_with_the_fix():
    with pytest.raises(tico.ExportError, match=r"from \[2, 3\] to \[3, 2\].*without the underscore"):
        tico.convert(Function(lambda x: x.t_().add_(1)), (torch.randn(2, 3),))


def test_a_dynamic_dimension_that_a_weight_fixes():
    with pytest.raises(tico.ExportError, match=r"specialized width to 3.*Leave it static"):
        tico.convert(nn.Linear(3, 2).eval(), (torch.randn(2, 3),), dynamic_shapes=({1: torch.export.Dim("width")},))


class UsesData(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.linear.weight.data.clamp_(-0.1, 0.1)
        y = self.linear(x.data)
        y.data *= 2
        self.total.data += y[0]
        return y + self.total


def test_dot_data_is_read_and_written_through():
    module, x = UsesData().eval(), torch.randn(4, 3)
    with tico.load(tico.convert(module, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)), "cpu") as session:
        for rows in (x, x[:3]):
            torch.testing.assert_close(session(rows), module(rows))


@pytest.mark.parametrize("other", [lambda y: y * 3, lambda y: y.data.t_()], ids=["values", "strides"])
def test_assigning_to_dot_data_is_refused_with_its_line(other):
    def assigns(x):
        y = x + 1
        y.data = other(y)
        return y

    with pytest.raises(tico.ExportError, match=r"(?s)Use copy_.*y.data = other\(y\)"):
        tico.convert(Function(assigns), (torch.randn(3, 3),))


def test_a_key_that_is_not_unicode(tmp_path):
    module, x = Function(lambda x: {"\udc80": x + 1}), torch.randn(2)
    tico.convert(module, (x,)).save(tmp_path / "m.circle")
    torch.testing.assert_close(tico.CircleModel.load(tmp_path / "m.circle")(x), module(x))


def test_a_pt2_converts(tmp_path):
    module, x = nn.Sequential(nn.Linear(3, 2), nn.ReLU()).eval(), torch.randn(4, 3)
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "m.pt2")
    torch.testing.assert_close(tico.convert_from_pt2(tmp_path / "m.pt2")(x), module(x))


def test_strict_capture():
    assert_exports(nn.Linear(3, 2), torch.randn(3), strict=True)


@pytest.mark.filterwarnings("error::tico.errors.TicoWarning")
def test_as_strided_gets_a_warning_only_where_an_input_decides_what_it_reads():
    x, module = torch.randn(3, 4), Function(lambda x: (x + 1).as_strided((2, 2), (1, 2)))
    with pytest.warns(tico.TicoWarning, match=r"test_interface.py:\d+.*transposed or sliced input"):
        tico.convert(module, (x,))
    with pytest.raises(tico.ExportError, match="contiguous clones"):
        tico.convert_from_exported_program(torch.export.export(module, (x.t(),)))
    assert_exports(lambda x: x.clone(memory_format=torch.contiguous_format).as_strided((2, 2), (1, 2)), x.t())


def test_several_threads_convert_at_once():
    shared, streams = nn.Linear(4, 4).eval(), (sys.stdout, sys.stderr)

    def work(width):
        module, x = nn.Sequential(shared, nn.Linear(4, width), nn.BatchNorm1d(width)).eval(), torch.randn(2, 4)
        model = tico.convert(module, (x,))
        assert tico.verify(module, model, (x,))
        return module, x, model(x)

    with ThreadPoolExecutor(4) as pool:
        for module, x, result in list(pool.map(work, range(1, 9))):
            torch.testing.assert_close(result, module(x))
    assert (sys.stdout, sys.stderr) == streams


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "meta device.*Load the weights"),
        (lambda: nn.Sequential(nn.Linear(2, 2, device="meta"), nn.Linear(2, 2)), "meta|load the weights"),
        (lambda: nn.LazyLinear(2), "Call the model once"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_without_values_is_refused(layer, message, device):
    with pytest.raises(tico.ExportError, match=message):
        tico.convert(layer().eval(), (torch.zeros(1, 2, device=device),))
