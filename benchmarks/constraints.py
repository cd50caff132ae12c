"""What a JSON schema costs in throughput, and whether compiling one stalls other requests.

python benchmarks/constraints.py
"""

import argparse
import statistics
import threading
import time
from itertools import pairwise

import megarun

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "job": {"enum": ["baker", "pilot", "nurse"]},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "job", "story"],
    "additionalProperties": False,
}
# Too long to finish, so that both sides sample the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}


def throughput_ratio(llm: megarun.LLM, args: argparse.Namespace) -> float:
    prompts = [f"People of town {number}, as JSON:\n" for number in range(args.requests)]
    options, ratios = megarun.Options(max_tokens=args.tokens, ignore_eos=True, seed=0), []
    for _ in range(1 + args.repeats):  # the first warms up
        seconds = []
        for schema in (None, PEOPLE):
            start = time.perf_counter()
            results = llm.generate(prompts, options, json_schema=schema)
            seconds.append(time.perf_counter() - start)
            assert all(len(result.token_ids) == args.tokens for result in results)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios[1:])


def stall(llm: megarun.LLM) -> tuple[float, float]:
    """The longest gap in a stream while a large schema compiles, and that wait, in usual gaps."""
    large = {"enum": [f"word {number}" for number in range(50_000)]}
    other = threading.Thread(target=lambda: llm.generate("{", json_schema=large, max_tokens=1))
    times = []
    for _ in llm.stream("Once", max_tokens=1000, ignore_eos=True):
        times.append(time.perf_counter())
        if len(times) == 10:
            other.start()
        elif len(times) > 10 and not other.is_alive():
            break
    gaps = [later - earlier for earlier, later in pairwise(times)]
    usual = statistics.median(gaps[:9])
    return max(gaps[9:]) / usual, sum(gaps[9:]) / usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with megarun.load(args.model, speculate="off") as llm:  # drafts would favour the schema
        ratio = throughput_ratio(llm, args)
        print(f"{ratio:.3f}x the throughput under a schema, at {args.requests} requests")
        longest, whole = stall(llm)
        print(
            f"A large schema took {whole:.0f} steps' time; a stream's longest gap was {longest:.1f}"
        )


if __name__ == "__main__":
    main()
