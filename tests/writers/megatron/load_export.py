"""python load_export.py CASES.json   (megatron-core 0.21)

Starts a fine-tune from each case's `run`, which `megarun export --format megatron` wrote, with
Megatron-LM's own parser and load_checkpoint. `layout` is further flags, for `ranks` ranks. Prints
how far the logits are from those in `expected`. With `save`, it takes a training step and saves."""

import write_modern as modern  # first: it maps torch.cuda to the CPU

# isort: split
import json
import shlex
import sys
from pathlib import Path

import reference
import torch
from megatron.core.enums import ModelType
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.utils import unwrap_model
from megatron.training import checkpointing, training
from safetensors.torch import load_file

TOLERANCE = 2e-4
# Megatron rounds these to bf16 even in an fp32 model, which changes the keys that are selected.
dsa.DSAIndexer._project_indexer_weights = lambda self, x: self.linear_weights_proj(x)[0]


def compare(case, chunks):
    expected = load_file(case["expected"])
    logits = reference.forward(chunks, expected["input_ids"])
    count = case.get("vocab_size") or expected["logits"].shape[-1]  # NeMo's include padding
    gap = float((logits[..., :count] - expected["logits"][..., :count]).abs().max())
    if torch.distributed.get_rank() == 0:
        print(f"{case['run']} {case['layout']}: logits within {gap:.1e}", file=sys.__stderr__)
    assert gap < TOLERANCE


def train_one_step(chunks, ids):
    (model,) = unwrap_model(chunks)
    inputs, labels = ids[:, :-1], ids[:, 1:]
    length = inputs.shape[1]
    positions = torch.arange(length).expand_as(inputs)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    model.parallel_output = True
    losses = []
    for _ in range(2):
        losses.append(model(inputs, positions, mask, labels=labels).mean())
        if len(losses) == 1:
            losses[0].backward()
            torch.optim.SGD(model.parameters(), lr=1e-3).step()
    if torch.distributed.get_rank() == 0:
        print(f"loss {losses[0]:.4f}, then {losses[1]:.4f}", file=sys.__stderr__)
    assert losses[1] < losses[0]
    checkpointing.save_checkpoint(1, chunks, None, None, 0)


def load(case):
    words = shlex.split(Path(case["run"], "megatron_flags.txt").read_text())
    flags = shlex.join(word for word in words if word not in ("--bf16", "--fp16"))
    flags += f" {case['layout']} --seq-length 16 --load {case['run']} --finetune"
    modern.base.start(f"{flags} --save {case.get('save', 'unused')}")
    chunks = training.get_model(modern.provide, ModelType.encoder_or_decoder, wrap_with_ddp=False)
    for parameter in chunks[0].parameters():  # so that one which the save lacks shows
        parameter.data.fill_(torch.nan)
    checkpointing.load_checkpoint(chunks, None, None)
    assert all(parameter.isfinite().all() for parameter in chunks[0].parameters())
    compare(case, chunks)
    if "save" in case:
        train_one_step(chunks, load_file(case["expected"])["input_ids"])


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        modern.cpu.run_ranks(case["ranks"], load, case)
