"""Whether a server's memory stays flat, and its clients are served, beside some that misbehave.

python benchmarks/soak.py

Ordinary clients send a mix of every HTTP protocol, and leave a tenth of their requests midway.
Meanwhile others hold idle connections, stall in large uploads, never read their streams, ask for
256 long answers at once, and send prompts far longer than the context.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from server import connect, serving

TINY_MODEL = Path(__file__).parents[1] / "tests/checkpoints/nemo2-llama32-tp2/checkpoint"
WORDS = ["the", "baker", "counts", "twelve", "yellow", "boats", "café", "near", "a", "harbour"]
GREEDY = {"prompt": "a", "n": 256, "max_tokens": 2000, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "additionalProperties": False}
HELD = (
    *("cache_blocks_used", "sequences_running", "sequences_waiting", "sequences_admitted"),
    "request_memory_bytes",
)
PATIENCE_SECONDS = 5  # the server's, with clients that stall or do not read
NUM_ROUNDS = 10


def mixed_request(is_dropped):
    """A path and a body. One that will be dropped asks for far more than it stays for."""
    text = " ".join(random.choices(WORDS, k=random.randint(1, 30)))
    count = 1000 if is_dropped else random.randint(1, 12)
    common = {"ignore_eos": True, "stream": random.random() < 0.5}
    openai = common | {"max_tokens": count}
    chat = openai | {"messages": [{"role": "user", "content": text}]}
    nemo = {"tokens_to_generate": count, "min_tokens_to_generate": count}
    choices = [
        ("/v1/completions", openai | {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
        ("/v1/completions", openai | {"prompt": text, "num_beams": 3}),
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
        ("/v1/responses", common | {"input": text, "max_output_tokens": count}),
        ("/generate", nemo | {"sentences": [text, "a"]}),
        ("/v2/models/m/generate", {"prompts": text, "max_length": count, "min_length": count}),
        ("/v2/models/m/generate_stream", openai | {"text_input": text}),
    ]
    if not is_dropped:
        choices += [
            ("/v1/completions", openai | {"prompt": text, "stop": ["e"]}),
            ("/v1/completions", {"prompt": text, "max_tokens": count, "json_schema": SCHEMA}),
            ("/api", {"prompts": [text], "tokens_to_generate": count, "logprobs": True}),
            ("/v1/score", {"prompt": text, "top_logprobs": 2}),
            ("/tokenize", {"prompt": text}),
        ]
    return random.choice(choices)


async def send_mixed(session, count, num_clients, outcomes):
    """The seconds that each answered request took."""
    waits, numbers = [], iter(range(count))

    async def client():
        for number in numbers:
            is_dropped, start = number % 10 == 0, time.perf_counter()
            path, body = mixed_request(is_dropped)
            try:
                async with (
                    asyncio.timeout(random.uniform(0.05, 0.5) if is_dropped else None),
                    session.post(path, json=body) as reply,
                ):
                    has_failed = re.search(rb'"error":["{]', await reply.read())
                outcomes["failed" if has_failed else "answered"] += 1
                waits.append(time.perf_counter() - start)
            except TimeoutError:
                outcomes["dropped"] += 1
            except aiohttp.ClientError as error:
                print(f"{path}: {error}", file=sys.stderr)
                outcomes["failed"] += 1

    await asyncio.gather(*(client() for _ in range(num_clients)))
    return waits


def raw_request(body, missing_bytes=0):
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    return (head % (len(body) + missing_bytes)).encode() + body


async def misbehave(url, data, seconds):
    """Sends `data`, reads nothing, leaves after about `seconds`, and comes back."""
    address = urlsplit(url)
    while True:
        _, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            writer.transport.pause_reading()
            with suppress(TimeoutError, ConnectionError):
                async with asyncio.timeout(seconds * random.uniform(0.5, 1.5)):
                    for start in range(0, len(data), 2**18):
                        writer.write(data[start : start + 2**18])
                        await writer.drain()
                    await asyncio.Future()
        finally:
            writer.transport.abort()


def start_misbehaving(url, args):
    kinds = [
        (args.idle, b""),
        (args.stalled, raw_request(b" " * 15_000_000, missing_bytes=1)),
        (1, raw_request(json.dumps(GREEDY | {"stream": True}).encode())),
        (1, raw_request(json.dumps(GREEDY).encode())),
        (2, raw_request(json.dumps({"prompt": "the baker " * 300_000}).encode())),
    ]
    return [
        asyncio.create_task(misbehave(url, data, 4 * PATIENCE_SECONDS))
        for count, data in kinds
        for _ in range(count)
    ]


async def watch(session, process, samples):
    """Adds the seconds that /health took, and the server's megabytes."""
    while True:
        start = time.perf_counter()
        async with session.get("/health"):
            samples.append((time.perf_counter() - start, process.memory_info().rss / 1e6))
        await asyncio.sleep(0.1)


async def what_is_still_held(session):
    for _ in range(100):
        async with session.get("/metrics") as reply:
            metrics = dict(re.findall(r"^megarun_(\w+) (.+)$", await reply.text(), re.M))
        if not (held := {name: metrics[name] for name in HELD if float(metrics[name])}):
            break
        await asyncio.sleep(0.1)
    return held


async def soak(process, url, args):
    outcomes, samples, start = Counter(), [], time.perf_counter()
    async with connect(url) as session:
        print(f"At the start the server has {process.memory_info().rss / 1e6:.0f} MB.")
        others = start_misbehaving(url, args)
        others.append(asyncio.create_task(watch(session, process, samples)))
        print("requests  seconds  server's peak MB  engine MB  longest answer s  longest /health s")
        for _ in range(NUM_ROUNDS):
            waits = await send_mixed(session, args.requests // NUM_ROUNDS, args.clients, outcomes)
            health_seconds, peak = map(max, zip(*samples, strict=True))
            del samples[:-1]
            engine = sum(child.memory_info().rss for child in process.children()) / 1e6
            print(
                f"{outcomes.total():8} {time.perf_counter() - start:8.0f} {peak:17.0f} "
                f"{engine:10.0f} {max(waits):17.2f} {health_seconds:18.2f}",
                flush=True,
            )
        for task in others:
            if task.done():
                task.result()
            task.cancel()
        held = await what_is_still_held(session)
    print(f"{dict(outcomes)}; with no client left, the server holds {held or 'nothing'}")
    return bool(held or outcomes["failed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=TINY_MODEL, help="one with a chat template")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--idle", type=int, default=1100)
    parser.add_argument("--stalled", type=int, default=40)
    args = parser.parse_args()
    random.seed(0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A cache small enough to be filled early, since its pages count once they are touched.
    flags = ["--max-length", 2048, "--cache-tokens", 32768, "--max-connections", 768]
    flags += ["--stall-seconds", PATIENCE_SECONDS, "--unread-seconds", PATIENCE_SECONDS]
    with serving(args.model, *flags) as (process, url):
        sys.exit(asyncio.run(soak(process, url, args)))


if __name__ == "__main__":
    main()
