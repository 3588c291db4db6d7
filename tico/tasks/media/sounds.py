"""Recordings: reading them as people have them, and their spectrogram by the settings in the file."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tico.errors import InputError
from tico.support.files import map_file
from tico.tasks.pretrained import import_transformers
from tico.tasks.task import require_intact

EXTRACTOR_OPTIONS = {
    "feature_size": range(1, 513),
    "sampling_rate": range(16_000, 48_001),
    "hop_length": range(16, 4097),
    "chunk_length": range(1, 61),
    "n_fft": range(16, 4097),
}
"""Those of Whisper's feature extractor, with what a file may give for each."""

_MOST_HOURS = 4
_BLOCK = 1 << 22
"""So many samples are decoded at once."""
_UNKNOWN_LENGTH = 1 << 62
_FRAMES_AT_ONCE = 12_000
_DYNAMIC_RANGE = 2.0
"""The extractor raises all that lies further below the loudest band of a whole recording."""
_FORMATS = "WAV, FLAC, MP3 or Ogg"
EXPECTED = 'a recording\'s path, its bytes, or {"array": samples, "sampling_rate": rate}'


def _libraries() -> tuple[Any, Any]:
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:
        raise InputError('Sound needs soundfile and soxr. In the checkout, run: pip install ".[hf]"') from error
    return soundfile, soxr


def _require_short(frames: int, rate: float) -> None:
    if frames > _MOST_HOURS * 3600 * rate:
        raise InputError(f"It is longer than the limit of {_MOST_HOURS} hours. Split it.")


def _resampled(blocks: Iterable[np.ndarray], rate: float, wanted: int) -> np.ndarray:
    """From blocks [frames, channels] to one channel."""
    stream = None if rate == wanted else _libraries()[1].ResampleStream(rate, wanted, 1, dtype="float32")
    parts, frames = [], 0
    for block in blocks:
        _require_short(frames := frames + len(block), rate)
        if not np.abs(block).max() < 2.0**32:
            raise InputError("Some of its samples are not finite. Save it again.")
        mono = block.mean(1)
        parts.append(stream.resample_chunk(mono) if stream else mono)
    if not frames:
        raise InputError("The recording is empty: it has no samples.")
    return np.concatenate(parts + ([stream.resample_chunk(np.zeros(0, np.float32), last=True)] if stream else []))


def _blocks(file: Any) -> Iterator[np.ndarray]:
    if file.frames < _UNKNOWN_LENGTH:
        _require_short(file.frames, file.samplerate)
    while len(block := file.read(_BLOCK // file.channels, "float32", always_2d=True)):
        yield block


def _from_array(item: Mapping[str, Any], wanted: int) -> np.ndarray:
    given, rate = item.get("array"), item.get("sampling_rate")
    samples = given.detach().cpu().numpy() if isinstance(given, Tensor) else np.asarray(given)
    is_rate = isinstance(rate, Real) and 1000 <= float(rate) <= 1_000_000
    if samples.dtype.kind != "f" or samples.ndim != 1 or rate is None or not is_rate:
        raise InputError('"array" takes one channel of floats from -1 to 1, and "sampling_rate" their number a second.')
    return _resampled([samples.astype(np.float32)[:, None]] if len(samples) else [], rate, wanted)


def samples_of(item: Any, rate: int) -> np.ndarray:
    """One channel at `rate`. The content decides the format, and no URL is fetched."""
    soundfile, name = _libraries()[0], "the recording"
    if isinstance(item, Mapping):
        return _from_array(item, rate)
    if isinstance(item, str | os.PathLike):
        name, item = os.fspath(item), map_file(item)
    elif not isinstance(item, bytes):
        raise InputError(f"Expected {EXPECTED}, got {type(item).__name__}.")
    if not len(item):
        raise InputError(f"Cannot read {name}: it is empty. Copy or save it again.")
    try:
        with soundfile.SoundFile(io.BytesIO(item)) as file:
            return _resampled(_blocks(file), file.samplerate, rate)
    except soundfile.LibsndfileError as error:
        why = error.error_string.removeprefix("Error : ").rstrip(".")
        raise InputError(f"Cannot read {name}: it is broken, or no {_FORMATS} ({why}). Save it as one.") from error


class Spectrograms:
    """Whisper's log-mel spectrogram, by transformers' own extractor."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        fits = options.keys() == EXTRACTOR_OPTIONS.keys()
        require_intact(fits and all(n in EXTRACTOR_OPTIONS[key] for key, n in options.items()), "a size of the sound")
        self._extractor = import_transformers().WhisperFeatureExtractor(**options)
        self.rate, self.hop = options["sampling_rate"], options["hop_length"]
        self.bands, self.window = options["feature_size"], self._extractor.nb_max_frames
        """The shape that the encoder takes."""

    def of(self, samples: np.ndarray) -> Tensor:
        """[bands, frames]. A short recording is filled up with silence to one window."""
        if len(samples) // self.hop <= self.window:
            return self._extracted(samples)
        # In overlapping parts, since the extractor needs 30 times the memory of its result.
        overlap, parts = -(-self._extractor.n_fft // self.hop), []
        for first in range(0, len(samples) // self.hop, _FRAMES_AT_ONCE):
            before = min(first, overlap)
            part = samples[(first - before) * self.hop : (first + _FRAMES_AT_ONCE + overlap) * self.hop]
            parts.append(self._extracted(part, truncation=False, padding="longest")[:, before:][:, :_FRAMES_AT_ONCE])
        whole = torch.cat(parts, 1)
        return whole.clamp_(min=float(whole.max()) - _DYNAMIC_RANGE)

    def _extracted(self, samples: np.ndarray, **options: Any) -> Tensor:
        return self._extractor(samples, sampling_rate=self.rate, return_tensors="pt", **options)["input_features"][0]
