"""`transcribe`. The stored file is tiny_whisper's model, and its answers are those of transformers."""

import io
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from click.testing import CliRunner

import tico
from tests.tasks import tiny_whisper
from tests.tasks.stored import stored
from tests.tasks.tiny_whisper import CASES, RATE, sound
from tico.runtime.circle_model import CircleModel, open_model
from tico.tasks.media import sounds
from tico.tasks.pipeline import task_of
from tico_cli import main

PATH, EXPECTED = stored("transcribe")


@pytest.fixture(scope="module")
def run():
    with tico.pipeline(PATH, "cpu") as opened:
        yield opened


def recording(seconds):
    return {"array": sound(seconds), "sampling_rate": RATE}


def saved(samples, rate=RATE, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def assert_heard(answer, expected):
    assert answer["text"] == expected["text"]
    assert [one["start"] for one in answer["segments"]] == pytest.approx(expected["starts"])


@pytest.mark.parametrize("case", CASES)
def test_text_and_times_are_those_of_transformers(run, case):
    seconds, options = CASES[case]
    assert_heard(run(recording(seconds), **options), EXPECTED[case])


def test_the_language_of_the_generation_config_is_the_default():
    path, expected = stored("transcribe_english")
    with tico.pipeline(path, "cpu") as english:
        answer = english(recording(1.3))
    assert_heard(answer, expected)
    assert answer["language"] == "en" != EXPECTED["languages"]["short"]


def test_recordings_that_run_together_keep_their_answers(run):
    names = ["long", "short", "short"]
    for name, answer in zip(names, run([recording(CASES[name][0]) for name in names]), strict=True):
        assert_heard(answer, EXPECTED[name])
        assert answer["language"] == EXPECTED["languages"][name]


@pytest.mark.parametrize(
    ("rate", "channels", "kind", "subtype", "within"),
    [
        (44_100, 2, "WAV", None, 1e-3),
        (48_000, 6, "FLAC", "PCM_24", 1e-3),
        (8_000, 1, "WAV", "PCM_U8", 0.03),
        (44_100, 2, "MP3", None, 0.05),
        (22_050, 1, "OGG", None, 0.1),
    ],
)
def test_a_file_gives_the_sound_that_was_saved(monkeypatch, rate, channels, kind, subtype, within):
    monkeypatch.setattr(sounds, "_BLOCK", 20_000)
    loudness = np.linspace(0.8, 1.2, channels) if channels > 1 else np.ones(1)
    samples = sounds.samples_of(saved(sound(1, rate)[:, None] * loudness, rate, kind, subtype), RATE)
    assert np.abs(samples - sound(1)).max() < within


def test_a_long_spectrogram_is_the_same_in_parts(monkeypatch):
    options, samples = open_model(PATH).settings["task"]["sound"], sound(4.321) * np.logspace(-5, 0, 69_136, dtype="f")
    extractor = transformers.WhisperFeatureExtractor(**options)
    whole = extractor(samples, sampling_rate=RATE, truncation=False, padding="longest", return_tensors="pt")
    monkeypatch.setattr(sounds, "_FRAMES_AT_ONCE", 143)
    torch.testing.assert_close(sounds.Spectrograms(options).of(samples), whole.input_features[0])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (b"", "is empty"),
        (b"just some text" * 9, "broken, or no WAV"),
        (saved(sound(1), kind="FLAC")[:9000], "broken"),
        (saved(np.zeros(0)), "no samples"),
        (saved(np.full(9, np.nan), subtype="FLOAT"), "not finite"),
        (saved(np.zeros(15_000), 1), "limit of 4 hours"),
        (sound(1), "their rate"),
        ({"array": sound(1)}, "sampling_rate"),
        (7, "got int"),
    ],
    ids=range(9),
)
def test_a_bad_recording_is_refused(run, item, message):
    with pytest.raises(tico.InputError, match=message):
        run(item)


def test_an_unknown_language_is_refused(run):
    with pytest.raises(tico.InputError, match="one of: de, en"):
        run(recording(1), language="Klingon")


def test_silence_has_no_text(run):
    with pytest.warns(tico.TicoWarning, match="is silent"):
        assert run(saved(np.zeros(RATE))) == {"text": "", "language": None, "duration": 1.0, "segments": []}


def test_predict_answers_the_files_that_are_whole(tmp_path):
    good, broken = tmp_path / "good.wav", tmp_path / "broken.wav"
    good.write_bytes(saved(sound(1.3), subtype="FLOAT"))
    broken.write_bytes(good.read_bytes()[:30])
    words = ["predict", PATH, broken, good, "--language", "en", "--json", "--device", "cpu"]
    result = CliRunner().invoke(main, list(map(str, words)))
    first, second = json.loads(result.stdout)
    assert result.exit_code == 2 and "broken.wav" in first["error"]
    assert (second["text"], second["language"]) == (EXPECTED["english"]["text"], "en")


@pytest.mark.parametrize(
    ("part", "key", "item"),
    [
        ("sound", "n_fft", 9999),
        ("sound", "feature_size", 8),
        ("speech", "no_timestamps", 999),
        ("speech", "task", "x"),
    ],
)
def test_damaged_settings_are_refused(part, key, item):
    model = open_model(PATH)
    model.settings["task"][part][key] = item
    with pytest.raises(tico.FileFormatError, match="damaged"):
        tico.pipeline(CircleModel(model), "cpu")


def test_an_engine_points_to_the_pipeline():
    with pytest.raises(tico.InputError, match="takes sound"):
        tico.Engine(PATH, "cpu")


@pytest.mark.ttnn
@pytest.mark.slow
def test_the_mock_accepts_every_shape():
    with tico.pipeline(PATH, "mock", fallback=False) as mock:
        assert mock(recording(1))["text"] == "" and not mock.report()["host_ops"]
        assert task_of(mock).session.report(entry="encode")["launches"] > 0


@pytest.mark.slow
def test_an_export_hears_what_transformers_does(tmp_path):
    parts, path = tiny_whisper.save(tmp_path / "whisper"), str(tmp_path / "whisper.circle")
    result = CliRunner().invoke(main, [str(tmp_path / "whisper"), "--task", "transcribe", "-o", path])
    assert result.exit_code == 0 and "spectrogram" in result.output, result.output
    with tico.pipeline(path, "cpu") as opened:
        for seconds, options in CASES.values():
            assert_heard(opened(recording(seconds), **options), tiny_whisper.heard(*parts, sound(seconds), **options))
