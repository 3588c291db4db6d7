"""Hold generation with SmolLM2 and GPT-2, in float32, to transformers.

    python -m benchmarks.generation [--models smollm2 gpt2] [--devices cpu emulator mock] [--keep FOLDER]

Exits with 1 if a target is missed. The mock needs ttnn.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

import tico
from tests.zoo import ZOO
from tico.devices.ttnn.chips.mock import open_mock
from tico.generation.engine.opening import open_runner
from tico.generation.engine.runner import Row
from tico.generation.probing import ordinary_tokens
from tico.generation.tokens import decode, prefill
from tico.program.steps import Upload
from tico.runtime.circle_model import open_model
from tico.runtime.session import loaded_model

PROMPTS = [
    "Explain in detail how a lighthouse works.",
    "Write a long story about a fox who learns to sail.",
    "List ten uses of copper, with a sentence about each.",
    "Here is a Python function that sorts a list, with an explanation:",
    "The history of the printing press begins",
]
NEW_TOKENS, MOST_LAUNCHES_A_LAYER = 64, 17
LEAST_AGREEMENT = {"bf16": 0.95, "fast": 0.9}
LENGTHS = [*range(1, 18), 31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129, 255, 257, 513]
"""Of 32 prompts, on both sides of pages and chunks."""

Finding = tuple[str, bool]


@dataclass
class Subject:
    repository: str
    path: Path

    @cached_property
    def module(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.repository, dtype=torch.float32)

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.repository)

    @cached_property
    def answers(self) -> list[tuple[list[int], list[int]]]:
        """For each prompt, its tokens and those that transformers adds."""
        return [self._answer(prompt) for prompt in PROMPTS]

    def exported(self) -> Path:
        if not self.path.exists():
            tico.convert_for_generation(self.module, self.tokenizer).save(self.path)
        return self.path

    def _answer(self, prompt: str) -> tuple[list[int], list[int]]:
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = self.tokenizer(prompt, return_tensors="pt")
        tokens = self.module.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
        count = inputs["input_ids"].shape[1]
        return tokens[:count], tokens[count:]


def on_cpu(subject: Subject) -> Iterator[Finding]:
    equal = 0
    with tico.load(subject.exported(), "cpu") as session:
        for prompt, answer in zip(PROMPTS, subject.answers):
            generation = tico.generate(session, prompt, max_new_tokens=NEW_TOKENS)
            list(generation)
            equal += (generation.prompt_tokens, generation.tokens) == answer
    total = sum(len(tokens) for _, tokens in subject.answers)
    yield f"{equal} of {len(PROMPTS)} answers are equal, of {total} tokens in all", equal == len(PROMPTS)

    text = ordinary_tokens(subject.tokenizer.backend_tokenizer, 600)
    prompts = [text[start : start + length] for start, length in enumerate(LENGTHS)]
    with tico.Engine(subject.exported(), "cpu", cache_tokens=1024) as engine:
        answers, preemptions = engine.generate(prompts, max_new_tokens=4), engine.stats()["preemptions"]
    equal = 0
    for prompt, answer in zip(prompts, answers):
        made = subject.module.generate(prompt[None], attention_mask=torch.ones(1, len(prompt)), max_new_tokens=4)
        equal += made[0, len(prompt) :].tolist() == answer.tokens
    yield f"among {len(prompts)} requests, with {preemptions} preemptions, {equal} are equal", equal == len(prompts)


def on_emulator(subject: Subject) -> Iterator[Finding]:
    """All answers are decoded as one batch, each fed the tokens of transformers."""
    model, count = open_model(subject.exported()), len(PROMPTS)
    for precision, least in LEAST_AGREEMENT.items():
        runner = open_runner(model, "emulator", count, count * 128, 128, precision=precision, fallback=False)
        texts = [(*answer, range(1 + 4 * place, 5 + 4 * place)) for place, answer in enumerate(subject.answers)]
        with runner.loaded:
            agreed = [int(runner.prefill_all(Row(prompt, 0, pages)).argmax()) == new[0] for prompt, new, pages in texts]
            for step in range(1, NEW_TOKENS):
                texts = [text for text in texts if len(text[1]) > step]
                rows = [Row([new[step - 1]], len(prompt) + step - 1, pages) for prompt, new, pages in texts]
                agreed += [int(logits.argmax()) == text[1][step] for logits, text in zip(runner.decode(rows), texts)]
        share = sum(agreed) / len(agreed)
        yield (
            f"in {precision} the top choice agrees at {sum(agreed)} of {len(agreed)} steps, {share:.1%}",
            share >= least,
        )


def on_mock(subject: Subject) -> Iterator[Finding]:
    session = tico.load(subject.exported(), "mock")
    mock = open_mock()
    try:
        prefill(session, [5] * 10)
        decode(session, 5, 10)
        programs = mock.handle.num_program_cache_entries()
        for place in range(11, 11 + NEW_TOKENS):
            decode(session, place, place)
        added = mock.handle.num_program_cache_entries() - programs
        report, program = session.report(entry="decode"), loaded_model(session).latest_runner("decode").program
        yield f"{len(report['host_ops'])} host operators", not report["host_ops"]
        uploads = [step.host.name for step in program.steps if isinstance(step, Upload)]
        is_least = (sorted(uploads), report["transfers"]) == (["input_ids", "position"], 3)
        yield f"{report['transfers']} transfers, of which {' and '.join(uploads)} go up", is_least
        yield f"{NEW_TOKENS} more steps add {added} programs to the cache", added == 0

        launches = launches_between_attentions(session, mock)
        layers, most = len(launches) + 1, max(launches)
        yield f"{report['launches']} launches for {layers} layers; a layer has {most}", most <= MOST_LAUNCHES_A_LAYER
    finally:
        mock.close()
        session.close()


def launches_between_attentions(session: tico.Session, mock: Any) -> list[int]:
    """By ttnn's own counter, from each layer's attention to the next one's."""
    counts = []

    def note(step: Any, read: Any) -> None:
        if getattr(step, "function", "").endswith("attention_decode"):
            counts.append(mock.launch_count())

    loaded_model(session).latest_runner("decode").run([torch.tensor([[5]]), torch.tensor([10])], note)
    return [later - earlier for earlier, later in pairwise(counts)]


CHECKS = {"cpu": on_cpu, "emulator": on_emulator, "mock": on_mock}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["smollm2", "gpt2", "distilgpt2"], default=["smollm2", "gpt2"])
    parser.add_argument("--devices", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    parser.add_argument("--keep", metavar="FOLDER", help="keep the files here, and use those that are there")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            subject = Subject(ZOO[name].repository, Path(options.keep or scratch, f"{name}.circle"))
            for device in options.devices:
                for finding, is_met in CHECKS[device](subject):
                    print(f"{name} on {device}: {finding}{'' if is_met else '  MISSED'}", flush=True)
                    missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
