"""The Engine with many requests: its rate on cpu beside transformers, a soak, and a decode layer's estimate.

    python -m benchmarks.engine rate [--model smollm2] [--keep FOLDER]
    python -m benchmarks.engine soak [--requests 10000]
    python -m benchmarks.engine layer

Exits with 1 if a target is missed.
"""

import argparse
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

import tico
from benchmarks.generation import Subject
from tests.generation import tiny
from tests.zoo import ZOO
from tico.generation.capture.steps import Step
from tico.generation.entries import STEP, fixed, for_decoding
from tico.generation.export import traced
from tico.generation.probing import ordinary_tokens
from tico.lowering import lower
from tico.program.cost.estimate import estimate
from tico.program.settings import Settings

REQUESTS, NEW_TOKENS, SHORTEST, LONGEST = 16, 64, 8, 128
TUNED_MILLISECONDS, TUNED_CONTEXT = 1.15, 64
LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)


def timed(work):
    """On one thread, by processor time, which other work on the machine changes least."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start, result = clock(), work()
    return sum(map(len, result)) / (clock() - start), result


def rate(options):
    with tempfile.TemporaryDirectory() as scratch:
        subject = Subject(ZOO[options.model].repository, Path(options.keep or scratch, f"{options.model}.circle"))
        text, rng = ordinary_tokens(subject.tokenizer.backend_tokenizer, 2 * LONGEST).tolist(), random.Random(0)
        # Each starts elsewhere in the text, so none shares a page with another.
        prompts = [text[start : start + rng.randint(SHORTEST, LONGEST)] for start in range(2 * REQUESTS + 2)]
        warming, (alone, _), batch = prompts[:REQUESTS], prompts[REQUESTS:][:2], prompts[-REQUESTS:]
        with tico.Engine(subject.exported(), "cpu", REQUESTS) as engine:

            def ours(prompts, count=NEW_TOKENS):
                return [answer.tokens for answer in engine.generate(prompts, max_new_tokens=count, stop_tokens=[])]

            ours(warming, 8), ours(warming[:1], 2)
            (one, _), (many, tokens) = timed(lambda: ours([alone])), timed(lambda: ours(batch))

    def theirs(prompts, count=NEW_TOKENS):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = (torch.arange(width, 0, -1) <= torch.tensor([[len(prompt)] for prompt in prompts])).long()
        made = subject.module.generate(
            ids, attention_mask=mask, max_new_tokens=count, eos_token_id=None, pad_token_id=0
        )
        return made[:, width:].tolist()

    theirs([alone], 2)
    (their_one, _), (their_many, their_tokens) = timed(lambda: theirs([alone])), timed(lambda: theirs(batch))
    yield f"{sum(map(list.__eq__, tokens, their_tokens))} of {REQUESTS} answers are equal", tokens == their_tokens
    yield f"one request: {one:.1f} tokens/s, {one / their_one:.2f} times transformers", one >= 1.2 * their_one
    yield f"{REQUESTS} requests: {many:.1f} tokens/s, {many / one:.2f} times one", many >= 4 * one
    yield f"{REQUESTS} requests: {many / their_many:.2f} times transformers' padded batch", many >= 1.2 * their_many


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def soak(options):
    """64 callers share 32 places and too few pages. A third of them cancel or drop their request."""
    module, rng = tiny.model("llama", num_hidden_layers=1), random.Random(0)
    starts = [[rng.randrange(2, 258) for _ in range(70)] for _ in range(4)]
    prompts = [
        rng.choice(starts)[: rng.choice([0, 5, 28, 30, 40, 60, 62, 69])] + [rng.randrange(2, 258)] for _ in range(100)
    ]
    expected = [tiny.greedy(module, prompt, 80) for prompt in prompts]

    def ask(number):
        rng = random.Random(number)
        place, count, way = rng.randrange(len(prompts)), rng.randint(1, 8), rng.randrange(6)
        count *= rng.choice([1, 1, 10])  # only a long answer outgrows the page that is spared for it
        generation = engine.stream(prompts[place], max_new_tokens=count)
        if way < 2:
            for _ in zip(range(rng.randrange(3)), generation):
                pass
            if way:
                return True
            generation.cancel()
        list(generation)
        return generation.tokens == expected[place][: len(generation.tokens) if way < 2 else count]

    model, sizes, wrong = tico.convert_for_generation(module, tiny.tokenizer(), 96), [], 0
    with tico.Engine(model, "cpu", cache_tokens=384) as engine, ThreadPoolExecutor(64) as callers:
        for part in range(10):
            numbers = range(part * options.requests // 10, (part + 1) * options.requests // 10)
            wrong += list(callers.map(ask, numbers)).count(False)
            sizes.append(resident_megabytes())
        while engine.stats()["running"] or engine.stats()["waiting"]:
            time.sleep(0.01)
        stats = engine.stats()
    yield f"{options.requests} requests, {wrong} wrong answers", not wrong
    yield f"{stats['preemptions']} preemptions", stats["preemptions"] > 0
    yield f"{stats['free_pages']} of {stats['pages']} pages are free", stats["free_pages"] == stats["pages"]
    growth = sizes[-1] - sizes[1]
    yield f"memory grew by {growth:.1f} MB after the first fifth: {' '.join(f'{n:.0f}' for n in sizes)}", growth < 10


def layer(options):
    """A layer is the difference between two of them and one. The weights are never read, so they take no memory."""

    def programs(layers):
        config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=layers, vocab_size=512)
        with torch.device("meta"):
            module = transformers.LlamaForCausalLM(config).bfloat16()
        model = traced(Step(module.to_empty(device="cpu").eval()), 2048)
        step = model.entries[STEP]
        return model, {
            "decode 32": for_decoding(step, 32, 64),
            **{f"prefill {n}": fixed(step, 1, n, 64) for n in (128, 2048)},
        }

    depths = programs(1), programs(2)
    for arch, precision, optimize in ((a, *rest) for a in ("wormhole", "blackhole") for rest in _PLANS):
        settings, cells = Settings(precision, arch=arch, optimize=optimize), {}
        for name in depths[0][1]:
            one, two = (lower(entries[name].graph.copy(), settings, model.state) for model, entries in depths)
            for context in (TUNED_CONTEXT, 512) if name.startswith("decode") else (512,):
                first, second = (estimate(x, settings.target, context)["seconds"] for x in (one, two))
                cells[f"{name} at {context}"] = (second - first) * 1e3
        is_held = (arch, precision, optimize) == ("wormhole", "fast", True)
        text = ", ".join(f"{name}: {time:.2f} ms" for name, time in cells.items())
        is_met = not is_held or cells[f"decode 32 at {TUNED_CONTEXT}"] <= TUNED_MILLISECONDS
        yield f"{settings.target.board}, {precision}{'' if optimize else ', plain plan'}: {text}", is_met


_PLANS = ("bf16", False), ("bf16", True), ("fast", True)
PARTS = {"rate": rate, "soak": soak, "layer": layer}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--model", choices=["smollm2", "gpt2", "distilgpt2"], default="smollm2")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the file here, and use one that is there")
    parser.add_argument("--requests", type=int, default=10_000)
    options, missed = parser.parse_args(), False
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for finding, is_met in PARTS[options.part](options):
        print(f"{finding}{'' if is_met else '  MISSED'}", flush=True)
        missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
