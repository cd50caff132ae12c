"""A model's perplexity under each way of rounding, on passages of Python's language reference."""

import argparse
import math
import platform
import statistics
from dataclasses import replace
from pydoc_data.topics import topics

import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.runner.builder import build_engine
from megarun.ops import formats
from megarun.settings import Settings
from megarun.tensors import in_memory

ROUNDINGS = [
    "quantize=int8",
    "quantize=int8,arithmetic=int8",
    "quantize=int4",
    "quantize=int4,arithmetic=int8",
    "Q4_0",
    "arithmetic=bfloat16",
    "cache_dtype=bfloat16",
    "cache_dtype=fp8",
    "fp8=rowwise",
    "fp8=tensorwise",
    "fp8=mxfp8",
]


def as_q4_0(name, weight):
    """llama.cpp's rounding, with the vocabulary in 8 bits, as it and megarun both keep it."""
    if len(weight.shape) == 1:
        return weight
    if not name.startswith("layers."):
        return in_memory(formats.rounded(weight.read(), 8))
    blocks = weight.read().float().reshape(-1, 32)
    steps = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = torch.floor((blocks / steps).nan_to_num(0) + 8.5).clamp(max=15) - 8
    return in_memory((codes * steps.half()).view(weight.shape))


def load(model, rounding):
    if rounding != "Q4_0":
        settings = rounding.split(",") if rounding else []
        return megarun.load(model, **dict(setting.split("=") for setting in settings))
    saved = open_checkpoint(model)
    rounded = replace(saved, weights={name: as_q4_0(name, w) for name, w in saved.weights.items()})
    return megarun.LLM(rounded, build_engine(rounded, Settings()))


def perplexity(llm, num_passages, length):
    ids = llm.tokenizer.encode("\n".join(topics[name] for name in sorted(topics)))
    stride = len(ids) // num_passages
    passages = [ids[index * stride :][:length] for index in range(num_passages)]
    logprobs = [value for score in llm.score(passages) for value in score.logprobs[1:]]
    return math.exp(-statistics.fmean(logprobs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounding", action="append", help="such as quantize=int8; default: all")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a passage")
    args = parser.parse_args()
    print(f"{args.passages} x {args.length} tokens, from Python {platform.python_version()}")
    unrounded = None
    for rounding in (None, *(args.rounding or ROUNDINGS)):
        with load(args.model, rounding) as llm:
            value = perplexity(llm, args.passages, args.length)
        unrounded = unrounded or value
        print(f"{rounding or 'none':30} {value:8.3f} {value / unrounded - 1:+7.2%}", flush=True)


if __name__ == "__main__":
    main()
