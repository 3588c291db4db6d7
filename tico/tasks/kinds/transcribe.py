"""`transcribe`: the text that Whisper hears in each recording."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tico.errors import InputError
from tico.generation.engine.opening import run_each_once
from tico.generation.engine.request import Request
from tico.generation.engine.scheduler import Scheduler
from tico.generation.entries import ENCODE, with_pages
from tico.generation.seq2seq.export import for_sound
from tico.generation.seq2seq.runner import Seq2SeqRunner
from tico.generation.seq2seq.settings import pages_for, seq2seq_of, vocabulary_of
from tico.generation.seq2seq.trial import logits_of_file, logits_of_module, usual_trial
from tico.generation.settings import PAGE_SIZE, SEQ2SEQ, cache_shape
from tico.generation.text import tokenizer_of
from tico.ir import Model
from tico.loading.subject import Subject
from tico.runtime.circle_model import CircleModel
from tico.runtime.session import Session, loaded_model
from tico.support.terminal import Heartbeat
from tico.tasks.media.sounds import EXPECTED, EXTRACTOR_OPTIONS, Spectrograms, samples_of
from tico.tasks.pretrained import Pretrained
from tico.tasks.registry import TOPIC
from tico.tasks.speech import Asked, Reading, Speech
from tico.tasks.task import Job, Recipe, Task, require_intact

_AT_ONCE = 8
_SILENCE = 2.0**-13
"""The rounding noise of 16 bits stays below it. Whisper would make up words for such a recording."""


def _code_of(language: str) -> str:
    """From a code, a token such as <|de|>, or an English name."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    word = language.lower().strip("<|>")
    return TO_LANGUAGE_CODE.get(word, word)


def _speech_of(pretrained: Pretrained, model: Any) -> Speech:
    config = vars(model.generation_config)
    if config.get("no_timestamps_token_id") is None:
        why = "its generation_config.json names no no_timestamps_token_id. Take that file from its base model"
        raise pretrained.refusal("transcribe", why)
    languages = {_code_of(name): token for name, token in (config.get("lang_to_id") or {}).items()}
    tasks = dict(config.get("task_to_id") or {})
    language, task = config.get("language") and _code_of(config["language"]), config.get("task")
    if not language and not task:
        pairs = config.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None) or ()
        forced = {token for _, token in pairs}
        language, task = (next((name for name in named if named[name] in forced), None) for named in (languages, tasks))
    elif language and tasks:
        task = task or "transcribe"
    if language not in (None, *languages) or task not in (None, *tasks):
        raise pretrained.refusal("transcribe", "its generation_config.json has no token for its own language or task")
    times = config["no_timestamps_token_id"], config.get("max_initial_timestamp_index")
    return Speech(languages, tasks, language, task, *times)


class TranscribeRecipe(Recipe):
    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        if not Transcribe.fits(pretrained):
            raise pretrained.refusal("transcribe", f"this {pretrained.architecture or 'model'} is no Whisper")
        self._model = pretrained.model("AutoModelForSpeechSeq2Seq")
        self.subject = Subject(self._model, (), {})
        self._tokenizer, self._speech = pretrained.tokenizer(), _speech_of(pretrained, self._model)
        with pretrained.loading(f"the feature extractor of {pretrained.name}", "Save one beside the model.") as package:
            self._extractor = pretrained.load(package.WhisperFeatureExtractor, "preprocessor_config.json")
        if self._extractor.dither or self._extractor.padding_value or getattr(self._extractor, "do_normalize", False):
            raise pretrained.refusal("transcribe", "its feature extractor has dither, padding_value or do_normalize")

    def convert(self, disable: Collection[str], trace_passes: bool) -> CircleModel:
        module, extractor = self._model, self._extractor
        features = torch.zeros(1, extractor.feature_size, extractor.nb_max_frames, dtype=module.dtype)
        longest = module.config.max_target_positions
        model = for_sound(module, self._tokenizer.backend_tokenizer, features, longest, disable, trace_passes)
        rules, config = model.settings[SEQ2SEQ]["rules"], module.generation_config
        rules["most_tokens"] = config.max_new_tokens or config.max_length or 0  # Whisper counts neither's prompt
        sound = {name: getattr(extractor, name) for name in EXTRACTOR_OPTIONS}
        model.settings[TOPIC] = {"name": "transcribe", "sound": sound, "speech": asdict(self._speech)}
        return CircleModel(model)

    def results(self, task: Task) -> Iterator[tuple[str, Tensor, Tensor]]:
        rate = self._extractor.sampling_rate
        chirp = np.sin(np.linspace(0, 60, rate // 2, dtype=np.float32) ** 2) / 3
        features = task.prepare({"array": chirp, "sampling_rate": rate}, task.options()).inputs[0][None]
        expected = self._extractor(chirp, sampling_rate=rate, return_tensors="pt")["input_features"]
        yield "spectrogram", features, expected
        answer = usual_trial(task.model, 4)[1]
        actual = logits_of_file(loaded_model(task.session), features, answer)
        yield "logits", actual, logits_of_module(self._model, expected, answer)[0]


class Transcribe(Task):
    """An answer has `text`, `language`, `duration`, and `segments` with `start`, `end` and `text`."""

    name, recipe = "transcribe", TranscribeRecipe
    purpose = "takes sound files and gives their text"
    takes_text, window = False, _AT_ONCE

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        require_intact({"sound", "speech"} <= self.settings.keys(), "some are missing")
        self._loaded, self._spectrograms = loaded_model(session), Spectrograms(self.settings["sound"])
        self._speech = speech = Speech(**{one.name: self.settings["speech"][one.name] for one in fields(Speech)})
        self._runner, self._tokenizer = Seq2SeqRunner(self._loaded, _AT_ONCE), tokenizer_of(self.model)
        own, shape = self._runner.settings, (1, self._spectrograms.bands, self._spectrograms.window)
        takes_it = self.model.entries[ENCODE].graph.inputs[0].shape == shape and shape[2] >= own.longest_source
        require_intact(takes_it, "the encoder does not take this spectrogram")
        pages = pages_for(own.longest_source) + pages_for(own.longest_answer)
        require_intact(pages <= self._runner.pages, "the cache is too small")
        tokens = [*speech.languages.values(), *speech.tasks.values(), speech.no_timestamps]
        require_intact(own.rules.ends and max(tokens) < vocabulary_of(self.model), "a token is out of range")
        is_known = speech.language in (None, *speech.languages) and speech.task in (None, *speech.tasks)
        require_intact(is_known, "the language or the task has no token")

    @staticmethod
    def fits(pretrained: Pretrained) -> bool:
        return pretrained.architecture == "WhisperForConditionalGeneration"

    @staticmethod
    def for_loading(model: Model) -> Model:
        """The file's own cache holds one recording."""
        seq2seq_of(model)
        return with_pages(model, _AT_ONCE * cache_shape(model)[0], PAGE_SIZE)

    def _options(self, language: str | None = None, translate: bool | None = None, timestamps: bool = False) -> Asked:
        speech = self._speech
        code = _code_of(language) if isinstance(language, str) else language
        if code is not None and code not in list(speech.languages or ["en"]):
            known = ", ".join(sorted(speech.languages)) or "en"
            raise InputError(f"The model has no language {language!r:.60}. Leave it out, or give one of: {known}.")
        if translate and "translate" not in speech.tasks:
            raise InputError("This model knows English alone, so it cannot translate. Export a multilingual one.")
        task = "translate" if translate else speech.task if translate is None else None
        if task is None and "transcribe" in speech.tasks and (code or translate is not None):
            task = "transcribe"
        return Asked((code or speech.language) if speech.languages else None, task, bool(timestamps))

    def items(self, *given: Any) -> tuple[list[Any], bool]:
        if any(isinstance(one, Tensor) or (isinstance(one, np.ndarray) and one.dtype.kind in "fiu") for one in given):
            raise InputError(f"Samples alone do not say their rate. Give {EXPECTED}.")
        return super().items(*given)

    def prepare(self, item: Any, options: Asked) -> Job:
        samples = samples_of(item, self._spectrograms.rate)
        seconds = len(samples) / self._spectrograms.rate
        if np.abs(samples).max(initial=0) < _SILENCE:
            return Job((torch.zeros(0, 0), seconds), options, warning="is silent, so its text is empty.")
        return Job((self._spectrograms.of(samples), seconds), options)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, Any]]:
        """The windows of one recording follow each other, and those of several are decoded together."""
        settings, window = self._runner.settings, self._spectrograms.window
        readings = [Reading(settings, self._speech, job.inputs[0], window, job.options) for job in jobs]
        with self._loaded.lock:
            if self._loaded.capabilities.gives_numbers:
                errors = self._read(readings)
            else:
                errors = {}
                self.warm_up()
        for place, (job, reading) in enumerate(zip(jobs, readings)):
            yield place, errors.get(reading) or self._answer(reading, job.inputs[1])

    def warm_up(self) -> None:
        run_each_once(self._runner)

    def record(self, answer: dict[str, Any]) -> dict[str, Any]:
        return answer

    def lines(self, answer: dict[str, Any]) -> list[str]:
        if len(answer["segments"]) < 2:
            return [answer["text"]]
        return [f"[{one['start']:7.2f} to {one['end']:7.2f}] {one['text']}" for one in answer["segments"]]

    def _read(self, readings: Sequence[Reading]) -> dict[Reading, BaseException]:
        """Returns the errors of those that alone fail. The device's own is raised."""
        scheduler, heartbeat = Scheduler(self._runner, _AT_ONCE, None), Heartbeat("Transcribed")
        requests: dict[Reading, Request] = {}
        errors: dict[Reading, BaseException] = {}
        while left := [one for one in readings if not one.ended and one not in errors]:
            for reading in left:
                if reading not in requests:
                    requests[reading] = reading.request(self._tokenizer)
                    scheduler.add(requests[reading])
            scheduler.step()
            if scheduler.failure is not None:
                self._loaded.reset()
                raise scheduler.failure
            for reading in [one for one in left if requests[one].has_ended]:
                if (request := requests.pop(reading)).error is not None:
                    errors[reading] = request.error
                else:
                    reading.take(request.answer)
                seconds = sum(self._seconds(one.segments[-1].end) for one in readings if one.segments)
                heartbeat.beat(f"{seconds:.0f} seconds")
        if errors:
            self._loaded.reset()  # a NaN in a page would reach its next holder
        return errors

    def _seconds(self, frame: int) -> float:
        return frame * self._spectrograms.hop / self._spectrograms.rate

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._speech.no_timestamps]).strip()

    def _answer(self, reading: Reading, seconds: float) -> dict[str, Any]:
        segments = [
            {"start": min(self._seconds(start), seconds), "end": min(self._seconds(end), seconds), "text": text}
            for start, end, tokens in reading.segments
            if (text := self._text(tokens))
        ]
        text = self._text([token for segment in reading.segments for token in segment.tokens])
        language = reading.language if self._speech.languages else "en"
        return {"text": text, "language": language, "duration": seconds, "segments": segments}
