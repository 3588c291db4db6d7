"""The roofline's counts, against torch's own counter and against arithmetic by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import tico
from tests.devices.models import converted


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Gram(nn.Module):
    def forward(self, a, b):
        return a.mT @ b


def roofline(module, *args, **options):
    with tico.load(converted(module, *args), "emulator", fallback=False, **options) as session:
        return session.report()["roofline"]


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (nn.Sequential(nn.Linear(50, 70), nn.GELU(), nn.Linear(70, 9)), [(3, 5, 50)]),
        (nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 8, 3, groups=4), nn.Conv2d(8, 8, 1)), [(2, 3, 20, 20)]),
        (Attention(), [(2, 3, 40, 32), (2, 3, 50, 32), (2, 3, 50, 32)]),
        (Gram(), [(2, 7, 40), (2, 7, 11)]),
    ],
)
def test_arithmetic_is_what_torch_counts(module, shapes):
    args = [torch.randn(shape) for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*args)
    assert roofline(module, *args)["flops"] == counter.get_total_flops() > 0


def test_one_row_is_bound_by_its_matrix():
    found = roofline(nn.Linear(256, 512, bias=False), torch.ones(1, 256), precision="bfp8")
    # A row is padded to 32, and a tile of bfp8 has 1024 bytes of numbers and 64 of exponents.
    moved = 32 * 256 * 2 + 8 * 16 * 1088 + 32 * 512 * 2
    assert (found["estimate"], found["launches"], found["dram_bytes"]) == (True, 1, moved)
    assert found["bound_seconds"] == pytest.approx(moved / 288e9)


# The cards' sheets give 74 TFLOPS at four passes, and 664 at one. We ask for three passes and for four.
@pytest.mark.parametrize(("arch", "peak"), [("wormhole", 74e12 * 4 / 3), ("blackhole", 664e12 / 4)])
def test_a_large_product_is_bound_by_the_published_arithmetic(arch, peak):
    a = torch.zeros(()).expand(2048, 2048)
    assert roofline(Gram(), a, a.clone(), arch=arch)["bound_seconds"] == pytest.approx(2 * 2048**3 / peak, rel=0.005)


def test_an_embedding_reads_only_its_rows():
    found = roofline(nn.Embedding(5000, 64), torch.zeros(1, 32, dtype=torch.int64))
    assert (found["dram_bytes"], found["flops"]) == (32 * 4 + 2 * 32 * 64 * 2, 0)
