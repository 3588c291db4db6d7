"""t5-small and whisper-tiny against `transformers.generate`, in float32 with greedy decoding.

It prints whether the texts are equal, and the ratio of CPU time on one thread from a text or samples to the answer's
text. The speech is synthetic: espeak-ng makes it. With --emulator it also prints that device's texts.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers

import tico
from tico.tasks.media.sounds import samples_of
from tico_cli import main as tt_export

T5, WHISPER, RATE = "google-t5/t5-small", "openai/whisper-tiny", 16_000
SENTENCES = [
    "The ferry leaves the island at seven, and on most days it carries more boxes than people.",
    "In winter the crew checks the ropes twice, because the wind comes from the north.",
    "The captain has worked here for thirty years.",
]
PROMPTS = [f"translate English to {to}: {text}" for to, text in zip(("German", "French", "German"), SENTENCES)]
SPEECH = {"en": SENTENCES[0], "de": "Guten Morgen. Das Wetter ist heute sehr schön.", "en-us": " ".join(SENTENCES * 3)}
"""By voice. The last takes over 30 seconds."""


def exported(folder, name, task):
    if not (path := folder / f"{name.partition('/')[2]}.circle").exists():
        tt_export([f"hf:{name}", "--task", task, "-o", str(path), "--no-verify"], standalone_mode=False)
    return path


def race(title, ours, theirs, inputs, rounds):
    """Each input's best round counts, so preparing its shapes does not."""
    for item in inputs:
        seconds, texts = {ours: [], theirs: []}, {}
        for run in [ours, *[ours, theirs] * rounds]:
            start = time.process_time()
            texts[run] = run(item)
            seconds[run].append(time.process_time() - start)
        ratio = min(seconds[theirs]) / min(seconds[ours])
        verdict = "the same text" if texts[ours] == texts[theirs] else f"NOT {texts[theirs]!r} but"
        print(f"{title}: {min(seconds[ours]):.2f} s, {ratio:.2f} times as fast, {verdict}: {texts[ours]!r}", flush=True)


def translate(folder, rounds, emulator):
    path, tokenizer = exported(folder, T5, "generate"), transformers.AutoTokenizer.from_pretrained(T5)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)

    def theirs(prompts):
        made = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=64)
        return tokenizer.batch_decode(made, skip_special_tokens=True)

    with tico.Engine(path, "cpu") as engine:

        def ours(prompts):
            return [answer.text for answer in engine.generate(prompts, max_new_tokens=64)]

        race(T5, ours, theirs, [*([prompt] for prompt in PROMPTS), PROMPTS] * bool(rounds), rounds)
    if emulator:
        with tico.load(path, "emulator", fallback=False) as session:
            print(f"{T5} on the emulator: {''.join(tico.generate(session, PROMPTS[-1], max_new_tokens=64))!r}")


def spoken(folder, voice):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", folder / "speech.wav", SPEECH[voice]], check=True)
    return {"array": samples_of(folder / "speech.wav", RATE), "sampling_rate": RATE}


def transcribe(folder, rounds, emulator):
    path, processor = exported(folder, WHISPER, "transcribe"), transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    recordings = [spoken(folder, voice) for voice in SPEECH]

    def theirs(recording):
        whole = dict(truncation=False, padding="longest") if len(recording["array"]) > 30 * RATE else {}
        features = processor(recording["array"], sampling_rate=RATE, return_tensors="pt", **whole).input_features
        made = model.generate(features, return_timestamps=bool(whole))
        return processor.batch_decode(made, skip_special_tokens=True)[0].strip()

    with tico.pipeline(path, "cpu") as run:
        race(WHISPER, lambda recording: run(recording)["text"], theirs, recordings * bool(rounds), rounds)
    if emulator:
        with tico.pipeline(path, "emulator", fallback=False) as run:
            print(f"{WHISPER} on the emulator: {run(recordings[0])['text']!r}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seq2seq", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--emulator", action="store_true")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and use them again")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (translate, transcribe):
            measure(options.folder or Path(scratch), options.rounds, options.emulator)


if __name__ == "__main__":
    main()
