"""Real saves, against what their own writer computed."""

import pytest
import torch

import megarun
from support.fixtures import ALL_FIXTURES


@pytest.fixture(scope="module", params=ALL_FIXTURES, ids=lambda fixture: fixture.name)
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def llm(fixture):
    with megarun.load(fixture.path, dtype="float32") as llm:
        yield llm


def test_logits(fixture, llm):
    actual = torch.stack([llm.logits(ids) for ids in fixture.expected["input_ids"]])
    torch.testing.assert_close(actual, fixture.expected["logits"], atol=2e-4, rtol=0)


def test_greedy_tokens(fixture, llm):
    prompts, greedy = fixture.expected["input_ids"][:, :8], fixture.expected["greedy"]
    results = llm.generate(prompts, temperature=0, max_tokens=greedy.shape[1], ignore_eos=True)
    assert [result.token_ids for result in results] == greedy.tolist()


def test_token_ids(fixture, llm):
    about = fixture.about["tokenizer"]
    (result,) = llm.generate(about["sample"], max_tokens=0)
    assert result.prompt_token_ids == about["sample_ids"]
    assert llm.tokenizer.decode(about["sample_ids"], skip_special_tokens=True) == about["sample"]
    assert about["eod"] in llm.tokenizer.end_ids
