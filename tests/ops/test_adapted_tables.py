"""LoRA's term joins a matmul, so an adapter of a table that is only looked up must be merged."""

import pytest
import torch

import megarun
from support import twins
from support.trainers import PROMPT, SMALL, saved, with_lora


def test_an_adapter_of_the_ngram_table_can_only_be_merged(tmp_path):
    model = twins.build("qwen4_exp_text")
    base = saved(model, tmp_path / "base")
    adapted = with_lora(model, target_modules=["ngram_embedding"])
    expected = twins.logits_in_transformers(adapted, torch.tensor(PROMPT))
    adapter = saved(adapted, tmp_path / "adapter")

    with megarun.load(adapter, base=base, dtype="float32", **SMALL) as llm:
        torch.testing.assert_close(llm.logits(PROMPT), expected, atol=1e-4, rtol=0)
    with pytest.raises(megarun.CheckpointError, match=r"ngram\.table\.weight.*load it alone"):
        megarun.load(base, adapters={"one": adapter}, **SMALL)
