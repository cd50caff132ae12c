"""What an update, log-probs, a head and eight adapters cost, as ratios to a run without."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.runner.devices import choose_ops
from megarun.model.decoder import Decoder
from megarun.model.weights import Weights
from megarun.settings import Settings

NUM_ADAPTERS = 8
PARTS = ("updates", "logprobs", "pooling", "adapters")


def seconds(work):
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(works, repeats):
    """In turn, so that a busy moment slows them alike. The first round only warms up."""
    rounds = [[seconds(work) for work in works.values()] for _ in range(repeats + 1)][1:]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(works, medians, strict=True):
        print(f"{name:44} {median:7.3f} s {median / medians[0]:5.2f}x", flush=True)


def time_updates(llm, path, repeats):
    def read_and_pack():
        checkpoint = open_checkpoint(path, tokenizer="<no tokenizer>")
        ops = choose_ops(Settings(), checkpoint.dtype)
        Decoder(checkpoint.config, Weights(checkpoint.config, checkpoint.weights, ops, None))

    state = {n: t.clone() for f in path.glob("*.safetensors") for n, t in load_file(f).items()}
    works = {
        "reading and packing": read_and_pack,
        "update from the path": lambda: llm.update(path),
        "update from a mapping": lambda: llm.update(state),
        "update from a stream": lambda: llm.update(iter(state.items())),
    }
    compare(works, repeats)


def time_logprobs(llm, prompts, options, repeats):
    kinds = {"no log-probs": None, "logprobs=0": 0, "logprobs=20": 20}
    sampled = options.replace(temperature=1, seed=0)
    generate = partial(llm.generate, prompts, sampled)
    compare({name: partial(generate, logprobs=count) for name, count in kinds.items()}, repeats)


def time_pooling(llm, path, settings, repeats):
    """Of mixed lengths, which transformers takes sorted, in padded batches of four."""
    lengths = sorted(torch.randint(16, 160, (8,)).tolist())
    prompts = [torch.randint(3, llm.vocab_size, (length,)).tolist() for length in lengths]
    model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1, pad_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        classifier = megarun.load(folder, progress=False, **settings)
    model.float()  # which is faster than bfloat16 on most CPUs

    @torch.inference_mode()
    def in_transformers():
        for start in range(0, len(prompts), 4):
            ids = pad_sequence(list(map(torch.tensor, prompts[start : start + 4])), True)
            model(ids, attention_mask=ids != 0, use_cache=False)

    works = {
        "reading prompts": partial(llm.generate, prompts, max_tokens=1),
        "embed": partial(llm.embed, prompts),
        "classify": partial(classifier.classify, prompts),
        "classify in transformers": in_transformers,
    }
    compare(works, repeats)


def write_adapters(path, folder, rank, modules):
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(path), config)
    for index in range(NUM_ADAPTERS):
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data.normal_(0, 0.01)
        model.save_pretrained(folder / str(index))
    return {str(index): folder / str(index) for index in range(NUM_ADAPTERS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    torch.manual_seed(0)
    settings = {"prefix_cache": False, "speculate": "off", "cache_tokens": 1 << 14}
    plain = megarun.load(args.model, progress=False, **settings)
    path = plain.checkpoint.path
    prompts = torch.randint(plain.vocab_size, (args.requests, args.prompt_tokens)).tolist()
    options = megarun.Options(max_tokens=args.new_tokens, temperature=0, ignore_eos=True)
    if "updates" in args.only:
        time_updates(plain, path, args.repeats)
    if "logprobs" in args.only:
        time_logprobs(plain, prompts, options, args.repeats)
    if "pooling" in args.only:
        time_pooling(plain, path, settings, args.repeats)
    if "adapters" not in args.only:
        return
    each = [options.replace(adapter=str(index % NUM_ADAPTERS)) for index in range(args.requests)]
    works = {"no adapters": lambda: plain.generate(prompts, options)}
    for rank, modules in ((8, ["q_proj", "v_proj"]), (16, "all-linear")):
        with tempfile.TemporaryDirectory() as folder:
            adapters = write_adapters(path, Path(folder), rank, modules)
            llm = megarun.load(path, adapters=adapters, progress=False, **settings)
        name = f"{NUM_ADAPTERS} of rank {rank} on {modules}"
        works[name] = lambda llm=llm: llm.generate(prompts, each)
    compare(works, args.repeats)


if __name__ == "__main__":
    main()
