import shutil
from typing import Any, NamedTuple

import pytest
import torch

import megarun
from support.fixtures import LLAMA3, SMOLLM2


class Pair(NamedTuple):
    """One model, in megarun and in transformers."""

    llm: Any
    reference: Any
    tokenizer: Any

    def logits(self, token_ids):
        with torch.no_grad():
            return self.reference(torch.tensor([token_ids])).logits[0, :, : self.llm.vocab_size]

    def logprobs(self, token_ids):
        """Of each token but the first."""
        rows = self.logits(token_ids)[:-1].log_softmax(-1)
        return rows.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0].tolist()


def load_pair(model):
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with megarun.load(model, dtype="float32", cache_tokens=4096) as llm:
        yield Pair(llm, reference, transformers.AutoTokenizer.from_pretrained(model))


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """420 tokens in 448 rows, where a padding row always scores highest, and 64 positions."""
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=448,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        bos_token_id=418,
        eos_token_id=419,
    )
    model, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("tiny")
    model.lm_head.weight.data[420:] *= 100
    model.lm_head.weight.data[434:] = -model.lm_head.weight.data[420:434]
    model.save_pretrained(folder)
    shutil.copytree(LLAMA3.folder / "tokenizer", folder, dirs_exist_ok=True)
    yield from load_pair(folder)


@pytest.fixture(scope="package")
def smollm2():
    yield from load_pair(SMOLLM2)
