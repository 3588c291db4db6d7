"""The fast schedule of `cpu` gives PyTorch's numbers, the odd ones too, and writes only to memory of its own."""

import copy
import math
import os
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import tico
from tests.support import Function
from tico.devices.cpu import weights
from tico.devices.cpu.kernels import onednn
from tico.runtime.circle_model import open_model
from tico.runtime.session import loaded_model

CASES = int(os.environ.get("TICO_RANDOM_GRAPHS", "2"))
ODD = [math.nan, math.inf, -math.inf]
LINEAR, CONVOLUTION, PACK = (
    f"mkldnn::_{name}" for name in ("linear_pointwise", "convolution_pointwise", "reorder_linear_weight")
)

needs_onednn = pytest.mark.skipif(not onednn.is_usable(), reason="this torch has no oneDNN for this processor")


@pytest.fixture(autouse=True)
def _as_on_amd(monkeypatch):
    monkeypatch.setattr(onednn, "_is_amd", lambda: True)
    monkeypatch.setattr(onednn, "has_avx512", lambda: True)
    torch.manual_seed(0)


def traced(call, *args, **kwargs):
    """The result, and how often each of torch's operators ran."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        result = call(*args, **kwargs)
    return result, Counter(event.name for event in trace.events())


def opened(module, *args, **options):
    return tico.load(tico.convert(module.eval(), args, **options), "cpu")


def assert_like(module, session, *args):
    """Returns the operators that ran."""
    before = copy.deepcopy(args)
    actual, ran = traced(session, *args)
    # The reference must not share oneDNN's faults.
    with torch.no_grad(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(actual, module(*copy.deepcopy(args)), rtol=1e-4, atol=2e-5, equal_nan=True)
    torch.testing.assert_close((session(*args), args), (actual, before), rtol=0, atol=0, equal_nan=True)
    return ran


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@needs_onednn
def test_linear_layers_and_their_activations_keep_odd_numbers():
    def forward(m, x):
        activations = (F.relu, F.relu6, F.silu, new_gelu, lambda y: y * y.sigmoid())
        normed = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * m.scale
        return [f(layer(x)) for f, layer in zip(activations, m.layers)], normed, x[0, :1] @ m.wide

    layers = nn.ModuleList(nn.Linear(256, 256, bias=place % 2 == 0) for place in range(5))
    module = Function(forward, layers=layers, scale=torch.randn(256), wide=torch.randn(256, 2048) / 16)
    x = torch.randn(2, 256, 12).mT
    x[1, :3, 7], x[1, 5] = torch.tensor(ODD), 0
    ran = assert_like(module, opened(module, x), x)
    assert ran[LINEAR] == 6 and not any(ran[f"aten::{name}"] for name in ("addmm", "tanh", "silu", "sigmoid", "pow"))


@needs_onednn
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_one_row_without_avx512(threads, monkeypatch, tmp_path):
    monkeypatch.setattr(onednn, "has_avx512", lambda: False)

    def forward(m, x):
        return [F.gelu(layer(x)) for layer in m.layers], x[0, 0] @ m.wide, x @ m.narrow

    layers = nn.ModuleList(nn.Linear(384, width, bias=width != 384) for width in (192, 257, 384, 1001))
    module = Function(forward, layers=layers, wide=torch.randn(384, 999) / 20, narrow=torch.randn(384, 200) / 20)
    tico.convert(module, (x := torch.randn(1, 1, 768)[..., ::2],)).save(tmp_path / "m.circle")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    session = tico.load(tmp_path / "m.circle", "cpu")
    assert assert_like(module, session, x)["aten::bmm"] == 6
    x[..., 5] = math.nan
    assert_like(module, session, x)

    monkeypatch.setattr(weights, "memory_bytes", lambda: 0)
    assert_like(module, tico.load(tmp_path / "m.circle", "cpu"), torch.randn(1, 1, 384))


@needs_onednn
@pytest.mark.parametrize(("rows", "threads", "packed"), [(32, 1, 4), (128, 1, 1), (128, 2, 4)])
def test_many_rows_without_avx512(rows, threads, packed, monkeypatch):
    monkeypatch.setattr(onednn, "has_avx512", lambda: False)

    def forward(m, x):
        return [f(layer(x)) + x for f, layer in zip((F.gelu, new_gelu, F.silu), m.layers)], x @ m.wide

    layers, x = nn.ModuleList(nn.Linear(256, 256) for _ in "abc"), torch.randn(1, rows, 256)
    module = Function(forward, layers=layers, wide=torch.randn(256, 512) / 16)
    x[0, 3, 7] = math.nan
    session = opened(module, x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    ran = assert_like(module, session, x)
    assert (ran[LINEAR], ran["aten::gelu"] + ran["aten::gelu_"]) == (packed, 2)


@needs_onednn
def test_each_image_size_gets_filters_in_the_layout_that_it_wants(monkeypatch):
    used, convolution = [], onednn.convolution()
    module = nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.SiLU())
    shapes = (dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    session = opened(module, torch.randn(1, 256, 5, 6), dynamic_shapes=shapes)
    monkeypatch.setattr(onednn, "convolution", lambda: lambda *args: used.append(args[:2]) or convolution(*args))
    for size in [(14, 14), (7, 7), (8, 7), (28, 28)]:
        assert_like(module, session, torch.randn(1, 256, *size))
    window, layouts = ([1, 1],) * 3 + (1,), [onednn.layout_of(weight) for _, weight in used]
    wanted = (onednn.pack_convolution(module[0].weight.detach(), window, x.shape) for x, _ in used)
    assert layouts == [*map(onednn.layout_of, wanted)]
    assert len({id(weight) for _, weight in used}) == len(set(layouts))


def _random_convolution(chance):
    groups, channels = chance.choice([(1, 1), (1, 3), (1, 24), (2, 8), (8, 8)])
    kernel, stride = ([chance.choice(choices) for _ in "hw"] for choices in ([1, 2, 3, 5], [1, 1, 2]))
    padding = "same" if stride == [1, 1] and chance.random() < 0.3 else [taps // 2 for taps in kernel]
    out = groups * chance.choice([1, 1, 3, 16])
    size = [chance.choice([1, 7, 12]) for _ in "hw"]
    pair = nn.ModuleList(nn.Conv2d(channels, out, kernel, stride, padding, groups=groups) for _ in "ab")
    x = torch.randn(chance.choice([1, 2, 2]), channels, *size)
    return pair, x.contiguous(memory_format=chance.choice([torch.contiguous_format, torch.channels_last]))


@needs_onednn
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(CASES))
def test_random_convolutions(seed):
    chance = random.Random(seed)
    pairs, images = zip(*(_random_convolution(chance) for _ in range(10)))
    ends = [lambda a, b: (a + b).relu(), lambda a, b: (F.silu(a) + b, b), lambda a, b: (F.relu6(a) + b, a * 2)]
    chosen = [chance.choice(ends) for _ in pairs]

    def forward(m, *xs):
        return [end(first(x), second(x)) for end, (first, second), x in zip(chosen, m.pairs, xs)]

    module = Function(forward, pairs=nn.ModuleList(pairs))
    for x in images:
        if len(x) > 1:
            x[0, 0, 0, 0] = math.nan
    ran = assert_like(module, opened(module, *images), *images)
    assert ran[CONVOLUTION] >= 5


@needs_onednn
def test_a_residual_is_overwritten_only_when_nothing_reads_it():
    def forward(m, x):
        a = m.layers[0](x).relu()
        b = m.layers[1](a) + a  # the convolution's own input
        c = m.layers[2](m.layers[3](b)) + b
        d = m.layers[4](m.layers[5](c)) + c
        return d, c[:, :2], m.layers[6](d) + x

    module = Function(forward, layers=nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(7)))
    ran = assert_like(module, opened(module, x := torch.randn(2, 8, 9, 9)), x)
    assert (ran[CONVOLUTION], ran[CONVOLUTION + "_"]) == (6, 1)


def test_a_strided_convolution_that_is_one_pixel_wide():
    module, x = nn.Conv2d(1, 16, 5, stride=(1, 2), padding=1), torch.randn(2, 1, 7, 3)
    assert_like(module, opened(module, x), x)


@pytest.mark.parametrize("stored", [True, False])
def test_a_strided_convolution_that_meets_only_padding(stored):
    window = {"stride": 2, "padding": (0, 1), "dilation": 3, "groups": 4}
    layer, x = nn.Conv2d(16, 16, (3, 1), **window), torch.randn(2, 9, 1, 16).permute(0, 3, 1, 2)
    given = Function(lambda x, weight: F.conv2d(x, weight, **window))
    module, args = (nn.Sequential(layer, nn.SiLU()), (x,)) if stored else (given, (x, layer.weight.detach()))
    # PyTorch itself can crash on this image unless it is contiguous.
    assert_like(lambda x, *rest: module(x.contiguous(), *rest), opened(module, *args), *args)


def test_empty_tensors():
    module = nn.Sequential(nn.Conv2d(4, 4, 5), nn.SiLU(), nn.Flatten(), nn.Linear(1024, 2048), nn.RMSNorm(2048))
    assert_like(module, opened(module, x := torch.randn(0, 4, 20, 20)), x)


def test_work_in_place_spares_what_is_still_read():
    def forward(m, x):
        a, b, c, d = x.exp(), x.sin(), x.cos(), x * 3
        row, wide = b[0], x[:1].tanh().expand(4, 4)
        return (
            a + a.t(),
            b.relu(),
            row * 2,
            c,
            c.view(16),
            c.sigmoid(),
            (d + 1).relu(),
            wide * x,
            x,
            m.weight,
            x + m.weight,
        )

    module = Function(forward, weight=torch.randn(4, 4))
    session = opened(module, x := torch.randn(4, 4))
    assert assert_like(module, session, x)["aten::add_"]
    results = session(x)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *results)}) == 1 + len(results)
    for tensor in results:
        assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.zero_().requires_grad_()
    assert_like(module, session, x)


@needs_onednn
def test_weights_are_packed_on_first_use_and_once(tmp_path, monkeypatch):
    module, rows = nn.Linear(512, 1024).eval(), torch.export.Dim("rows")
    tico.convert(module, (torch.randn(3, 512),), dynamic_shapes=({0: rows},)).save(path := tmp_path / "m.circle")
    session, ran = traced(tico.load, path, "cpu")
    assert not ran[PACK] + ran["aten::copy_"]
    runs = [assert_like(module, session, torch.randn(count, 512)) for count in (3, 1, 40)]
    assert [(ran[PACK], ran[LINEAR]) for ran in runs] == [(1, 1), (0, 1), (0, 1)]

    monkeypatch.setattr(weights, "memory_bytes", lambda: path.stat().st_size)
    ran = assert_like(module, tico.load(path, "cpu"), torch.randn(3, 512))
    assert (ran[PACK], ran[LINEAR]) == (0, 1)

    monkeypatch.setattr(onednn, "_passes_trial", lambda: False)
    assert not assert_like(module, tico.load(path, "cpu"), torch.randn(3, 512))[LINEAR]


def test_an_observer_sees_every_value_of_the_file():
    model = tico.convert(Function(lambda x: new_gelu(x).topk(2)), (x := torch.randn(5),))
    entry, seen = open_model(model).main, []
    loaded_model(tico.load(model, "cpu")).run(
        entry, [x], lambda value, tensor: seen.append((value.shape, tensor.shape))
    )
    assert seen == [(value.shape, value.shape) for node in entry.graph.nodes for value in node.outputs]


def test_a_repeated_call_is_still_checked():
    session = opened(module := nn.Linear(4, 4), x := torch.randn(2, 4))
    for wrong in ([x.double()], [x[:1]], [x.to("meta")], [x.to_sparse()], [x, x], [], [None]):
        session(x)
        with pytest.raises(tico.InputError):
            session(*wrong)
    session(x)
    with torch.autocast("cpu"):
        results = [session(x), session(x.numpy()), session(x.clone().requires_grad_())]
    torch.testing.assert_close(results, [module(x)] * 3)
    assert not any(result.requires_grad for result in results)
    session(x)
    session.close()
    with pytest.raises(tico.InputError, match="closed"):
        session(x)


def test_the_callers_default_device_changes_nothing():
    def forward(x, ids):
        return F.interpolate(x, (7, 3)), F.pad(ids, (1, 1), value=3), torch.arange(x.shape[0])

    args, shapes = (torch.randn(3, 2, 4, 4), torch.arange(4)), (({0: torch.export.Dim.DYNAMIC}, None),)
    session, expected = opened(Function(forward), *args, dynamic_shapes=shapes), forward(*args)
    with torch.device("meta"):
        actual = session(*args)
    torch.testing.assert_close(actual, expected)
