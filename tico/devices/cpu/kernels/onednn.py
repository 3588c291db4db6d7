"""torch's private oneDNN operators, which take packed weights. They are used only if a self-test passes."""

import ctypes
import platform
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from tico.ir import Node, ops

Activation = tuple[str, list[float], str]

NO_ACTIVATION: Activation = ("none", [], "")
ACTIVATIONS = (ops.GELU, ops.SILU)
"""The activations that oneDNN computes as torch does. Its relu and its clamp would turn NaN into a number."""

ADDING: tuple[Any, ...] = ("add", None, None, [], None)

_USUAL_ROWS = 128
_HASHED_BYTES = 1 << 16


def activation_of(node: Node) -> Activation:
    return ("swish", [], "") if node.op is ops.SILU else ("gelu", [], "tanh" if node.attrs["approximate"] else "none")


def linear() -> Any:
    """Takes x, the weight [O, I] packed or not, the bias or None, and an Activation's parts."""
    return _callable(torch.ops.mkldnn._linear_pointwise.default)


def convolution() -> Any:
    """Takes x, the packed weight, the bias, padding, stride, dilation, groups, and an Activation's parts."""
    return _callable(torch.ops.mkldnn._convolution_pointwise.default)


def convolution_into() -> Any:
    """Adds to its first argument. Then come those of `convolution` up to the groups, and `ADDING`."""
    return _callable(torch.ops.mkldnn._convolution_pointwise_.binary)


def _callable(overload: Any) -> Any:
    return getattr(overload, "_op", overload)


def pack_linear(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)


def pack_convolution(weight: Tensor, window: Sequence[Any], image: Sequence[int]) -> Tensor:
    """`window` is the padding, the stride, the dilation and the groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight.contiguous(), *window, list(image))


def layout_of(packed: Tensor) -> bytes:
    """A hash that tells two packings of one weight apart. oneDNN's own descriptor has uninitialised bytes."""
    size = torch.ops.mkldnn._nbytes(packed)
    start = ctypes.string_at(torch.ops.mkldnn.data_ptr(packed), min(size, _HASHED_BYTES))
    return xxhash.xxh3_128_digest(start, seed=size)


def is_usable() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled) and _passes_trial()


@cache
def _passes_trial() -> bool:
    # On other processors torch's ordinary kernels are the tuned ones.
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    numbers = (torch.arange(144, dtype=torch.float32, device="cpu") % 7 - 3) / 4
    x, weight, bias, window = numbers.view(1, 4, 6, 6), numbers.view(4, 4, 3, 3), numbers[:4], ([1, 1],) * 3 + (1,)
    try:
        rows = linear()(x.view(4, 36), pack_linear(weight.view(4, 36)), bias, "gelu", [], "tanh")
        operands = (x, pack_convolution(weight, window, x.shape), bias, *window)
        image = convolution_into()(convolution()(*operands, "swish", [], ""), *operands, *ADDING)
        plain = F.conv2d(x, weight, bias, padding=1)
        pairs = [
            (rows, F.gelu(F.linear(x.view(4, 36), weight.view(4, 36), bias), approximate="tanh")),
            (image, F.silu(plain) + plain),
        ]
        layout_of(operands[1])
        return all(torch.allclose(actual, expected, atol=1e-5) for actual, expected in pairs)
    except (AttributeError, RuntimeError, TypeError):
        return False


def multiplies_faster() -> bool:
    """Whether oneDNN's matrix products beat torch's. torch uses MKL, which keeps its best kernels for Intel."""
    return _is_amd() and is_usable()


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _is_amd() -> bool:
    name = platform.processor() if platform.system() != "Linux" else ""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        name = file.read(200)
    return "AuthenticAMD" in name
