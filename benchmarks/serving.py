"""`tt-export serve` in a process of its own on the loopback, driven by the openai client.

    python -m benchmarks.serving load [--clients 64] [--seconds 300] [--think 4]
    python -m benchmarks.serving throughput FILE [--clients 32] [--tokens 32] [--rounds 3]

`load` serves two tiny models. Its clients come all at once, every few seconds, and some hang up or send bad requests.
It exits with 1 if an answer is not the one that the request gets alone, or if pages or memory are lost.
`throughput` gives the same chats to an Engine and, as streams, to the server, in turns. It exits with 1 below 0.9.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

import tico

LEAST_RATIO = 0.9
SLACK_BYTES = 4 << 20
WORDS = "the tide turns and gulls sit on an old pier while fog hides every ferry that leaves at seven"
BAD = [
    ({"temperature": 9}, 400),
    ({"model": "nobody"}, 404),
    ({"logit_bias": {"5": 1}}, 400),
    ({"messages": [{"role": "user", "content": "sea " * 1000}]}, 400),
    ({"user": "x" * 200_000}, 413),
]


@contextmanager
def server(*words: Any) -> Iterator[openai.AsyncOpenAI]:
    command = [sys.executable, "-m", "tico_cli", "serve", *map(str, words), "--device", "cpu", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", line := process.stderr.readline())):
                sys.exit(line)
            yield openai.AsyncOpenAI(base_url=url[0], api_key="none", max_retries=0)
        finally:
            process.terminate()
            complaints = process.stderr.read()
    if complaints or process.returncode:
        sys.exit(f"The server ended with {process.returncode}.\n{complaints}")


async def metrics(client: openai.AsyncOpenAI) -> Counter[str]:
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(await client.get(str(client.base_url.join("/metrics")), cast_to=str)):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return totals


def sentence(rng: random.Random, most: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=rng.randint(1, most)))


def good_request(rng: random.Random, place: int) -> dict[str, Any]:
    if place % 4 == 0:
        return {"model": "embed", "input": [sentence(rng, 4) for _ in range(rng.randint(1, 8))]}
    messages = [{"role": "user", "content": sentence(rng, 16)}]
    given = {"messages": messages} if place % 4 > 1 else {"prompt": sentence(rng, 16)}
    sampling = {"temperature": rng.choice([0, 1]), "seed": place, "max_tokens": rng.randint(1, 32)}
    return {"model": "chat", "stream": rng.random() < 0.5, **given, **sampling}


async def answer(client: openai.AsyncOpenAI, request: dict[str, Any]) -> Any:
    if "input" in request:
        return torch.tensor([one.embedding for one in (await client.embeddings.create(**request)).data])
    is_chat = "messages" in request
    made = await (client.chat if is_chat else client).completions.create(**request)
    if not request.get("stream"):
        return made.choices[0].message.content if is_chat else made.choices[0].text
    return "".join([(one.choices[0].delta.content or "") if is_chat else one.choices[0].text async for one in made])


async def hang_up(client: openai.AsyncOpenAI, rng: random.Random) -> None:
    """In the middle of the body, or of a long answer."""
    body = json.dumps({"prompt": sentence(rng, 9), "max_tokens": 900, "ignore_eos": True, "stream": rng.random() < 0.5})
    head = f"Host: server\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    _, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body[: rng.choice([20, None, None])]}".encode())
    await asyncio.sleep(rng.uniform(0, 0.5))
    writer.transport.abort()


async def visit(client: openai.AsyncOpenAI, rng: random.Random, alone: list[tuple[dict[str, Any], Any]]) -> str:
    if (lot := rng.random()) < 0.1:
        await hang_up(client, rng)
        return "hung up"
    if lot < 0.2:
        change, status = rng.choice(BAD)
        try:
            await answer(client, {"model": "chat", "messages": [{"role": "user", "content": "Hi"}], **change})
        except openai.APIStatusError as error:
            return "refused" if error.status_code == status else "wrong"
        return "wrong"
    request, expected = rng.choice(alone)
    actual = await answer(client, request)
    is_right = actual == expected if isinstance(expected, str) else torch.allclose(actual, expected, atol=1e-5)
    return "as alone" if is_right else "wrong"


async def load(given: argparse.Namespace) -> bool:
    from tests.generation import tiny
    from tests.tasks.stored import stored

    rng, counts, memory = random.Random(0), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        tiny.exported("llama")[1].save(chat := Path(folder, "chat.circle"))
        with server(chat, stored("embed")[0], "--cache-tokens", 2048, "--max-body-bytes", 100_000) as client:
            requests = [good_request(rng, place) for place in range(200)]
            alone = [(request, await answer(client, request)) for request in requests]
            end = time.monotonic() + given.seconds

            async def keep_visiting(rng: random.Random) -> None:
                while time.monotonic() < end:
                    await asyncio.sleep(given.think and -time.monotonic() % given.think)
                    counts[await visit(client, rng, alone)] += 1

            clients = asyncio.gather(*(keep_visiting(random.Random(seed)) for seed in range(given.clients)))
            while not clients.done():
                await asyncio.wait([clients], timeout=given.seconds / 20)
                memory.append((await metrics(client))["process_resident_memory_bytes"])
            await clients
            await asyncio.sleep(2)
            last = await metrics(client)
    growth = statistics.median(memory[-5:]) - statistics.median(memory[5:10])
    held = last["tico_pages"] - last["tico_free_pages"] + last["tico_open_requests"]
    print(f"{dict(counts)}, {last['tico_preemptions_total']:.0f} preemptions, {held:.0f} pages or requests left over")
    print("Resident MiB:", *(f"{size / 2**20:.1f}" for size in memory))
    print(f"From the second quarter to the last: {growth / 2**20:+.1f} MiB")
    return not counts["wrong"] and not held and growth <= SLACK_BYTES


async def throughput(given: argparse.Namespace) -> bool:
    rng, by_clock, by_cpu = random.Random(0), [], []
    asked = dict(model="chat", max_tokens=given.tokens, temperature=0, stream=True, extra_body={"ignore_eos": True})
    with server(given.file, "--name", "chat") as client, tico.Engine(given.file, "cpu") as engine:
        for turn in range(1 + given.rounds):  # the first warms both up
            chats = [[{"role": "user", "content": sentence(rng, 16)}] for _ in range(given.clients)]
            start, start_cpu = time.monotonic(), time.process_time()
            expected = engine.generate(chats, max_new_tokens=given.tokens, stop_tokens=[])
            own, own_cpu = time.monotonic() - start, time.process_time() - start_cpu
            before, start = await metrics(client), time.monotonic()
            texts = await asyncio.gather(*(answer(client, {**asked, "messages": chat}) for chat in chats))
            served = time.monotonic() - start
            served_cpu = (await metrics(client) - before)["process_cpu_seconds_total"]
            same = sum(text == one.text for text, one in zip(texts, expected))
            print(f"Engine {own:.2f} s ({own_cpu:.2f} of CPU), server {served:.2f} s ({served_cpu:.2f}), {same} alike")
            if turn:
                by_clock.append(own / served)
                by_cpu.append(own_cpu / served_cpu)
    clock, cpu = statistics.median(by_clock), statistics.median(by_cpu)
    print(f"The server's throughput over the Engine's: {clock:.2f} by the clock, {cpu:.2f} by CPU time")
    return min(clock, cpu) >= LEAST_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run, numbers in (
        (load, {"clients": 64, "seconds": 300, "think": 4}),
        (throughput, {"clients": 32, "tokens": 32, "rounds": 3}),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        for name, number in numbers.items():
            command.add_argument(f"--{name}", type=int, default=number)
    command.add_argument("file")
    given = parser.parse_args()
    warnings.filterwarnings("ignore", "^deprecated$")  # the client says so of /v1/completions
    sys.exit(not asyncio.run(given.run(given)))


if __name__ == "__main__":
    main()
