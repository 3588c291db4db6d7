"""`torch.compile(module, backend="tico")`. Eager PyTorch is the reference."""

import copy
import gc
import re
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tico
from tests.support import ROOT, Function
from tico.compiling import piece

# As the entry point names it, which an environment has only after an installation.
BACKEND = resolve_name(re.search(r'dynamo_backends]\ntico = "(.*)"', (ROOT / "pyproject.toml").read_text())[1])
pytestmark = pytest.mark.filterwarnings("error::tico.TicoWarning")


@pytest.fixture(autouse=True)
def sessions(monkeypatch):
    """Those that the backend opens."""
    opened = []
    monkeypatch.setattr(piece, "load", lambda *args, **kwargs: opened.append(tico.load(*args, **kwargs)) or opened[-1])
    yield opened
    torch._dynamo.reset()


def compiled(module, dynamic=None, **options):
    return torch.compile(module, backend=BACKEND, dynamic=dynamic, options={"device": "cpu", **options})


def layers():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(inplace=True), nn.Linear(64, 32)).eval()


@pytest.mark.parametrize("device", ["emulator", pytest.param("mock", marks=pytest.mark.ttnn)])
def test_parameters_are_weights_on_the_device(sessions, device):
    module, x = layers(), torch.randn(4, 32)
    run = compiled(module, device=device, precision="bfp8")
    result, _ = run(x), run(x)
    (report,) = [session.report() for session in sessions]
    assert (report["device"], report["host_ops"], report["transfers"]) == (device, [], 2) and report["weight_bytes"]
    if device == "emulator":
        torch.testing.assert_close(result, module(x), atol=0.02, rtol=0)
        with pytest.raises(tico.TicoError, match="computes no gradients"):
            result.sum().backward()


@torch.no_grad()
def test_every_way_to_change_a_parameter_is_noticed(sessions, tmp_path):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(module)
    save_file(nn.Linear(4, 3).state_dict(), tmp_path / "other.safetensors")
    changes = [
        lambda: module.weight.mul_(2),
        lambda: module.bias.data.add_(1),
        lambda: setattr(module.weight, "data", torch.randn(3, 4)),
        lambda: module.weight.numpy().fill(0.5),
        lambda: module.load_state_dict(load_file(tmp_path / "other.safetensors"), assign=True),
        lambda: module.bias.data.add_(1),
    ]
    run(x)
    for count, change in enumerate(changes, 2):
        change()
        for _ in range(2):
            torch.testing.assert_close(run(x), module(x))
        assert len(sessions) == count
    gc.collect()
    assert [session._loaded.is_closed for session in sessions] == [True] * len(changes) + [False]


@pytest.mark.slow
@torch.no_grad()
def test_modules_of_one_class_keep_their_own_weights(sessions):
    modules, x = [layers(), layers()], torch.randn(2, 32)
    run = compiled(lambda module, x: module(x))
    for module in modules * 2:
        torch.testing.assert_close(run(module, x), module(x))
    assert len(sessions) == 2


@pytest.mark.slow
@torch.no_grad()
def test_one_export_serves_every_size(sessions):
    module = Function(lambda m, x, n: m.layers(x).reshape(x.shape[0], -1) * n, layers=layers())
    run = compiled(module, dynamic=True)
    for rows, length, factor in ((2, 3, 2), (5, 7, 2), (4, 9, 2), (4, 9, 3)):
        x = torch.randn(rows, length, 32)
        torch.testing.assert_close(run(x, factor), module(x, factor))
    assert len(sessions) == 2


@torch.library.custom_op("compile_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def mixed(m, x):
    hidden = m.first(x)
    rows = hidden.t()
    hidden.add_(halve(hidden))
    return m.second(rows.t().view(-1, 4) + torch.linalg.svdvals(x[:, :2]).sum())


@torch.no_grad()
def test_what_cannot_be_converted_runs_in_pytorch_with_one_warning(sessions):
    module, x = Function(mixed, first=nn.Linear(4, 4), second=nn.Linear(4, 2)), torch.randn(3, 4)
    run = compiled(module)
    with pytest.warns(tico.TicoWarning) as caught:
        for _ in range(2):
            torch.testing.assert_close(run(x), module(x))
    (message,) = [str(each.message) for each in caught if each.category is tico.TicoWarning]
    assert re.search(r"halve.* at .*test_compile.py:\d+: it has no converter\n.*svdvals", message)
    assert sum(session.report()["weight_bytes"] for session in sessions) == sum(x.nbytes for x in module.parameters())


@pytest.mark.slow
def test_without_the_fallback_it_is_an_error():
    with pytest.raises(tico.ExportError, match="halve"):
        compiled(lambda x: halve(x) + 1, fallback=False)(torch.ones(2))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_buffers_and_arguments_change_as_in_pytorch(mode):
    def forward(m, x):
        m.total += x.mul_(2).sum()
        return m.norm(x) * m.total, x[0]

    module = Function(forward, total=torch.zeros(()), norm=nn.BatchNorm1d(3)).train()
    twin, run = copy.deepcopy(module), compiled(module)
    with mode():
        for x in torch.randn(2, 4, 3).unbind():
            x, y = x.clone(), x.clone()
            actual, expected = run(x), twin(y)
            actual[1].add_(1), expected[1].add_(1)
            torch.testing.assert_close([actual, x, module.state_dict()], [expected, y, twin.state_dict()])


@pytest.mark.slow
def test_a_language_model_with_its_cache(sessions):
    from tests.generation import tiny

    module = tiny.model("llama", num_hidden_layers=1)
    expected = tiny.greedy(module, [5, 6, 7], 6)
    module.forward = compiled(module.forward)
    assert tiny.greedy(module, [5, 6, 7], 6) == expected and 0 < len(sessions) <= 4


def test_an_unknown_option():
    with pytest.raises(Exception, match="has no option 'devise'"):
        compiled(layers(), devise="cpu")(torch.randn(1, 32))
