"""Real saves, against what their own writer computed."""

import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from support.fixtures import ALL_FIXTURES


@pytest.fixture(scope="module", params=ALL_FIXTURES, ids=lambda fixture: fixture.name)
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def llm(fixture):
    with megarun.load(fixture.path, dtype="float32") as llm:
        yield llm


def test_every_fixture_is_here():
    assert len(ALL_FIXTURES) == 26


def test_it_opens_without_a_warning(fixture, caplog):
    open_checkpoint(fixture.path)
    assert not caplog.messages


def test_logits(fixture, llm):
    actual = torch.stack([llm.logits(ids) for ids in fixture.expected["input_ids"]])
    num_tokens = fixture.about["tokenizer"].get("vocab_size") or fixture.about["vocab_size"]
    expected = fixture.expected["logits"][..., :num_tokens]  # NeMo's have the padding columns
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def test_greedy_tokens(fixture, llm):
    prompts, greedy = fixture.expected["input_ids"][:, :8], fixture.expected["greedy"]
    results = llm.generate(prompts, temperature=0, max_tokens=greedy.shape[1], ignore_eos=True)
    assert [result.token_ids for result in results] == greedy.tolist()


def test_token_ids(fixture, llm):
    about = fixture.about["tokenizer"]
    for sample in about.get("samples") or [{"text": about["sample"], "ids": about["sample_ids"]}]:
        (result,) = llm.generate(sample["text"], max_tokens=0)
        assert result.prompt_token_ids == sample["ids"]
        decoded = llm.tokenizer.decode(sample["ids"], skip_special_tokens=True)
        assert decoded == sample.get("decoded", sample["text"])
    assert about.get("eod", about.get("eos_id")) in llm.tokenizer.end_ids
