import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megarun import OptionError, PromptError
from support.fixtures import LLAMA2
from support.models import random_prompts
from support.scripted import table_model, tokenizer_of

BOS = 418
TEXT = "The baker counts the boats"


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_logprobs_alternatives_and_whole_rows(tiny):
    token_ids = tiny.tokenizer.encode(TEXT)
    rows = tiny.logits(token_ids)[:-1].log_softmax(-1)
    (score,) = tiny.llm.score(TEXT, top_logprobs=3, full_logprobs=True)
    assert (score.token_ids, score.logprobs[0], score.top_logprobs[0]) == (token_ids, None, None)
    assert score.logprobs[1:] == close(tiny.logprobs(token_ids))
    assert score.perplexity == pytest.approx(
        math.exp(-sum(tiny.logprobs(token_ids)) / len(rows)), rel=1e-4
    )
    assert [list(top) for top in score.top_logprobs[1:]] == rows.topk(3).indices.tolist()
    torch.testing.assert_close(torch.from_numpy(score.full_logprobs), rows, atol=1e-4, rtol=0)


@pytest.mark.parametrize("context", ["The baker", "The baker "])
def test_a_continuation_is_scored_as_part_of_the_whole_text(tiny, context):
    whole, start = tiny.tokenizer.encode(TEXT), len(tiny.tokenizer.encode("The baker"))
    (score,) = tiny.llm.score(TEXT.removeprefix(context), context=context)
    assert score.token_ids == whole[start:]
    assert score.log_likelihood == close(sum(tiny.logprobs(whole)[start - 1 :]))


def test_a_cached_prompt_still_gets_every_logprob(tiny):
    (token_ids,) = random_prompts(64)
    for _ in range(2):
        assert tiny.llm.score(token_ids)[0].logprobs[1:] == close(tiny.logprobs(token_ids))


@pytest.mark.parametrize("bos", [[], [BOS]])
@pytest.mark.parametrize(
    ("length", "stride", "start"),
    [(64, 9, 0), (65, 1, 0), (128, 32, 0), (150, 63, 0), (150, 20, 84)],
)
def test_a_long_text_is_scored_in_windows(tiny, length, stride, start, bos):
    token_ids = bos + random_prompts(length - len(bos))[0]
    expected = [None]
    for begin in range(0, length, stride):
        window = bos + token_ids[begin + len(bos) : begin + 64]
        if begin + len(window) > len(expected):
            expected += tiny.logprobs(window)[len(expected) - begin - 1 :]
    context = token_ids[:start] or None
    score, short = tiny.llm.score([token_ids[start:], [1]], context, top_logprobs=1, stride=stride)
    assert (score.token_ids, short.token_ids) == (token_ids[start:], [1])
    assert score.logprobs == close(expected[start:])
    assert len(score.top_logprobs) == length - start


def test_a_long_text_needs_a_stride_that_overlaps(tiny):
    with pytest.raises(PromptError, match="65 tokens, but the context holds 64"):
        tiny.llm.score([1] * 65)
    with pytest.raises(OptionError, match="stride must be an integer from 1 to 63"):
        tiny.llm.score([1] * 65, stride=64)


@pytest.mark.slow
def test_memory_does_not_grow_with_length_times_vocabulary():
    script = Path(__file__).parents[3] / "benchmarks" / "decoding.py"
    command = [sys.executable, script, "memory", "--tokens=4096"]
    megabytes = float(subprocess.check_output(command, text=True).split()[0])
    assert megabytes < 500  # all the logits would be 2,100


def expected_rewards(tiny, token_ids, rows, verdicts=("+", "-")):
    verdict_ids = tiny.tokenizer.convert_tokens_to_ids(list(verdicts))
    return close(tiny.logits(token_ids)[rows][:, verdict_ids].softmax(-1)[:, 0].tolist())


def test_a_marker_is_found_however_it_is_tokenised(tiny):
    text = "one the\ntwo.the\n"
    encoding = tiny.tokenizer(text)
    starts = [encoding.char_to_token(at) for at in (4, 12)]
    assert len({encoding.input_ids[start] for start in starts}) == 2
    rows = [start - 1 for start in starts]
    expected = expected_rewards(tiny, encoding.input_ids, rows, "+-?")
    for prompt in (text, encoding.input_ids):
        assert tiny.llm.step_rewards(prompt, "the", ["+", "-", "?"]) == [expected]


def test_a_prompt_without_a_marker_is_one_step(tiny):
    expected = expected_rewards(tiny, tiny.tokenizer.encode(TEXT), [-1])
    assert tiny.llm.step_rewards([TEXT], marker="ки", reward_tokens=["+", "-"]) == [expected]


def test_rewards_from_ids_alone():
    llm = table_model([[0, 0, math.log(3), 0], [0, 0, 0, math.log(4)], [0] * 4, [0] * 4])
    assert llm.step_rewards([0, 2, 1, 2], marker=2, reward_tokens=[2, 3]) == [close([0.75, 0.2])]


def test_the_space_that_sentencepiece_adds_is_not_the_reward_token():
    tokenizer = tokenizer_of(LLAMA2)
    logits = torch.zeros(tokenizer.vocab_size)
    logits[3 + ord("+")] = math.log(9)  # the byte tokens start at 3
    rewards = table_model(logits, tokenizer).step_rewards("a ки bки", "ки", ["+", "-"])
    assert rewards == [close([0.9, 0.9])]


@pytest.mark.parametrize(
    ("prompt", "marker", "verdicts", "cause"),
    [
        ("on the", "e", ["+", "-"], "merges with the text before it"),
        ([10, 11], 10, ["+", "-"], "starts with the marker"),
        ("a ки", "", ["+", "-"], "marker is empty"),
        ("a ки", 420, ["+", "-"], "marker that is not text must be an integer from 0 to 419"),
        ("a ки", "ки", ["good!", "-"], "'good!' is . tokens"),
        ("a ки", "ки", ["+", "+"], "must differ"),
        ("a ки", "ки", "+-", "a list of two or more"),
        ("a ки", "ки", [1, 420], "token id 420"),
    ],
)
def test_rewards_that_cannot_be_read_are_refused(tiny, prompt, marker, verdicts, cause):
    with pytest.raises((OptionError, PromptError), match=cause):
        tiny.llm.step_rewards(prompt, marker, verdicts)
