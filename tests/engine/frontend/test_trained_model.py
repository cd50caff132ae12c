"""SmolLM2, against transformers."""

import math

import pytest
import torch

pytestmark = pytest.mark.slow


def test_beams_for_several_prompts_at_once(smollm2):
    prompts = ["The capital of France is", "Once upon a time, there"]
    results = smollm2.llm.generate(prompts, num_beams=4, n=4, max_tokens=10)
    for prompt, result in zip(prompts, results, strict=True):
        inputs = smollm2.tokenizer(prompt, return_tensors="pt")
        expected = smollm2.reference.generate(
            **inputs,
            num_beams=4,
            num_return_sequences=4,
            max_new_tokens=10,
            return_dict_in_generate=True,
            output_scores=True,
        )
        assert {choice.finish_reason for choice in result.choices} == {"length"}
        found = [result.prompt_token_ids + choice.token_ids for choice in result.choices]
        assert found == expected.sequences.tolist()
        scores = [choice.score for choice in result.choices]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


def test_perplexity(smollm2):
    text = "Beam search keeps the likeliest few continuations, and drops the rest. Ünïcode too 🌤"
    token_ids = smollm2.tokenizer(text, return_tensors="pt").input_ids
    loss = smollm2.reference(token_ids, labels=token_ids).loss.item()
    assert smollm2.llm.score(text)[0].perplexity == pytest.approx(math.exp(loss), rel=1e-3)


@pytest.mark.parametrize("marker", ["ки", "<|im_end|>", "STEP"])
def test_step_rewards_with_and_without_a_space_before_the_marker(smollm2, marker):
    text = f"Step 1: 2 + 2 = 4 {marker}\nStep 2: 4 x 3 = 13.{marker}"
    encoding = smollm2.tokenizer(text)
    starts = [encoding.char_to_token(at) for at in (text.index(marker), text.rindex(marker))]
    verdicts = smollm2.tokenizer.convert_tokens_to_ids(["+", "-"])
    logits = smollm2.logits(encoding.input_ids)[torch.tensor(starts) - 1][:, verdicts]
    (rewards,) = smollm2.llm.step_rewards([text], marker=marker, reward_tokens=["+", "-"])
    assert rewards == pytest.approx(logits.softmax(-1)[:, 0].tolist(), abs=1e-3)


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Be <brief> & kind."}]])
def test_chat_gives_the_same_ids(smollm2, opening):
    conversation = [
        *opening,
        {"role": "user", "content": " Hi 🌤\n"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "What is 2 + 2?"},
    ]
    expected = smollm2.tokenizer.apply_chat_template(conversation, add_generation_prompt=True)
    (result,) = smollm2.llm.chat(conversation, max_tokens=0)
    assert result.prompt_token_ids == expected["input_ids"]
