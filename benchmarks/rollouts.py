"""What an update and eight adapters cost, each as a ratio to the same run without."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.runner.devices import choose_ops
from megarun.model.decoder import Decoder
from megarun.model.weights import Weights
from megarun.settings import Settings

NUM_ADAPTERS = 8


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
    args = parser.parse_args()
    torch.manual_seed(0)
    settings = {"prefix_cache": False, "speculate": "off", "cache_tokens": 1 << 14}
    plain = megarun.load(args.model, progress=False, **settings)
    path = plain.checkpoint.path
    time_updates(plain, path, args.repeats)

    prompts = torch.randint(plain.vocab_size, (args.requests, args.prompt_tokens)).tolist()
    options = megarun.Options(max_tokens=args.new_tokens, temperature=0, ignore_eos=True)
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
