"""Convolutions, pools, padding, resizing, norms and recurrent layers against PyTorch."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tico
from tests.operators.judges import Calls, check

needs_torch_2_13 = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch 2.10 misstates an LSTM's state shape, and pins a pooled size's parity"
)

LINE, IMAGE, VOLUME = (2, 4, 9), (2, 4, 7, 9), (2, 4, 5, 6, 7)


class Each(nn.Module):
    """Many layers on one input, since an export costs more than a layer."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layer if isinstance(layer, nn.Module) else Calls(layer) for layer in layers)
        for tensor in self.state_dict().values():
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def layer(name, count):
    return getattr(nn, f"{name}{count}d")


def convolutions(count):
    conv, transposed = layer("Conv", count), layer("ConvTranspose", count)
    return [
        conv(4, 6, 3, stride=2, padding=1),
        conv(4, 6, 2, padding="same", dilation=3, bias=False),
        conv(4, 6, 2, padding="valid", groups=2),
        conv(4, 8, 3, padding=2, dilation=2, stride=2, groups=4),
        *(conv(4, 2, 3, padding=2, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
        transposed(4, 3, 3, stride=2, padding=1, output_padding=1),
        transposed(4, 3, 2, stride=3, output_padding=2, bias=False),
        transposed(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
        transposed(4, 4, 2, stride=2, padding=3, groups=4),
    ]


def pools(count):
    maximum, average = layer("MaxPool", count), layer("AvgPool", count)
    made = [maximum(2), maximum(2, 1, 1, dilation=2), average(2)]
    for ceil_mode, flag in itertools.product((False, True), repeat=2):
        made.append(maximum(3, 2, 1, dilation=1 + flag, ceil_mode=ceil_mode, return_indices=flag))
        made.append(average(4, 3, 1, ceil_mode=ceil_mode, count_include_pad=flag))
    return made + ([average(3, 2, 1, ceil_mode=True, divisor_override=5)] if count > 1 else [])


def adaptive_pools(count):
    sizes = [1, 3, 4, 11, (None, 1, 2)[:count] if count > 1 else 9]
    return [
        *(layer("AdaptiveAvgPool", count)(size) for size in sizes),
        *(layer("AdaptiveMaxPool", count)(size, return_indices=True) for size in sizes[:4]),
    ]


def norms(count):
    return [
        layer("BatchNorm", count)(4),
        layer("BatchNorm", count)(4, affine=False, track_running_stats=False),
        layer("InstanceNorm", count)(4, affine=True),
        layer("InstanceNorm", count)(4, track_running_stats=True),
        nn.GroupNorm(2, 4),
        lambda x: F.rms_norm(x, x.shape[-2:]),
        lambda x: torch.native_layer_norm(x, x.shape[-2:], None, None, 1e-3),
        lambda x: torch.native_group_norm(x, None, None, x.shape[0], 4, math.prod(x.shape[2:]), 2, 1e-3),
    ]


def paddings(count):
    amounts = [(2, 1, 0, 3, 1, 1)[: 2 * count], (-1, 2, 3, -2, 0, 1)[: 2 * count]]
    modes = ["constant", "reflect", "replicate", "circular"]
    return [lambda x, pad=pad, mode=mode: F.pad(x, pad, mode) for pad in amounts for mode in modes]


def resizes(count, targets=({"size": 4}, {"size": 1}, {"size": 13}, {"scale_factor": 1.7}, {"scale_factor": 1.13})):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][count - 1]
    modes = [{"mode": "nearest"}, {"mode": "nearest-exact"}]
    modes += [{"mode": mode, "align_corners": corners} for mode in smooth for corners in (False, True)]
    return [nn.Upsample(**target, **mode) for target in (*targets, {"scale_factor": 2}) for mode in modes]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.circle"


@pytest.mark.parametrize("shape", [LINE, IMAGE, VOLUME], ids=["1d", "2d", "3d"])
@pytest.mark.parametrize("family", [convolutions, pools, adaptive_pools, norms, paddings, resizes])
def test_family(family, shape, path):
    check(Each(family(len(shape) - 2)), (torch.randn(shape),), path)


@pytest.mark.parametrize("family", [convolutions, pools, adaptive_pools, paddings])
def test_without_a_batch(family, path):
    check(Each(family(2)), (torch.randn(IMAGE[1:]),), path)


@pytest.mark.parametrize(
    "family",
    [
        convolutions,
        pools,
        adaptive_pools,
        norms,
        paddings,
        lambda count: resizes(count, [{"size": 5}, {"scale_factor": 0.5}]),
    ],
)
@needs_torch_2_13
def test_dynamic_batch_height_and_width(family, path):
    others = [(torch.randn(3, 4, 14, 19),), (torch.randn(1, 4, 17, 12),)]
    check(Each(family(2)), (torch.randn(2, 4, 15, 16),), path, dynamic=[(0, 2, 3)], others=others)


@pytest.mark.parametrize("family", [convolutions, pools, norms, resizes])
def test_bfloat16(family, path):
    check(Each(family(2)).bfloat16(), (torch.randn(IMAGE).bfloat16(),), path, litert=False, tolerance=3e-2)


def test_integers(path):
    weight = torch.randint(-5, 5, (4, 2, 3, 2))
    layers = [
        *pools(2),
        lambda x: F.conv2d(x, weight, weight[:, 0, 0, 0], stride=2, padding=1, groups=2),
        lambda x: F.conv_transpose2d(x, weight, stride=2, padding=1),
    ]
    check(Each(layers), (torch.randint(-99, 99, IMAGE),), path)


def test_indices_of_ties_and_nans(path):
    x = torch.randint(0, 2, IMAGE).float()
    x[0, 0], x[0, 1, 2:4, 2:5] = -math.inf, math.nan
    layers = [nn.MaxPool2d(3, 2, 1, return_indices=True), nn.AdaptiveMaxPool2d(3, return_indices=True)]
    check(lambda x: [layer(x)[1] for layer in layers], (x,), path)


def test_antialiasing(path):
    targets = [{"size": (3, 4)}, {"size": (7, 20)}, {"scale_factor": 0.6}, {"scale_factor": 1.13}]
    options = [
        {**target, "mode": mode, "align_corners": corners}
        for target, mode, corners in itertools.product(targets, ("bilinear", "bicubic"), (False, True))
    ]
    x, odd = torch.randn(2, *IMAGE)
    odd[0, 0, 0, 0], odd[0, 1, 2, 3], odd[0, -1, -1, -1] = torch.nan, torch.nan, torch.inf

    def resized(x):
        return [F.interpolate(x, **option, antialias=True) for option in options]

    check(resized, (x,), path)
    check(resized, (odd,), path, litert=False)


def test_a_resized_position_table_is_a_constant(path):
    table = torch.randn(1, 24, 24, 256)

    def add_positions(x):
        return x + F.interpolate(table.permute(0, 3, 1, 2), (10, 9), mode="bicubic")

    assert check(add_positions, (torch.randn(1, 256, 10, 9),), path) == ["ADD"]


@pytest.mark.parametrize("shape", [IMAGE, VOLUME, (1, 2, 1, 3)], ids=["2d", "3d", "one row"])
def test_grid_sample(shape, path):
    count = len(shape) - 2
    modes = ["bilinear", "nearest", "bicubic"][: 5 - count]
    options = list(itertools.product(modes, ["zeros", "border", "reflection"], [False, True]))
    args = torch.randn(shape), torch.randn(shape[0], *(3, 4, 5)[:count], count) * 1.5
    check(lambda x, grid: [F.grid_sample(x, grid, *option) for option in options], args, path)


def test_patches_and_shuffles(path):
    geometry = {"kernel_size": (2, 3), "dilation": (2, 1), "padding": (1, 2), "stride": (2, 3)}
    layers = [
        nn.Unfold(**geometry),
        nn.Sequential(nn.Unfold(**geometry), nn.Fold((6, 8), **geometry)),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(2),
        nn.ChannelShuffle(2),
        nn.LocalResponseNorm(3),
        nn.LPPool2d(2, 2),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 2, 3)),
        lambda x: torch._weight_norm(x, x[:1, :, :1, :1], 1),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda x: F.affine_grid(x[:, 0, :2, :3], (2, 1, 4, 5), align_corners=False),
    ]
    check(Each(layers), (torch.randn(2, 8, 6, 8),), path)


@needs_torch_2_13
def test_recurrent_layers(path):
    layers = [
        nn.LSTM(9, 5, num_layers=2, bidirectional=True, batch_first=True),
        nn.LSTM(9, 5, proj_size=3, bias=False, num_layers=2),
        nn.LSTM(9, 5, proj_size=3, bidirectional=True),
        nn.GRU(9, 5, num_layers=2, bidirectional=True, dropout=0.5),
        nn.RNN(9, 5, nonlinearity="relu", batch_first=True),
        nn.RNN(9, 5, bias=False),
    ]
    check(Each(layers), (torch.randn(LINE),), path)


def test_recurrent_cells_and_unbatched_sequences(path):
    layers = [nn.LSTMCell(9, 5), nn.GRUCell(9, 5), nn.RNNCell(9, 5, bias=False), nn.LSTM(9, 5), nn.GRU(9, 5)]
    check(Each(layers), (torch.randn(4, 9),), path)


@needs_torch_2_13
def test_recurrent_layer_with_a_dynamic_batch(path):
    lstm = nn.LSTM(9, 5, batch_first=True)
    check(lstm, (torch.randn(LINE),), path, dynamic=[(0,)], others=[(torch.randn(5, 4, 9),)])


@pytest.mark.filterwarnings("ignore:.*training mode")
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_running_statistics_are_state_in_training(kind):
    class Tracks(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = kind(4, momentum=0.3, track_running_stats=True)

        def forward(self, x):
            return self.norm(x), self.norm.running_mean + 0, self.norm.running_var + 0

    module = Tracks()
    model = tico.convert(copy.deepcopy(module), (torch.randn(IMAGE),))
    for x in torch.randn(3, *IMAGE):
        torch.testing.assert_close(model(x), module(x))


def test_channels_stay_last_through_a_network(path):
    network = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AvgPool2d(3, 1, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="replicate"),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.ConvTranspose2d(8, 4, 2, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    operators = check(network, (torch.randn(IMAGE),), path)
    assert operators.count("TRANSPOSE") == 1
    assert not {"MUL", "ADD", "RELU"} & set(operators)


@pytest.mark.parametrize(
    ("function", "x", "dynamic", "reason"),
    [
        (nn.Upsample(size=3, mode="bilinear"), torch.ones(IMAGE, dtype=torch.uint8), None, "fixed-point"),
        (lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True), torch.ones(IMAGE), [(2,)], "fixed height"),
    ],
)
def test_refusals_say_why(function, x, dynamic, reason, path):
    with pytest.raises(tico.TicoError, match=reason):
        check(function, (x,), path, dynamic=dynamic)
