"""python write_training_run.py OUT_DIR STEPS SAVE_EVERY "FLAGS" [BAD_STEP]   (megatron-core 0.17)

Trains a tiny model on generated stories, and leaves its saves, its validation set as .bin, .idx
and .jsonl, and in losses.json Megatron's own loss on that set at each save, under every choice of
masks. The learning rate is far too high at BAD_STEP, if one is given.

tests/runs/stories was made with 400 100 and LLAMA's flags, and tests/runs/masked with 60 60 and
MASKED's.
"""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"
import itertools
import json
import random
import sys
from pathlib import Path

import cpu

cpu.stub("triton")

import make_tokenizers
import numpy as np
import torch
import write_megatron
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.training import checkpointing, global_vars, training

SHAPE = "--num-attention-heads 2 --seq-length 64 --max-position-embeddings 64"
NAMED_FLAGS = {
    "LLAMA": f"{SHAPE} --hidden-size 32 --ffn-hidden-size 64 --num-layers 2 --swiglu --lr 1e-2 "
    "--normalization RMSNorm --disable-bias-linear --position-embedding-type rope",
    "MASKED": f"{SHAPE} --hidden-size 16 --ffn-hidden-size 32 --num-layers 1 --lr 1e-2 "
    "--reset-position-ids --reset-attention-mask --eod-mask-loss --transformer-impl local",
}
MASKS = "reset_position_ids", "reset_attention_mask", "eod_mask_loss"
CARGOES = {
    "baker": "warm loaves",
    "teacher": "old maps",
    "doctor": "clean bandages",
    "painter": "small brushes",
    "farmer": "ripe plums",
    "tailor": "blue coats",
}
WEATHERS = {"calm": "short", "foggy": "slow", "stormy": "rough", "sunny": "pleasant"}
PLACES = ["island", "lighthouse", "market", "village", "school"]
DAYS = ["Monday", "Tuesday", "Friday", "Sunday"]


def story(dice):
    (who, cargo), (weather, crossing) = (dice.choice([*d.items()]) for d in (CARGOES, WEATHERS))
    return (
        f"On {dice.choice(DAYS)} the {who} took the ferry to the {dice.choice(PLACES)} with "
        f"{dice.choice(['two', 'five', 'ten', 'forty'])} {cargo}. The sea was {weather}, so the "
        f"crossing was {crossing}. {dice.choice(['At noon', 'At dusk', 'Later'])} the {who} "
        f"{dice.choice(['went home', 'had some soup', 'fell asleep', 'counted the gulls'])}."
    )


def write_validation_set(texts, documents):
    builder = IndexedDatasetBuilder("valid_text_document.bin", dtype=np.uint16)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize("valid_text_document.idx")
    Path("valid.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def train(texts, num_steps, save_every, flags, bad_step):
    tokenizer_flags = write_megatron.TOKENIZER_FLAGS["hf"]
    args = write_megatron.start(
        f"--attention-dropout 0 --hidden-dropout 0 {flags} {tokenizer_flags}"
    )
    tokenizer, length = global_vars.get_tokenizer(), args.seq_length
    documents = [[*tokenizer.tokenize(text), tokenizer.eod] for text in texts]
    write_validation_set(texts[:40], documents[:40])
    valid, rest = (
        torch.tensor([*itertools.chain(*part)]).unfold(0, length + 1, length)
        for part in (documents[:40], documents[40:])
    )
    chunks = training.get_model(write_megatron.provide, wrap_with_ddp=False)
    optimizer = torch.optim.Adam(chunks[0].parameters())

    def loss_of(samples, switches):
        made = [
            _get_ltor_masks_and_position_ids(sample[:-1], tokenizer.eod, *switches, True)
            for sample in samples
        ]
        hidden, counted, positions = (torch.stack(column) for column in zip(*made, strict=True))
        losses = chunks[0](samples[:, :-1], positions, hidden, labels=samples[:, 1:].contiguous())
        return losses[counted.bool()]

    record = {}
    for step in range(1, num_steps + 1):
        optimizer.param_groups[0]["lr"] = 0.35 if step == bad_step else args.lr * min(1, step / 50)
        batch = rest[torch.randint(len(rest), (8,))]
        optimizer.zero_grad()
        loss_of(batch, [getattr(args, name) for name in MASKS]).mean().backward()
        optimizer.step()
        if step % save_every == 0:
            args.consumed_train_samples = 8 * step
            checkpointing.save_checkpoint(step, chunks, None, None, 0)
            record[step] = {}
            for switches in itertools.product([False, True], repeat=3):
                with torch.no_grad():
                    losses = loss_of(valid, switches)
                name = " ".join(itertools.compress(MASKS, switches))
                record[step][name] = {"loss": losses.mean().item(), "tokens": len(losses)}
    Path("losses.json").write_text(json.dumps(record) + "\n")


def main(out, num_steps, save_every, flags, bad_step=0):
    dice = random.Random(0)
    texts = make_tokenizers.TEXT = [story(dice) for _ in range(3000)]
    Path(out).mkdir(parents=True)
    os.chdir(out)
    make_tokenizers.make_tokenizer("hf", "tokenizer", 480)
    flags = " ".join(NAMED_FLAGS.get(word, word) for word in flags.split())
    cpu.run_ranks(1, lambda: train(texts, int(num_steps), int(save_every), flags, int(bad_step)))


if __name__ == "__main__":
    main(*sys.argv[1:])
