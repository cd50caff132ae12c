"""Speculation against `speculate="off"`, taking turns in one run.

python benchmarks/speculation.py
python benchmarks/speculation.py --model openai-community/gpt2 --speculate distilbert/distilgpt2
"""

import argparse
import inspect
import statistics
import textwrap
import time
from unittest import mock

import megarun
from megarun import LLM, Options

_CODE = inspect.getsource(textwrap.TextWrapper._handle_long_word)  # type: ignore[attr-defined]
_TOPICS = ("a lighthouse", "the first winter on Mars", "a lost key", "two rival bakers")


def cases(num_tokens: int, repeat: int) -> dict[str, tuple[list[str], Options]]:
    copying = f"# Version {repeat}\n{_CODE}\n# The same code again, unchanged\n{_CODE[:120]}"
    stories = [f"Story {repeat}.{i}, about {_TOPICS[i % 4]}. Once upon a time" for i in range(64)]
    options = Options(max_tokens=num_tokens, ignore_eos=True, seed=repeat)
    return {
        "copying, greedy": ([copying], options.replace(temperature=0)),
        "fresh, sampled": (stories[:1], options),
        "fresh, batch of 64": (stories, options.replace(max_tokens=num_tokens // 8)),
    }


def timed(llm: LLM, prompts: list[str], options: Options) -> tuple[float, list[list[int]]]:
    """The prompt's time counts."""
    start = time.perf_counter()
    results = llm.generate(prompts, options)
    return time.perf_counter() - start, [result.token_ids for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", default="auto")
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    # One engine for both, since two copies of a model differ in speed by where their memory lies.
    with megarun.load(args.model, speculate=args.speculate, prefix_cache=False) as drafting:
        for name in cases(args.tokens, 0):
            ratios, before = [], drafting.stats
            for repeat in range(1 + args.repeats):  # the first warms up
                case = cases(args.tokens, repeat)[name]
                with mock.patch.object(drafting.driver.engine, "speculator", None):
                    off, expected = timed(drafting, *case)
                on, actual = timed(drafting, *case)
                assert actual == expected
                ratios.append(off / on)
            drafted = drafting.stats.num_drafted_tokens - before.num_drafted_tokens
            accepted = drafting.stats.num_accepted_tokens - before.num_accepted_tokens
            ratio = statistics.median(ratios[1:])
            print(f"{name:20} {ratio:.2f}x; {accepted} of {drafted} drafts accepted")


if __name__ == "__main__":
    main()
