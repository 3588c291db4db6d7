"""`stft` and `istft`. The size of a frame is fixed, and their number may be dynamic."""

import math
import warnings
from typing import Any

import torch

from tico.export.capture.patches.istft import ISTFT
from tico.export.converters.complex_numbers.arithmetic import times
from tico.export.converters.complex_numbers.fourier import (
    BY_ROOT,
    BY_SIZE,
    FORWARD,
    INVERSE,
    UNSCALED,
    along_axis,
    real_signal,
)
from tico.export.converters.complex_numbers.pairs import (
    Complex,
    converts_always,
    each_part,
    interleaved,
    is_complex,
    real_parts,
)
from tico.export.registry import Converting, Unsupported, require
from tico.ir import Builder, Dim, DType, Value, ops
from tico.ir.dims import is_static, minimum, product

_SWAP = (0, 2, 1, 3)


def _grown(g: Builder, x: Value, axis: int, before: Dim, after: Dim) -> Value:
    return g.pad(x, [(before, after) if place == axis % x.rank else (0, 0) for place in range(x.rank)])


def _skewed(g: Builder, x: Value, columns: Dim) -> Value:
    """[batch, rows, n, hop] read with rows of n + 1 or n - 1 blocks, so that each starts one further or earlier."""
    batch, rows, length, hop = x.shape
    flat = g.reshape(x, (batch, rows * length, hop))
    flat = _grown(g, flat, 1, 0, rows) if columns == length + 1 else g.narrow(flat, 1, 0, rows * columns)
    return g.reshape(flat, (batch, rows, columns, hop))


def _frames(g: Builder, x: Value, size: int, hop: int, count: Dim) -> Value:
    """`x.unfold(-1, size, hop)` as [batch, count, size]. It moves blocks of `hop` samples, and gathers nothing."""
    batch, spanned = product(x.shape[:-1]), math.ceil(size / hop)
    blocks = count + spanned - 1
    x = g.narrow(_grown(g, x, -1, 0, spanned * hop - size), -1, 0, blocks * hop)
    copies = g.broadcast_to(g.reshape(x, (batch, 1, blocks, hop)), (batch, spanned, blocks, hop))
    shifted = g.narrow(_skewed(g, copies, blocks + 1), 2, 0, count) if spanned > 1 else copies
    return g.narrow(g.reshape(g.transpose(shifted, _SWAP), (batch, count, spanned * hop)), -1, 0, size)


def _overlapped(g: Builder, frames: Value, hop: int) -> Value:
    """The sum of frames [batch, count, size] that lie `hop` apart. Zeros fill up the last block."""
    batch, count, size = frames.shape
    spanned = math.ceil(int(size) / hop)
    blocks = g.reshape(_grown(g, frames, -1, 0, spanned * hop - size), (batch, count, spanned, hop))
    shifted = _skewed(g, _grown(g, g.transpose(blocks, _SWAP), 2, 0, spanned), count + spanned - 1)
    return g.reshape(g.reduce(ops.SUM, shifted, [1]), (batch, (count + spanned - 1) * hop))


def _window(g: Builder, window: Any, length: int, size: int, dtype: DType) -> Any:
    """In the middle of a frame."""
    window, before = window or g.full((length,), 1, dtype), (size - length) // 2
    return each_part(window, lambda part: _grown(g, g.cast(part, dtype), 0, before, size - length - before))


@converts_always("stft")
def stft(
    g: Converting,
    x: Value | Complex,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Value | Complex | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Value | Complex:
    """`torch.stft` has already padded the signal, if it centres the frames."""
    shape, dtype = g.result.shape if is_complex(g.call) else g.result.shape[:-1], g.result.dtype
    hop, window_length = hop or size // 4, window_length or size
    margin = (size - window_length) // 2 if align_to_window else 0
    require(not align_to_window or (size - window_length) % 2 == 0, "its window cannot be aligned in the middle")
    x = each_part(x, lambda part: _grown(g, g.cast(part, dtype), -1, margin, margin))
    frames = each_part(x, lambda part: _frames(g, part, size, hop, shape[-1]))
    frames = times(g, frames, _window(g, window, window_length, size, dtype))
    spectrum = along_axis(g, frames, -1, size, shape[-2], FORWARD, BY_ROOT if normalized else UNSCALED)
    spectrum = spectrum.map(g.transpose, (0, 2, 1)).map(g.reshape, shape)
    return spectrum if is_complex(g.call) else interleaved(g, spectrum)


def _require_overlap(window: Value | None, count: Dim, size: int, hop: int, length: Any, **options: Any) -> None:
    """PyTorch refuses windows that leave a sample out, but a capture never sees their values."""
    if window is None or window.data is None:
        return
    if not is_static((count, length)):
        count, length = 2 * math.ceil(size / hop) + 1, None
    silence = torch.zeros(size // 2 + 1, int(count), dtype=torch.complex128)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.istft(silence, size, hop, window=window.data.tensor().double(), length=length, **options)
    except RuntimeError:
        reason = "its windows add up to 0 at some sample, which PyTorch refuses too; use center=True and a shorter hop"
        raise Unsupported(reason) from None


@converts_always("istft", ISTFT)
def istft(
    g: Converting,
    z: Complex,
    size: int,
    hop: int | None,
    window_length: int | None,
    window: Any,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    length: Dim | None,
    return_complex: bool,
) -> Value | Complex:
    require(not is_complex(window), "its window cannot be complex")
    bins = (
        size
        if return_complex or onesided is False or (onesided is None and z.real.shape[-2] == size)
        else size // 2 + 1
    )
    require(z.real.shape[-2] == bins, f"it takes {bins} frequencies")
    hop, window_length, count = hop or size // 4, window_length or size, z.real.shape[-1]
    _require_overlap(window, count, size, hop, length, win_length=window_length, center=center)
    z, scaling = z.map(g.at_rank, 3).map(g.transpose, (0, 2, 1)), BY_ROOT if normalized else BY_SIZE
    frames: Value | Complex = (
        along_axis(g, z, -1, size, size, INVERSE, scaling)
        if return_complex
        else real_signal(g, z, -1, size, INVERSE, scaling)
    )
    window = _window(g, window, window_length, size, real_parts(frames)[0].dtype)
    start, wanted = size // 2 if center else 0, g.result.shape[-1]
    covered = wanted if length is None else minimum(wanted, size + hop * (count - 1) - start)

    def summed(terms: Value) -> Value:
        return g.narrow(_overlapped(g, terms, hop), -1, start, covered)

    def signal(part: Value) -> Value:
        samples = _grown(g, g.div(summed(g.mul(part, window)), envelope), -1, 0, wanted - covered)
        return g.reshape(g.cast(samples, g.result.dtype), g.result.shape)

    envelope = summed(g.broadcast_to(g.mul(window, window), (1, count, size)))
    return each_part(frames, signal)
