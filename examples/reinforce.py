"""REINFORCE on a tiny model: megarun samples, PyTorch trains, and the new weights go in place.

The reward is the share of an answer's tokens whose id is a multiple of four.
"""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import megarun

PROMPT, NUM_ANSWERS, ANSWER_LENGTH = [1, 2, 3], 32, 8


def train(num_steps=20):
    """Yields each step's mean reward, and the largest gap between the two sides' log-probs."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_attention_heads=4, **sizes))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        llm = megarun.load(folder, max_length=64, progress=False)

    with llm:
        for step in range(num_steps):
            (result,) = llm.generate(
                PROMPT,
                n=NUM_ANSWERS,
                max_tokens=ANSWER_LENGTH,
                ignore_eos=True,
                sampled_logprobs=True,
                seed=step,
            )
            answers = torch.tensor([choice.token_ids for choice in result.choices])
            sampled = torch.tensor([choice.logprobs for choice in result.choices])
            rewards = (answers % 4 == 0).float().mean(dim=1)

            llm.sleep()  # the trainer needs the cache's memory
            tokens = torch.cat([torch.tensor(PROMPT).expand(NUM_ANSWERS, -1), answers], dim=1)
            logits = policy(tokens).logits[:, len(PROMPT) - 1 : -1]
            logprobs = logits.log_softmax(dim=2).gather(2, answers[..., None])[..., 0]
            loss = -((rewards - rewards.mean()) * logprobs.sum(dim=1)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            llm.update(policy.state_dict(), version=f"step_{step + 1}")
            llm.wake()
            yield rewards.mean().item(), (logprobs - sampled).abs().max().item()


if __name__ == "__main__":
    for number, (reward, gap) in enumerate(train()):
        print(f"step {number:2}  reward {reward:.2f}  log-probs within {gap:.1e}")
