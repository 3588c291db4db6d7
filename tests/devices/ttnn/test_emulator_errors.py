"""The emulator loses about as much as ttnn's kernels do, call by call."""

from dataclasses import dataclass

import pytest
import torch

from tests.program.witness.rows import T, row
from tico.devices.backend import Options
from tico.devices.ttnn.chips.simulator import open_simulator
from tico.devices.ttnn.emulator import Emulator, exact_results
from tico.devices.ttnn.emulator.formats import rounded
from tico.program.specs import (
    BFLOAT8_B,
    BFLOAT16,
    CORE_GRID,
    DEVICE,
    DRAM,
    FLOAT32,
    INT32,
    ROW_MAJOR,
    Memory,
    TtnnObject,
    compute_config,
    unary,
)


@dataclass(frozen=True)
class Normal(T):
    mean: float = 0
    deviation: float = 1

    def sample(self, generator):
        return rounded(torch.randn(self.shape, generator=generator) * self.deviation + self.mean, self.dtype)


OURS = {"compute_kernel_config": compute_config("HiFi3")}
X, WIDE, VECTOR = Normal((32, 128)), Normal((32, 128), FLOAT32), Normal((1, 128))
IMAGE = Normal((1, 1, 144, 32), layout=ROW_MAJOR), 1, 12, 12, 32


def matmul(dtype=BFLOAT16, depth=256, **options):
    return row("matmul", Normal((32, depth), dtype), Normal((depth, 64), dtype), **options)


def at(fidelity, **options):
    return {"compute_kernel_config": compute_config(fidelity, **options)}


def convolution(dtype, config):
    options = dict(config_tensors_in_dram=True, enable_kernel_stride_folding=False, weights_dtype=dtype)
    return row(
        "conv2d",
        input_tensor=Normal((1, 1, 64, 64), dtype, ROW_MAJOR),
        weight_tensor=Normal((32, 64, 3, 3), dtype, ROW_MAJOR, Memory.HOST, deviation=1 / 24),
        bias_tensor=Normal((1, 1, 1, 32), dtype, ROW_MAJOR, Memory.HOST),
        device=DEVICE,
        in_channels=64,
        out_channels=32,
        batch_size=1,
        input_height=8,
        input_width=8,
        kernel_size=(3, 3),
        padding=(1, 1),
        compute_config=config,
        conv_config=TtnnObject("ttnn.Conv2dConfig")(**options),
    )


def in_chunks(keys):
    grid = TtnnObject("device.compute_with_storage_grid_size")()
    config = TtnnObject("ttnn.SDPAProgramConfig")
    chunks = config(compute_with_storage_grid_size=grid, q_chunk_size=32, k_chunk_size=keys, exp_approx_mode=False)
    return {"program_config": chunks, **OURS}


def attention(q, k, v, scale=0.125, **options):
    return row("scaled_dot_product_attention", q, k, v, is_causal=False, scale=scale, **options, **in_chunks(32))


def decoding(heads, key_heads, place, room=128):
    q, cache = Normal((1, 1, heads, 64)), Normal((1, key_heads, room, 64))
    options = dict(cur_pos_tensor=T((1,), INT32, ROW_MAJOR, low=place, high=place), scale=0.125, memory_config=DRAM)
    return row("scaled_dot_product_attention_decode", q, cache, cache, **options, **in_chunks(128))


def near_zero(name, dtype, *parameters):
    return row(name, T((32, 128), dtype, low=-0.5, high=0.5), *parameters)


RECORDED = {
    "matmul": (matmul(**OURS), 1.68e-3),
    "matmul in float32": (matmul(FLOAT32, **OURS), 1.26e-3),
    "matmul into float32": (row("linear", Normal((32, 256)), Normal((256, 64)), dtype=FLOAT32, **OURS), 3.37e-4),
    "matmul of block floats": (matmul(BFLOAT8_B, **OURS), 8.38e-3),
    "matmul at LoFi": (matmul(**at("LoFi")), 2.67e-2),
    "matmul at HiFi2": (matmul(**at("HiFi2")), 4.44e-3),
    "matmul without a config": (matmul(), 6.96e-3),
    "long bfloat16 sums in blocks": (matmul(depth=2048, **at("HiFi4", fp32_dest_acc_en=False)), 9.73e-3),
    "long bfloat16 sums": (matmul(depth=2048, **at("HiFi4", fp32_dest_acc_en=False, packer_l1_acc=False)), 4.03e-2),
    "linear and gelu in float32": (
        row(
            "linear",
            Normal((32, 256), FLOAT32),
            Normal((256, 64), FLOAT32, deviation=1 / 16),
            bias=Normal((1, 64), FLOAT32),
            core_grid=CORE_GRID,
            activation=unary("GELU"),
            **OURS,
        ),
        1.42e-3,
    ),
    "conv2d in float32": (convolution(FLOAT32, compute_config("HiFi3")), 1.04e-3),
    "conv2d at HiFi2": (convolution(BFLOAT16, compute_config("HiFi2", fp32_dest_acc_en=False)), 5.00e-3),
    "avg_pool2d": (row("avg_pool2d", *IMAGE, [3, 3], [2, 2], [1, 1], False, False, **OURS), 3.43e-3),
    "add of two formats": (row("add", WIDE, X), 3.21e-4),
    "multiply by a scalar": (row("multiply", X, 0.3), 3.20e-3),
    "remainder": (row("remainder", Normal((32, 128), FLOAT32, deviation=4), WIDE), 1.67e-7),
    "erf": (near_zero("erf", BFLOAT16), 3.3e-3),
    "leaky_relu": (row("leaky_relu", T((32, 128), low=-2, high=-0.5), 0.2), 2.9e-3),
    "softplus": (near_zero("softplus", FLOAT32), 1.97e-5),
    "mean": (row("mean", Normal((5, 49, 100), mean=0.5), [2], True, **OURS), 5.24e-3),
    "long sum in float32": (row("sum", Normal((32, 8192), FLOAT32), [1], True, **OURS), 2.64e-7),
    "layer_norm far from zero": (row("layer_norm", Normal((32, 128), mean=20), epsilon=1e-5, **OURS), 9.06e-3),
    "rms_norm": (row("rms_norm", X, epsilon=1e-5, weight=VECTOR, **OURS), 1.98e-3),
    "softmax": (row("softmax", Normal((32, 128), deviation=3), dim=-1, numeric_stable=True, **OURS), 1.71e-3),
    "masked attention": (attention(*[Normal((1, 2, 64, 64))] * 3, attn_mask=Normal((1, 1, 64, 64))), 3.19e-3),
    "long attention": (
        attention(Normal((1, 1, 64, 32)), Normal((1, 1, 512, 32)), Normal((1, 1, 512, 32), mean=1), 0.17),
        5.36e-3,
    ),
    "decoding with few heads": (decoding(9, 3, 50), 1.98e-2),
    "decoding with many heads": (decoding(32, 4, 500, room=512), 6.43e-3),
}
"""Each call, with its kernel's relative L2 error on the simulator: ttsim 1.10.0, Wormhole, ttnn 0.81.1."""


def error_on(device, case):
    call = case.build()[1]
    (exact,) = exact_results(call, dict(zip(call.operands, case.samples())))
    return float((case.run(device)[0] - exact).norm() / exact.norm())


@pytest.mark.parametrize("name", RECORDED)
def test_the_emulator_loses_what_kernels_were_seen_to(name):
    case, recorded = RECORDED[name]
    assert 0.6 < recorded / error_on(Emulator(), case) < 1.5


@pytest.fixture(scope="module")
def simulator():
    device = open_simulator(Options(arch="wormhole"))
    yield device
    device.close()


@pytest.mark.simulator
@pytest.mark.parametrize("name", RECORDED)
def test_kernels_and_the_emulator_are_within_a_factor_of_two(name, simulator):
    case, recorded = RECORDED[name]
    error = error_on(simulator, case)
    assert 0.5 < error / error_on(Emulator(), case) < 2
    assert error == pytest.approx(recorded, rel=0.1)
