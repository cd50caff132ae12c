"""A model's perplexity under each FP8 recipe, on passages of Python's language reference."""

import argparse
import math
import platform
import statistics
from pydoc_data.topics import topics

import megarun
from megarun.settings import FP8_RECIPES


def perplexity(model, recipe, num_passages, length):
    with megarun.load(model, fp8=recipe) as llm:
        ids = llm.tokenizer.encode("\n".join(topics[name] for name in sorted(topics)))
        stride = len(ids) // num_passages
        passages = [ids[index * stride :][:length] for index in range(num_passages)]
        logprobs = [value for score in llm.score(passages) for value in score.logprobs[1:]]
    return math.exp(-statistics.fmean(logprobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    args = parser.parse_args()
    print(f"{args.passages} x {args.length} tokens, from Python {platform.python_version()}")
    unquantised = None
    for recipe in (None, *FP8_RECIPES):
        value = perplexity(args.model, recipe, args.passages, args.length)
        unquantised = unquantised or value
        print(f"{recipe or 'none':11} {value:8.3f} {value / unquantised - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
