"""What serving costs beside offline generation.

python benchmarks/server.py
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
from contextlib import contextmanager, suppress

import aiohttp
import psutil

import megarun


@contextmanager
def serving(model, *flags):
    """The process of `megarun serve`, and its address."""
    command = [sys.executable, "-m", "megarun", "serve", model, "--port", 0, "--name", "m", *flags]
    command.append("--no-access-log")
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    random.seed(0)
    streams(args)


if __name__ == "__main__":
    main()
