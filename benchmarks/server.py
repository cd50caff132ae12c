"""What serving costs beside offline generation, and whether a long run leaks.

python benchmarks/server.py streams
python benchmarks/server.py soak
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
import requests

import megarun

TINY_MODEL = Path(__file__).parents[1] / "tests/checkpoints/nemo2-llama32-tp2/checkpoint"
WORDS = ["the", "baker", "counts", "twelve", "yellow", "boats", "café", "near", "a", "harbour"]
LONG_ANSWER_TOKENS = 1000
HELD = ("cache_blocks_used", "sequences_running", "sequences_waiting", "sequences_admitted")


@contextmanager
def serving(model, *flags):
    """The process of `megarun serve`, and its address."""
    command = [sys.executable, "-m", "megarun", "serve", model, "--port", 0, "--name", "m", *flags]
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                if address := re.search(r"Serving .* at (http://\S+)", line):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("the server did not start")
            yield process, address[1]
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            sys.stderr.write(process.stderr.read())


def connect(url):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    return aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True)


async def stream_all(url, prompts, options):
    async def stream(prompt):
        body = options | {"prompt": prompt, "stream": True}
        async with session.post("/v1/completions", json=body) as reply:
            events = [json.loads(line[5:]) async for line in reply.content if b"{" in line]
        return [token_id for event in events for token_id in event["choices"][0]["token_ids"]]

    async with connect(url) as session:
        return await asyncio.gather(*map(stream, prompts))


def streams(args):
    options = {"max_tokens": args.tokens, "temperature": 0, "ignore_eos": True}
    cache_tokens = 2 * args.streams * (args.prompt_tokens + args.tokens)
    rounds = []
    with (
        serving(args.model, "--cache-tokens", cache_tokens) as (_, url),
        megarun.load(args.model, cache_tokens=cache_tokens, progress=False) as llm,
    ):
        for _ in range(1 + args.repeats):  # the first warms up
            # New prompts each time, so that neither finds them in its prefix cache.
            ids = range(llm.vocab_size)
            prompts = [random.choices(ids, k=args.prompt_tokens) for _ in range(args.streams)]
            start = time.perf_counter()
            offline = [result.token_ids for result in llm.generate(prompts, **options)]
            middle = time.perf_counter()
            served = asyncio.run(stream_all(url, prompts, options))
            seconds = middle - start, time.perf_counter() - middle
            assert served == offline
            rounds.append((seconds[0] / seconds[1], *seconds))
    ratio, *seconds = statistics.median_low(rounds[1:])
    offline_rate, served_rate = (args.streams * args.tokens / each for each in seconds)
    print(
        f"{ratio:.1%} (from {min(rounds[1:])[0]:.1%} to {max(rounds[1:])[0]:.1%}): {args.streams} "
        f"streams got {served_rate:.0f} tokens/s, and offline generation {offline_rate:.0f}"
    )


def mixed_request(is_dropped):
    """A path and a body. One that will be dropped asks for far more than it stays for."""
    text = " ".join(random.choices(WORDS, k=random.randint(1, 30)))
    count = LONG_ANSWER_TOKENS if is_dropped else random.randint(1, 24)
    openai = {"max_tokens": count, "ignore_eos": True, "stream": random.random() < 0.5}
    nemo = {"tokens_to_generate": count, "min_tokens_to_generate": count}
    choices = [
        ("/v1/completions", openai | {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
        ("/v1/completions", openai | {"prompt": text, "num_beams": 3}),
        ("/v1/chat/completions", openai | {"messages": [{"role": "user", "content": text}]}),
        ("/generate", nemo | {"sentences": [text, "a"]}),
        ("/v2/models/m/generate", {"prompts": text, "max_length": count, "min_length": count}),
    ]
    if not is_dropped:
        choices += [
            ("/v1/completions", openai | {"prompt": text, "stop": ["e"]}),
            ("/api", {"prompts": [text], "tokens_to_generate": count, "logprobs": True}),
            ("/v1/score", {"prompt": text, "top_logprobs": 2}),
        ]
    return random.choice(choices)


async def send_mixed(url, count, num_clients):
    outcomes, numbers = Counter(), iter(range(count))

    async def client():
        for number in numbers:
            is_dropped = number % 10 == 0
            path, body = mixed_request(is_dropped)
            try:
                async with (
                    asyncio.timeout(random.uniform(0.05, 0.5) if is_dropped else None),
                    session.post(path, json=body) as reply,
                ):
                    outcomes["failed" if b'{"error"' in await reply.read() else "answered"] += 1
            except TimeoutError:
                outcomes["dropped"] += 1

    async with connect(url) as session:
        await asyncio.gather(*(client() for _ in range(num_clients)))
    return outcomes


def wait_until_nothing_is_held(url):
    for _ in range(100):
        metrics = dict(
            re.findall(r"^megarun_(\w+) (.+)$", requests.get(f"{url}/metrics").text, re.M)
        )
        if not (held := {name: metrics[name] for name in HELD if float(metrics[name])}):
            return
        time.sleep(0.1)
    sys.exit(f"with no request left, the server holds {held}")


def soak(args):
    outcomes = Counter()
    # A cache small enough to be filled early, since its pages count once they are touched.
    with serving(args.model, "--max-length", 2048, "--cache-tokens", 4096) as (process, url):
        print("requests  server MB  engine MB")
        for _ in range(10):
            outcomes += asyncio.run(send_mixed(url, args.requests // 10, args.clients))
            wait_until_nothing_is_held(url)
            sizes = [each.memory_info().rss / 1e6 for each in (process, *process.children())]
            print(f"{outcomes.total():8} {sizes[0]:10.1f} {sum(sizes[1:]):10.1f}", flush=True)
    print(f"{dict(outcomes)}; no block or place in the queue was left in use")
    sys.exit(outcomes["failed"] > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("streams")
    command.set_defaults(run=streams)
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    command.add_argument("--streams", type=int, default=64)
    command.add_argument("--prompt-tokens", type=int, default=32)
    command.add_argument("--tokens", type=int, default=64)
    command.add_argument("--repeats", type=int, default=3)
    command = commands.add_parser("soak")
    command.set_defaults(run=soak)
    command.add_argument("--model", default=TINY_MODEL, help="one with a chat template")
    command.add_argument("--requests", type=int, default=5000)
    command.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    random.seed(0)
    args.run(args)


if __name__ == "__main__":
    main()
