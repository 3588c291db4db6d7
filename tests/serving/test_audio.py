"""Transcriptions, against what transformers heard with the stored file's model."""

import io
import typing

import openai
import pytest
import soundfile
from openai.types.audio.transcription_create_params import TranscriptionCreateParamsStreaming

from tests.serving.running import running
from tests.tasks.stored import stored
from tests.tasks.tiny_whisper import CASES, RATE, sound

PATH, EXPECTED = stored("transcribe")


@pytest.fixture(scope="module")
def server():
    with running({"whisper": PATH}) as server:
        yield server


def upload(case):
    soundfile.write(file := io.BytesIO(), sound(CASES[case][0]), RATE, "FLOAT", format="WAV")
    return {"model": "whisper", "file": ("speech.wav", file.getvalue())}


def test_texts(server):
    audio = server.client.audio
    answer = audio.transcriptions.create(**upload("short"), temperature=0, prompt="", stream=False)
    assert (answer.text, answer.usage.seconds) == (EXPECTED["short"]["text"], 1.3)
    english = audio.transcriptions.create(**upload("english"), language="en", response_format="text")
    assert english == EXPECTED["english"]["text"] + "\n"
    assert audio.translations.create(**upload("translated")).text == EXPECTED["translated"]["text"]


def test_times(server):
    create, expected = server.client.audio.transcriptions.create, EXPECTED["long"]
    answer = create(**upload("long"), response_format="verbose_json", timestamp_granularities=["segment"])
    assert (answer.text, answer.language, answer.duration) == (expected["text"], EXPECTED["languages"]["long"], 5.5)
    assert [one.start for one in answer.segments] == pytest.approx(expected["starts"])
    cues = [cue.split("\n") for cue in create(**upload("timed"), response_format="srt").strip().split("\n\n")]
    starts = [f"00:00:{start:06.3f}".replace(".", ",") for start in EXPECTED["timed"]["starts"]]
    assert [cue[1].partition(" --> ")[0] for cue in cues] == starts
    assert "".join(cue[2] for cue in cues) == EXPECTED["timed"]["text"]
    assert create(**upload("timed"), response_format="vtt").startswith("WEBVTT\n\n1\n00:00:00.100 --> ")


def test_no_parameter_of_the_client_is_ignored(server):
    for name in typing.get_type_hints(TranscriptionCreateParamsStreaming).keys() - {"file", "model"}:
        with pytest.raises(openai.BadRequestError) as refused:
            server.client.audio.transcriptions.create(**upload("short"), extra_body={name: "0.5"})
        assert refused.value.param == name


def test_refusals(server):
    create = server.client.audio.transcriptions.create
    with pytest.raises(openai.BadRequestError, match="file: Cannot read the recording"):
        create(model="whisper", file=b"no sound")
    with pytest.raises(openai.BadRequestError, match=r"timestamp_granularities\[0\]"):
        create(**upload("short"), response_format="verbose_json", timestamp_granularities=["word"])
    headers = {"Authorization": f"Bearer {server.client.api_key}", "Content-Type": "application/x-www-form-urlencoded"}
    status, text = server.raw("/v1/audio/transcriptions", f"file={PATH}", headers)
    assert status == 400 and "opens no file" in text
