"""Models whose logits are known by construction."""

from dataclasses import replace
from itertools import pairwise
from unittest import mock

import torch

from megarun.checkpoint.loader import open_checkpoint
from megarun.tensors import in_memory
from support.backends import make_ops
from support.models import ATTENTION, LLAMA, MLP, random_checkpoint, run_on


def tokenizer_of(fixture):
    """A fresh one, which a test may change."""
    return open_checkpoint(fixture.path).tokenizer


def table_model(table, tokenizer=None, backend="cpu", **settings):
    """After token i, the logits are `table[i]`. One row stands for all."""
    table = torch.as_tensor(table, dtype=torch.float32)
    size = table.shape[-1]
    width = -(-size // 16) * 16
    config = replace(LLAMA, layers=LLAMA.layers[:1], vocab_size=size, hidden_size=width)
    checkpoint = random_checkpoint(config, tokenizer, torch.float32)
    output = torch.zeros(size, width)
    output[:, :size] = table.expand(size, size).T / width**0.5
    weights = {
        "embedding.weight": 1000 * torch.eye(size, width),  # large, so that epsilon is nothing
        "layers.0.attention.output.weight": torch.zeros(
            width, ATTENTION.num_heads * ATTENTION.head_size
        ),
        "layers.0.mlp.down.weight": torch.zeros(width, MLP.mlp_size),
        "final_norm.weight": torch.ones(width),
        "output.weight": output,
    }
    replaced = {name: in_memory(values) for name, values in weights.items()}
    checkpoint = replace(checkpoint, weights={**checkpoint.weights, **replaced})
    return run_on(make_ops(backend), checkpoint, **settings)


def reciting_model(tokenizer, token_ids):
    """Follows each of `token_ids`, which all differ, with the next; and anything else with EOS."""
    assert len(set(token_ids)) == len(token_ids)
    table = torch.zeros(tokenizer.vocab_size, tokenizer.vocab_size)
    table[:, tokenizer.eos_id] = 50
    for token_id, following in pairwise(token_ids):
        table[token_id, following] = 100
    return table_model(table, tokenizer)


def loading_gives(llm):
    """A context in which any command runs `llm`, whatever model it names."""
    return mock.patch("megarun.loader.load", return_value=llm)
