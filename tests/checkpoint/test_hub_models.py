"""Trained models from the hub, against transformers."""

import pytest
import torch
import transformers

import megarun
from megarun.loader import load_isolated
from support.fixtures import GPT2, SMOLLM2

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Über den Wolken 🌤 muss"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM2, GPT2])
def test_greedy_text_is_that_of_transformers(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with megarun.load(model, dtype="float32") as llm:
        results = llm.generate(PROMPTS, temperature=0, max_tokens=24)
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        (ids,) = reference.generate(**inputs, do_sample=False, max_new_tokens=24).tolist()
        assert result.prompt_token_ids + result.token_ids == ids
        assert prompt + result.text == tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.slow
def test_an_engine_in_another_process_opens_a_hub_id_too():
    """As every server's does, and every rank."""
    with load_isolated(SMOLLM2) as isolated, megarun.load(SMOLLM2) as llm:
        assert isolated.score(PROMPTS) == llm.score(PROMPTS)
