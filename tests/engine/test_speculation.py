"""Drafts change no bit of an answer, on real kernels."""

import random
from dataclasses import replace

import pytest

import megarun
from megarun import OptionError, Options
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.scheduler.speculation import Proposal, Proposer, Speculator
from megarun.loader import load_isolated
from support import backends
from support.fixtures import LLAMA2, LLAMA3, MODERN
from support.forward import logits_by_depth
from support.models import ARCHITECTURES, LONG_ROPE, random_checkpoint, random_prompts, run_on

WITH_MTP = [fixture for fixture in MODERN if "mtp" in fixture.name]
MODELS = {name: ARCHITECTURES[name] for name in ("llama", "windows", "latent-experts", "hybrid")}
OPTIONS = [
    Options(temperature=0, logprobs=2, max_tokens=50),
    Options(seed=1, top_p=0.9, top_p_decay=0.98, n=2, logprobs=0, max_tokens=50),
    Options(seed=2, repetition_penalty=1.3, frequency_penalty=0.2, max_tokens=50),
    Options(seed=3, min_tokens=20, stop_token_ids=range(0, 100, 9), max_tokens=50),
    Options(num_beams=2, max_tokens=8),
]


class Told(Proposer):
    """Knows the answers, and gives each token rightly with some chance."""

    def __init__(self, results, chance):
        super().__init__()
        self.answers = {tuple(result.prompt_token_ids): result.choices for result in results}
        self.chance, self.rng = chance, random.Random(0)

    def propose(self, wanted):
        found = {}
        for sequence, count in wanted.items():
            answer = self.answers[tuple(sequence.request.prompt)][sequence.choice].token_ids
            rest = answer[len(sequence.token_ids) - len(sequence.request.prompt) :][:count]
            blurred = (t if self.rng.random() < self.chance else (t + 1) % 100 for t in rest)
            found[sequence] = Proposal(tuple(blurred), 16)
        return found


def choices_of(results):
    return [result.choices for result in results]


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends.BIT_EXACT)
@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_right_wrong_and_random_drafts(config, backend):
    checkpoint, prompts = random_checkpoint(config), random_prompts(1, 100, 31, 60, 7)
    plain = run_on(backends.make_ops(backend), checkpoint, speculate="off")
    expected = plain.generate(prompts, OPTIONS)
    for chance, cache_tokens in [(1, 4096), (0, 4096), (0.7, 256)]:
        llm = run_on(backends.make_ops(backend), checkpoint, cache_tokens=cache_tokens)
        llm.driver.engine.speculator = Speculator(Told(expected, chance), 0.02, is_named=True)
        assert choices_of(llm.generate(prompts, OPTIONS)) == choices_of(expected)
        assert llm.stats.num_drafted_tokens > 100
        share = llm.stats.num_accepted_tokens / llm.stats.num_drafted_tokens
        assert share == pytest.approx(chance, abs=0.45 * (0 < chance < 1))


@pytest.mark.slow
@pytest.mark.parametrize("fixture", [LLAMA3, WITH_MTP[1]], ids=lambda fixture: fixture.name)
def test_a_model_drafts_for_itself_with_the_same_noise(fixture):
    options = Options(seed=1, max_tokens=80, ignore_eos=True, logprobs=1, presence_penalty=0.5)
    with megarun.load(fixture.path, speculate="off") as llm:
        expected = llm.generate([[5, 6, 7], [9] * 40], options)
    with megarun.load(fixture.path, speculate=fixture.path) as llm:
        assert llm.generate([[5, 6, 7], [9] * 40], options) == expected
        assert llm.stats.num_accepted_tokens == llm.stats.num_drafted_tokens > 80
        llm.sleep()
        llm.wake()
        assert llm.generate([[5, 6, 7], [9] * 40], options) == expected


@pytest.mark.slow
@pytest.mark.parametrize("fixture", WITH_MTP, ids=lambda fixture: fixture.name)
def test_the_saves_own_layers_guess_as_in_a_whole_pass(fixture):
    checkpoint, ops = open_checkpoint(fixture.path), backends.make_ops("cpu")
    prompt, options = list(range(3, 40)), Options(temperature=0, max_tokens=40, ignore_eos=True)
    (expected,) = run_on(ops, checkpoint, speculate="off").generate(prompt, options)
    llm, proposal = run_on(ops, checkpoint, speculate="mtp", max_step_tokens=16), []
    observe = (speculator := llm.driver.engine.speculator).observe
    speculator.observe = lambda s, sampled_token: (
        proposal.append(sampled_token.proposal),
        observe(s, sampled_token),
    )
    assert llm.generate(prompt, options) == [expected]
    assert llm.stats.num_drafted_tokens > 10
    whole = logits_by_depth(ops, checkpoint, prompt + expected.token_ids)[1]
    assert [first for first, *_ in proposal] == whole[len(prompt) - 1 :].argmax(dim=1).tolist()


@pytest.mark.slow
def test_a_later_depth_reads_the_guess_of_the_one_before():
    checkpoint, ops = open_checkpoint(WITH_MTP[0].path), backends.make_ops("cpu")
    first = {name: w for name, w in checkpoint.mtp_weights.items() if ".0." in name[:13]}
    second = {name.replace(".0.", ".1.", 1): weight for name, weight in first.items()}
    config = replace(checkpoint.config, mtp_layers=checkpoint.config.mtp_layers[:1] * 2)
    checkpoint = replace(checkpoint, config=config, mtp_weights=first | second)
    llm, samples, prompt = run_on(ops, checkpoint, speculate="mtp"), [], list(range(3, 40))
    llm.driver.engine.speculator.observe = lambda _, sampled_token: samples.append(sampled_token)
    llm.generate(prompt, temperature=0, max_tokens=3)
    ids = [*prompt, samples[0].token_id, samples[0].proposal[0]]
    assert samples[0].proposal[1] == logits_by_depth(ops, checkpoint, ids)[2][-1].argmax()


@pytest.mark.slow
def test_stop_strings_streams_and_constraints():
    pattern = Options(temperature=0, regex="(ab c){30}", max_tokens=125, logprobs=0)
    with megarun.load(LLAMA3.path, speculate="off") as llm:
        (whole,) = llm.generate("a", pattern)
        stopping = pattern.replace(stop="ab c" * 9 + "a")
        (stopped,) = llm.generate("a", stopping)
    with megarun.load(LLAMA3.path) as llm:
        assert llm.generate("a", pattern) == [whole]
        assert (whole.text, whole.finish_reason) == ("ab c" * 30, "stop")
        assert llm.stats.num_accepted_tokens > len(whole.token_ids) / 2
        assert llm.generate("a", stopping) == [stopped]
        assert [
            t for delta in llm.stream("a", stopping) for t in delta.token_ids
        ] == stopped.token_ids


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculate": "mtp"}, "no multi-token prediction layers"),
        ({"speculate": LLAMA2.path}, "another vocabulary"),
        ({"speculate": "./ngrams"}, "is not auto, off, ngram, mtp or a draft model"),
        ({"speculate": "ngram", "fp8": "tensorwise"}, "takes a scale from the batch"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(OptionError, match=message):
        megarun.load(LLAMA3.path, **settings)


@pytest.mark.slow
def test_auto_stays_off_where_a_scale_comes_from_the_batch():
    llm = run_on(backends.make_ops("cpu"), random_checkpoint(), fp8="tensorwise")
    llm.generate([1] * 30, logit_bias={1: 100}, max_tokens=20)
    assert llm.stats.num_drafted_tokens == 0


@pytest.mark.slow
def test_a_draft_model_runs_in_a_rank_of_its_own_process():
    options = Options(temperature=0, max_tokens=20, ignore_eos=True)
    with megarun.load(LLAMA3.path, speculate="off") as llm:
        expected = llm.generate([5, 6, 7], options)
    with load_isolated(LLAMA3.path, speculate=LLAMA3.path) as llm:
        assert llm.generate([5, 6, 7], options) == expected
        assert llm.stats.num_accepted_tokens > 0


def test_a_draft_model_takes_longropes_long_factors(monkeypatch):
    checkpoint = random_checkpoint(LONG_ROPE)
    monkeypatch.setattr(
        "megarun.engine.runner.builder.open_checkpoint", lambda *_, **__: checkpoint
    )
    llm = run_on(backends.make_ops("cpu"), checkpoint, speculate="itself")
    llm.generate(random_prompts(45, 70), temperature=0, max_tokens=60, ignore_eos=True)
    assert llm.stats.num_accepted_tokens == llm.stats.num_drafted_tokens > 60
