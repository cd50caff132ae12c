"""Trained models from the hub, against transformers."""

import pytest
import torch
import transformers

import megarun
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
