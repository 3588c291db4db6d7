"""Models that PyTorch's own tools have quantised. Their eager results are the reference."""

import copy

import pytest
import torch
import torch.ao.quantization as ao
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import tico
from tests.fuzz.files import Parts
from tests.litert import run_on_litert
from tests.support import Function
from tico_schema import circle as schema

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")
q = torch.ops.quantized_decomposed
TYPES = {schema.TensorType.INT8: "int8", schema.TensorType.UINT8: "uint8", schema.TensorType.INT4: "int4"}


@pytest.fixture(params=["cpu", pytest.param("mock", marks=pytest.mark.ttnn)])
def check(request, tmp_path):
    """Holds a file to the module, within `step` or else to float rounding, and names the types of its stored codes."""

    def check(module, *args, stored, step=None, on_chip=0.03):
        with torch.no_grad():
            expected = tree_leaves(module(*args))
        tico.convert(module, args).save(path := tmp_path / "m.circle")
        parts = Parts(path.read_bytes())
        assert {TYPES[tensor.type] for tensor in parts.graph.tensors if tensor.quantization} == set(stored.split())
        assert parts.notes["format"] == 1 + bool(stored)
        if request.param == "mock":
            return tico.load(path, "mock", fallback=False).close()
        largest = max(float(x.abs().max()) for x in expected)
        bound = 1.01 * step if step else 2e-5 * largest
        with tico.load(path, "emulator", fallback=False) as session:
            emulated = tree_leaves(session(*args))
        for results in (tree_leaves(tico.CircleModel.load(path)(*args)), run_on_litert(path, args, xnnpack=True)):
            torch.testing.assert_close(results, expected, rtol=0, atol=bound)
        torch.testing.assert_close(emulated, expected, rtol=0, atol=bound if step else on_chip * largest)
        torch.testing.assert_close(tree_leaves(module(*args)), expected, rtol=0, atol=0)

    return check


def codes(low, high, *shape, dtype=torch.int8):
    return torch.randint(low, high + 1, shape, dtype=dtype)


def through(x, scale, zero, dtype=torch.int8):
    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return q.dequantize_per_tensor(q.quantize_per_tensor(x, scale, zero, *limits), scale, zero, *limits)


def test_pt2e_static(check):
    def forward(m, x):
        weight = q.dequantize_per_channel(m.codes, m.scales, m.zeros, 0, -127, 127, torch.int8)
        bias = q.dequantize_per_tensor(m.bias, 1e-4, 0, -(2**31), 2**31 - 1, torch.int32)
        return through(F.conv2d(through(x, 0.03, 5), weight, bias).relu(), 0.05, 0, torch.uint8)

    parts = dict(
        scales=torch.rand(8).double() / 200, zeros=torch.zeros(8).long(), bias=codes(-9999, 9999, 8, dtype=torch.int32)
    )
    check(
        Function(forward, codes=codes(-127, 127, 8, 4, 3, 3), **parts),
        torch.randn(1, 4, 6, 6),
        stored="int8",
        step=0.05,
    )


def test_pt2e_dynamic_with_a_weight_that_is_quantised_in_the_graph(check):
    def forward(m, x):
        scale, zero = q.choose_qparams.tensor(x, -128, 127, 1e-6, torch.int8)
        limits = scale, zero, -128, 127, torch.int8
        x = q.dequantize_per_tensor.tensor(q.quantize_per_tensor.tensor(x, *limits), *limits)
        return F.linear(x, through(m.weight, 0.02, 131, torch.uint8))

    check(Function(forward, weight=torch.randn(24, 32)), torch.randn(3, 32) + 1, stored="uint8")


def test_pt2e_by_token_and_by_group(check):
    def forward(m, x):
        limits = *q.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8
        x = q.dequantize_per_token(q.quantize_per_token(x, *limits), *limits, torch.float32)
        return F.linear(x, q.dequantize_per_channel_group(m.codes, m.scales, m.zeros, 0, 15, torch.uint8, 16, x.dtype))

    parts = dict(codes=codes(0, 15, 6, 32, dtype=torch.uint8), zeros=codes(0, 15, 6, 2, dtype=torch.int32))
    check(Function(forward, scales=torch.rand(6, 2), **parts), torch.randn(2, 3, 32), stored="int4")


def test_codes_as_an_input_and_as_a_result(check):
    def forward(x):
        floats = q.dequantize_per_channel(x, torch.tensor([0.5, 0.1]), torch.tensor([3, -4]), 1, -128, 127, torch.int8)
        return q.quantize_per_tensor(floats, 0.3, 100, 0, 255, torch.uint8)

    check(Function(forward), codes(-128, 127, 9, 2), stored="", step=1)


def test_a_layer_that_is_written_out(check):
    module = Function(lambda m, x: F.linear(x, m.w.to(x.dtype)) * m.s, w=codes(-127, 127, 32, 32), s=torch.rand(32))
    check(module, torch.randn(2, 32), stored="int8")


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_linear(check, dtype):
    layers = nn.Sequential(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 5)).eval()
    module = ao.quantize_dynamic(layers, {nn.Linear}, dtype)
    check(module, torch.randn(2, 3, 6), stored="int8" * (dtype is torch.qint8))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), marks=pytest.mark.slow),
        pytest.param(lambda: nn.GRU(6, 8), marks=pytest.mark.slow),
        lambda: nn.LSTMCell(6, 8),
    ],
)
def test_dynamic_recurrence(check, make):
    module = ao.quantize_dynamic(nn.Sequential(layer := make()).eval())
    check(module, torch.randn((2, 6) if isinstance(layer, nn.LSTMCell) else (2, 3, 6)), stored="int8")


@pytest.mark.parametrize(("dtype", "stored"), [(torch.quint8, "uint8"), (torch.quint4x2, "int4")])
def test_embeddings(check, dtype, stored):
    module, scales, zeros = nn.quantized.Embedding(10, 16, dtype=dtype), torch.full((10,), 0.25), torch.arange(10) + 0.5
    module.set_weight(torch.quantize_per_channel(torch.randn(10, 16), scales, zeros, 0, dtype))
    check(module.eval(), torch.tensor([1, 9, 4]), stored=stored)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out, self.sum = ao.QuantStub(), ao.DeQuantStub(), nn.quantized.FloatFunctional()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.Hardswish(), nn.ReLU6(inplace=True))
        self.head = nn.Sequential(nn.Conv1d(8, 4, 3, stride=2), nn.Flatten(), nn.Dropout(), nn.Linear(16, 5))

    def forward(self, x):
        x = F.max_pool2d(self.first(self.into(x)), 2)
        x = self.sum.add_relu(x, self.second(x))
        return self.out(self.head(F.adaptive_avg_pool2d(x[:, :, :3, :3], 3).flatten(2)))


def calibrated(module, x):
    module = ao.fuse_modules(module.eval(), ["first.0", "first.1", "first.2"])
    module.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)._replace(
        activation=ao.MinMaxObserver.with_args(reduce_range=True)
    )
    (module := ao.prepare(module))(x)
    return ao.convert(module)


def test_static_eager(check):
    module = calibrated(Residual(), x := torch.randn(2, 3, 8, 8))
    check(module, x, stored="int8", step=module.head[3].scale)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(32, 4)

    def forward(self, x):
        return self.last(torch.cat([self.norm(self.first(x) + x), x], 1)).sigmoid()


@pytest.mark.slow
def test_static_fx_and_its_verification(check):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    x = torch.randn(9, 16)
    module = prepare_fx(Joined().eval(), ao.get_default_qconfig_mapping(torch.backends.quantized.engine), (x,))
    module(x)
    module = convert_fx(module)
    check(module, x, stored="int8", step=1 / 256)
    assert tico.verify(module, tico.convert(module, (x,)), (x,)).passed


def test_fake_quantisation_after_training(check):
    module = nn.Sequential(ao.QuantStub(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4))
    module.qconfig = ao.get_default_qat_qconfig("x86")
    (module := ao.prepare_qat(module))(x := torch.randn(8, 32))
    with pytest.raises(tico.ExportError, match=r"observer of 0\.activation_post_process is on"):
        tico.convert(module.eval(), (x,))
    module.apply(ao.disable_observer)
    check(module, x, stored="int8", step=float(module[3].activation_post_process.scale))


def test_fake_quantisation_of_activations_alone(check):
    module = Function(lambda x: torch.fake_quantize_per_tensor_affine(x * 3, 0.1, 7, 0, 31))
    check(module, torch.randn(5, 7), stored="", step=1e-6)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [(lambda x: x, "returns a quantised tensor"), (lambda x: x.exp(), "exp is not supported")],
)
def test_what_a_quantised_tensor_cannot_do(function, complaint):
    with pytest.raises(tico.ExportError, match=complaint):
        tico.convert(Function(lambda x: function(torch.quantize_per_tensor(x, 0.1, 0, torch.quint8))), (torch.ones(2),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "stored"),
    [
        (lambda t: t.Int8WeightOnlyConfig(), "int8"),
        (lambda t: t.Int8DynamicActivationInt8WeightConfig(), "int8"),
        (lambda t: t.IntxWeightOnlyConfig(torch.int4, t.PerGroup(16), t.MappingType.ASYMMETRIC), "int4"),
        (lambda t: t.Int8DynamicActivationIntxWeightConfig(torch.int4, t.PerGroup(32)), "int4"),
        (lambda t: t.Float8WeightOnlyConfig(), "uint8"),
    ],
)
def test_torchao(check, config, stored):
    torchao = pytest.importorskip("torchao.quantization")
    module = nn.Sequential(nn.Linear(64, 32)).eval()
    torchao.quantize_(module, config(torchao))
    before = copy.copy(module[0]._parameters), type(module[0])
    check(module, torch.randn(2, 3, 64), stored=stored)
    assert module[0].weight is before[0]["weight"] and type(module[0]) is before[1]


@pytest.mark.slow
def test_a_program_from_convert_pt2e(tmp_path):
    pytest.importorskip("torchao")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    module, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)).eval(),
        torch.randn(2, 3, 6, 6),
    )
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    (module := prepare_pt2e(torch.export.export(module, (x,)).module(), quantizer))(x)
    torch.export.save(torch.export.export(module := convert_pt2e(module), (x,)), path := tmp_path / "m.pt2")
    for model in (tico.convert_from_pt2(path), tico.convert(module, (x,))):
        torch.testing.assert_close(model(x), module(x))
        model.save(tmp_path / "m.circle")
        assert sum(bool(t.quantization) for t in Parts((tmp_path / "m.circle").read_bytes()).graph.tensors) == 2
