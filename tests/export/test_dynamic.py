"""A model that is exported once runs at other sizes, or refuses them."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import tico
from tests.litert import run_on_litert
from tests.support import ROOT, Function
from tests.zoo import ZOO
from tico.export.registry import ATEN_DECOMPOSITIONS
from tico.loading.dynamic import make_dynamic
from tico.loading.subject import Subject, load_subject
from tico.runtime.circle_model import open_model


def exported(function, example, path, dims=(0, 1)):
    module = function if isinstance(function, nn.Module) else Function(function)
    tico.convert(module, (example,), dynamic_shapes={"args": (dict.fromkeys(dims, Dim.DYNAMIC),)}).save(path)
    return module, tico.CircleModel.load(path)


CASES = {
    "slices": lambda x: (x[:, 1:], x[-1], x[:, ::2], x[:, :-1].flatten()),
    "sizes as numbers": lambda x: (x / x.shape[1] + torch.arange(x.shape[1])[:, None], x.new_ones(2 * x.shape[0])),
    "movement": lambda x: (torch.cat([x, x.flip(1)], 1).mT, x.repeat(2, 1, 1), F.pad(x, (0, 0, 1, 2))),
    "reductions": lambda x: (x.mean(1), x.var(1), x.softmax(1), x.cumsum(1), x.argmax(1)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "halves": lambda x: x[:, : math.floor(x.shape[1] / 2)] * 2,
}


@pytest.mark.parametrize("name", CASES)
def test_the_examples_size_is_not_baked_in(name, tmp_path):
    module, model = exported(CASES[name], torch.randn(2, 9, 4), path := tmp_path / "m.circle")
    for x in (torch.randn(1, 8, 4), torch.randn(5, 33, 4)):
        torch.testing.assert_close(model(x), module(x))
        torch.testing.assert_close(tico.CircleModel(open_model(path, fold=False))(x), module(x))
        torch.testing.assert_close(run_on_litert(path, [x]), tree_leaves(module(x)))


def test_an_input_whose_size_is_computed_from_those_of_others(tmp_path):
    module = Function(lambda mask, a, b: mask + torch.cat([a.flatten(), b]))
    shapes = {"args": ({0: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO}, {0: Dim.AUTO})}
    example = torch.randn(17), torch.randn(3, 4), torch.randn(5)
    tico.convert(module, example, dynamic_shapes=shapes).save(tmp_path / "m.circle")
    model, others = tico.CircleModel.load(tmp_path / "m.circle"), (torch.randn(2, 5), torch.randn(3))
    torch.testing.assert_close(model(mask := torch.randn(13), *others), module(mask, *others))
    with pytest.raises(tico.InputError, match=r"is float32\[1\], where the other dimensions give s\d = "):
        model(torch.randn(1), *others)


def test_ranges_and_equalities_are_checked():
    batch, half = Dim("batch", max=8), Dim("half", min=3, max=20)
    module, shapes = Function(lambda a, b: (a.sum(1) + b, a.shape[1] + 1)), ({0: batch, 1: 2 * half}, {0: batch})
    model = tico.convert(module, (torch.randn(3, 8), torch.randn(3)), dynamic_shapes={"args": shapes})
    torch.testing.assert_close(model(a := torch.randn(8, 12), b := torch.randn(8)), module(a, b))
    for rows, columns, length, complaint in ((9, 8, 9, "1 to 8"), (3, 8, 4, "s0 = 3"), (3, 9, 3, r"2\*s1")):
        with pytest.raises(tico.InputError, match=complaint):
            model(torch.randn(rows, columns), torch.randn(length))


@pytest.mark.parametrize("through_pt2", [False, True])
def test_sizes_that_would_take_another_branch_are_refused(through_pt2, tmp_path):
    module = Function(lambda x: x * 2 if x.shape[0] % 3 == 0 and x.shape[0] > x.shape[1] else -x)
    _, model = exported(module, example := torch.randn(6, 4), tmp_path / "m.circle")
    if through_pt2:
        shapes = {"args": ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)}
        torch.export.save(torch.export.export(module, (example,), dynamic_shapes=shapes), tmp_path / "m.pt2")
        model = tico.convert_from_pt2(tmp_path / "m.pt2")
    torch.testing.assert_close(model(x := torch.randn(9, 2)), module(x))
    for shape in ((7, 2), (6, 6)):
        with pytest.raises(tico.InputError, match="was exported for"):
            model(torch.randn(shape))


def test_a_size_that_squeeze_would_drop_is_refused(tmp_path):
    _, model = exported(lambda x: x.squeeze() + 1, torch.randn(3, 1, 4), tmp_path / "m.circle", dims=[0])
    assert model(torch.randn(2, 1, 4)).shape == (2, 4)
    with pytest.raises(tico.InputError, match="was exported for"):
        model(torch.randn(1, 1, 4))


def tokens(batch, length, vocabulary):
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return {"input_ids": torch.randint(vocabulary, (batch, length)), "attention_mask": mask.long()}


def zoo(name, size):
    return Subject(*getattr(ZOO[name], size)())


def images(name, *shapes):
    return [{name: torch.randn(shape)} for shape in shapes]


MODELS = {
    "tiny-minilm": lambda: (zoo("minilm", "tiny"), "input_ids:0,1", [tokens(1, 5, 99), tokens(3, 33, 99)]),
    "tiny-gpt2": lambda: (zoo("gpt2", "tiny"), "input_ids:0,1", [tokens(1, 5, 99), tokens(3, 33, 99)]),
    "unet": lambda: (
        load_subject(str(ROOT / "samples/unet.py")),
        "image:2,3",
        images("image", (1, 3, 16, 24), (1, 3, 72, 40)),
    ),
    "minilm": lambda: (
        zoo("minilm", "real"),
        "input_ids:0,1",
        [tokens(batch, length, 30000) for batch in (1, 3, 8) for length in (5, 33, 128)],
    ),
    "resnet50": lambda: (
        zoo("resnet50", "real"),
        "pixel_values:0",
        images("pixel_values", *[(batch, 3, 224, 224) for batch in (1, 3, 8)]),
    ),
}
REAL = [pytest.param(name, marks=[pytest.mark.slow, pytest.mark.hub]) for name in ("minilm", "resnet50")]


@pytest.fixture(scope="module", params=["tiny-minilm", "tiny-gpt2", "unet", *REAL])
def dynamic(request, tmp_path_factory):
    torch.manual_seed(0)
    subject, dimensions, calls = MODELS[request.param]()
    make_dynamic(subject, [dimensions])
    path = tmp_path_factory.mktemp("dynamic") / "m.circle"
    tico.convert(subject.module, subject.args, subject.kwargs, subject.dynamic_shapes).save(path)
    with torch.no_grad():
        return path, [(kwargs, tree_leaves(subject.module(**kwargs))) for kwargs in calls]


def test_a_model_on_cpu_and_litert(dynamic):
    path, calls = dynamic
    with tico.load(path, "cpu") as session:
        for kwargs, expected in calls:
            for outputs in (tree_leaves(session(**kwargs)), run_on_litert(path, list(kwargs.values()), xnnpack=True)):
                for actual, wanted in zip(outputs, expected, strict=True):
                    torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))


def test_a_model_on_the_emulator(dynamic):
    path, calls = dynamic
    with tico.load(path, "emulator", fallback=False) as session:
        for kwargs, expected in calls:
            for actual, wanted in zip(tree_leaves(session(**kwargs)), expected, strict=True):
                assert actual.shape == wanted.shape and (actual - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.ttnn
def test_a_model_on_the_mock(dynamic):
    path, calls = dynamic
    with tico.load(path, "mock", fallback=False) as session:
        for kwargs, expected in calls:
            assert [x.shape for x in tree_leaves(session(**kwargs))] == [x.shape for x in expected]


X = torch.linspace(-1, 1, 12).reshape(3, 4)
BRANCHES = {
    "one size": (lambda x: x * 2 if x.shape[0] == 1 else x * 3, [(1, 1), (1, 5)]),
    "a size as a truth": (lambda x: x + 1 if x.shape[1] - 1 else x, [(1, 1), (5, 1)]),
    "a test as a number": (lambda x: x * int(x.shape[0] > 1), [(1, 1), (1, 5)]),
    "both sizes": (lambda x: x * 2 if x.numel() == 1 else x * 3, [(1, 1)]),
    "another structure": (lambda x: (x, x) if x.shape[0] > 1 else x, [(1, 1), (1, 5)]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_size_of_one_is_refused_where_python_takes_another_path(name, tmp_path):
    function, refused = BRANCHES[name]
    with pytest.warns(tico.TicoWarning, match=r"another path at a size of 1 .*test_dynamic.py:\d+"):
        module, model = exported(function, torch.randn(3, 4), tmp_path / "model.circle")
    for shape in [(1, 1), (1, 5), (5, 1), (2, 2)]:
        x = torch.randn(shape)
        if shape in refused:
            with pytest.raises(tico.InputError, match="Use such sizes"):
                model(x)
        else:
            torch.testing.assert_close(model(x), module(x))


@pytest.mark.parametrize("example", [torch.randn, torch.zeros])
def test_a_branch_on_two_sizes_of_three_is_found_with_any_example(example):
    module = Function(lambda x: x * 2 if x.shape[0] * x.shape[2] == 1 else x * 3)
    shapes = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC},),)
    with pytest.warns(tico.TicoWarning, match="another path"):
        model = tico.convert(module, (example(3, 4, 5),), dynamic_shapes=shapes)
    with pytest.raises(tico.InputError, match="Use such sizes"):
        model(torch.randn(1, 4, 1))
    torch.testing.assert_close(model(x := torch.randn(2, 1, 1)), module(x))


@pytest.mark.filterwarnings("error::tico.errors.TicoWarning")
def test_a_shortcut_at_a_size_of_one_changes_nothing(tmp_path):
    module, model = exported(lambda x: x.mean(0) if x.shape[0] > 1 else x[0], X, tmp_path / "m.circle")
    torch.testing.assert_close(model(X[:1]), module(X[:1]))


def test_a_decomposition_that_branches_at_one_refuses_it(monkeypatch):
    function = BRANCHES["one size"][0]
    operator = torch.library.custom_op("dynamic::branch", function, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_fake(torch.empty_like)
    monkeypatch.setitem(ATEN_DECOMPOSITIONS, torch.ops.dynamic.branch.default, function)
    with pytest.warns(tico.TicoWarning, match="another path"):
        model = tico.convert(Function(operator), (X,), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    with pytest.raises(tico.InputError, match="Use such sizes"):
        model(X[:1])


def test_a_method_that_branches_at_one_refuses_it():
    module, shapes = Function(BRANCHES["one size"][0]), {"forward": {"args": ({0: Dim.DYNAMIC},)}}
    with pytest.warns(tico.TicoWarning, match="another path"):
        model = tico.convert_methods(module, {"forward": (X,)}, shapes)
    with pytest.raises(tico.InputError, match="Use such sizes"):
        model(X[:1])


def test_a_branch_whose_test_has_no_value_at_a_size_of_one(tmp_path):
    def forward(x):
        return x * 2 if 100 // (x.shape[0] // 2) > 5 else x

    module, model = exported(forward, torch.randn(6, 8), tmp_path / "m.circle")
    torch.testing.assert_close(model(x := torch.randn(7, 9)), module(x))
    with pytest.raises(tico.InputError):
        model(torch.randn(1, 9))


def written_through_a_copy(x):
    return x.t().contiguous().add_(1)


def source_written_after_a_copy(x):
    flat = (y := x * 2).t().flatten()
    return flat + y.add_(1).sum()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 50 else x, (1, 60)),
        (lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] // 8 > 8 else x, (1, 80)),
        (written_through_a_copy, (1, 4)),
        (source_written_after_a_copy, (1, 4)),
    ],
)
def test_a_difference_at_one_that_the_examples_trace_hides(function, shape, tmp_path):
    with pytest.warns(tico.TicoWarning, match=r"another path at a size of 1 .*test_dynamic.py:\d+"):
        module, model = exported(function, X.clone(), tmp_path / "m.circle")
    with pytest.raises(tico.InputError):
        model(torch.randn(shape))
    torch.testing.assert_close(model(x := torch.randn(2, 90)), module(x))


@pytest.mark.filterwarnings("error::tico.errors.TicoWarning")
def test_a_program_without_its_python_gets_a_warning_about_a_size_of_one():
    def program(least):
        shapes = (({0: Dim("batch", min=least)},),)
        return torch.export.export(Function(BRANCHES["one size"][0]), (X,), dynamic_shapes=shapes)

    with pytest.warns(tico.TicoWarning, match="dimension 0 of .* could not be 1.*min=3"):
        tico.convert_from_exported_program(program(1))
    with pytest.raises(tico.InputError, match="3 or more"):
        tico.convert_from_exported_program(program(3))(X[:1])
