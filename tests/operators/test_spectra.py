"""Fourier transforms, `stft` and `istft`, against PyTorch on cpu, LiteRT and the emulator."""

import pytest
import torch
from torch import fft

import tico
from tests.lowering.harness import Net, calls
from tests.lowering.harness import check as on_device
from tests.operators.judges import check
from tests.operators.test_complex import on_pairs
from tests.support import Function, operators

pytestmark = pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of signal is shorter")
HANN = torch.hann_window(24)


def test_transforms_with_a_dynamic_batch(tmp_path):
    def transforms(z):
        x = z.real
        return [
            *(fft.fft(z), fft.ifft(z, 9, 1, "ortho"), fft.fft(x, 4), fft.rfft(x, dim=1), fft.ihfft(x), fft.hfft(z, 7)),
            *(fft.irfft(z), fft.irfft(z, 5, 1), fft.fft2(z), fft.rfft2(x, norm="forward"), fft.irfft2(z, (4, 9))),
            *(fft.fftshift(fft.fftn(x, dim=(2, 1)), (1, 2)), x * fft.fftfreq(6, 0.5) * fft.rfftfreq(10)),
        ]

    x, other = torch.randn(2, 5, 6, 2), torch.randn(3, 5, 6, 2)
    check(on_pairs(transforms), (x,), tmp_path / "m.circle", dynamic=[[0]], others=[(other,)])


@pytest.mark.parametrize("size", [1031, 2 * 3 * 5 * 7 * 11, 1 << 16])
def test_long_transforms(size, tmp_path):
    def transforms(z):
        return [fft.fft(z, norm="ortho"), fft.rfft(z.real, norm="ortho"), fft.irfft(z, size, norm="ortho")]

    check(on_pairs(transforms), (torch.randn(2, size, 2),), path := tmp_path / "m.circle")
    assert size == 1031 or path.stat().st_size < 4 << 20


@pytest.mark.parametrize(("size", "message"), [(2 * 4099, "prime factor 4099.* 2048"), (1 << 23, "limit is 4194304")])
def test_a_size_that_is_too_dear_is_refused(size, message):
    with pytest.raises(tico.ExportError, match=message):
        tico.convert(Function(lambda x: fft.rfft(x, size).abs()), (torch.ones(4),))


def test_a_dynamic_axis_needs_a_size(tmp_path):
    others = [(torch.randn(2, 7),)]
    check(lambda x: fft.rfft(x, 32).abs(), (torch.randn(2, 20),), tmp_path / "m.circle", dynamic=[[1]], others=others)
    with pytest.raises(tico.ExportError, match="needs a fixed size"):
        check(lambda x: fft.fft(x).abs(), (torch.randn(2, 20),), tmp_path / "m.circle", dynamic=[[1]])


@pytest.mark.slow
def test_a_decomposed_program():
    module, x = Function(lambda x: fft.hfft2(fft.fft2(x) * 2j) + fft.irfft(fft.rfft(x), 10)), torch.randn(4, 6)
    program = torch.export.export(module, (x,)).run_decompositions()
    torch.testing.assert_close(tico.convert_from_exported_program(program)(x), module(x), atol=1e-4, rtol=1e-5)


def test_layers_share_their_matrices(tmp_path):
    tico.convert(Function(lambda x: fft.fft(fft.fft(x).real).real), (torch.ones(512),)).save(tmp_path / "m.circle")
    assert (tmp_path / "m.circle").stat().st_size < 1.1 * 4 * 512**2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.10 cannot trace an istft that pads its result")
def test_short_time_transforms(tmp_path):
    def transforms(z):
        x, stft = z.real, lambda *args, **options: torch.stft(*args, return_complex=True, **options)
        half, whole = stft(x, 24, 5, window=HANN), stft(z, 16, 4)
        return [
            *(half, whole, stft(x[0], 31, 40, 24, HANN, center=False, normalized=True), stft(x, 8, 1, onesided=False)),
            *(
                stft(x, 24, window=HANN * 1j, pad_mode="constant"),
                stft(x, 32, 7, 20, center=False, align_to_window=True),
            ),
            *(torch.istft(half * 1j, 24, 5, window=HANN, length=n) for n in (None, 50, 120)),
            *(torch.istft(whole, 16, 16, center=False, return_complex=True), torch.istft(whole[0], 16, 3, 11)),
            torch.istft(half, 25, 6, 24, x[0, :24].abs() + 1, normalized=True),
        ]

    check(on_pairs(transforms), (torch.randn(2, 90, 2),), tmp_path / "m.circle", tolerance=1e-4)


def filtered(x):
    spectrum = torch.stft(x, 24, 5, window=HANN, return_complex=True)
    return torch.istft(spectrum * spectrum.abs().sigmoid(), 24, 5, window=HANN, length=x.shape[-1])


def test_a_signal_of_dynamic_length(tmp_path):
    others = [(torch.randn(3, length),) for length in (64, 25)]
    check(filtered, (torch.randn(2, 90),), tmp_path / "m.circle", dynamic=[[0, 1]], others=others)


def test_windows_that_leave_a_sample_out_are_refused():
    module = Function(lambda x: torch.istft(x * 1j, 24, 6, window=HANN, center=False))
    with pytest.raises(tico.ExportError, match="windows add up to 0"):
        tico.convert(module, (torch.ones(13, 5),))


def test_a_filter_runs_on_the_device():
    assert calls(Net(lambda m, x: filtered(x)), torch.randn(2, 90))["linear"] >= 2


def test_only_the_edges_of_a_long_sound_are_gathered():
    module = Net(lambda m, x: torch.nn.functional.pad(x, (9, 4), "reflect"))
    program = on_device(module, torch.randn(1, 3000), precision="fp32")
    assert {call.results[0].shape[-1] for call in program.calls if call.function == "ttnn.gather"} == {9, 4}


def test_a_weak_tone_shows_beside_a_strong_one_on_the_device():
    def decibels(m, x):
        return 10 * (torch.stft(x, 64, 16, window=m.window, center=False, return_complex=True).abs() ** 2).log10()

    module, angles = Net(decibels, window=torch.hann_window(64)), torch.arange(400.0) * torch.pi / 32
    x = (5 * angles).sin() + 0.01 * (21 * angles).sin()
    model = tico.convert(module, (x,))
    assert "SQRT" not in operators(model)
    with tico.load(model, "emulator", fallback=False) as session:
        torch.testing.assert_close(session(x)[[5, 21]], module(x)[[5, 21]], atol=0.5, rtol=0)
