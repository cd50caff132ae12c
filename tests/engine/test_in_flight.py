"""Pauses, aborts, new weights and new adapters, under requests that are running."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import megarun
from megarun import EngineError, OptionError, Options
from megarun.engine.scheduler.messages import Abort, Hold, LogprobsSpec, Renew
from megarun.engine.scheduler.scheduler import Policy
from support import hashing
from support.processes import wait_until
from support.trainers import PROMPT, SMALL, answer, saved, trained, with_lora

LONG = Options(max_tokens=24, seed=3, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def models():
    return {str(seed): trained("llama-3", seed) for seed in range(3)}


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    return saved(models["0"], tmp_path_factory.mktemp("run") / "0")


@pytest.fixture
def llm(folder):
    with megarun.load(folder, **SMALL, speculate="off") as llm:
        yield llm


def begin(llm, options=LONG, prompt=PROMPT, num_steps=5):
    task = llm.frontend.generate(prompt, options)
    llm.driver.submit(task)
    for _ in range(num_steps):
        llm.driver.step()
    return task


def finish(llm, task):
    while not task.is_done:
        llm.driver.step()
    return task.result()


def spans(choice):
    ends = [start for start, _ in choice.versions[1:]] + [len(choice.token_ids)]
    return [(name, slice(at, end)) for (at, name), end in zip(choice.versions, ends, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {"speculate": "off", "cache_tokens": 512},
        {"speculate": "ngram"},
        pytest.param({"pp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_token_is_its_own_versions(settings, models, folder):
    rng, tasks = random.Random(0), []
    with megarun.load(folder, **SMALL | settings) as llm:
        for _ in range(24):
            options = LONG.replace(
                seed=rng.getrandbits(32),
                n=rng.choice([1, 3]),
                logprobs=rng.choice([None, 0]),
                temperature=rng.choice([0, 1]),
            )
            tasks.append(begin(llm, options, PROMPT[: rng.randint(1, 36)], rng.randrange(5)))
            name = rng.choice(list(models))
            if rng.random() < 0.5:
                llm.update(models[name].state_dict(), name, in_flight="continue")
        results = [finish(llm, task) for task in tasks]
        assert sum(len(c.versions) > 1 for result in results for c in result.choices) > 10

        for name, model in models.items():
            llm.update(model.state_dict(), name)
            for task, result in zip(tasks, results, strict=True):
                prompt = result.prompt_token_ids
                for choice in result.choices:
                    assert len(choice.token_ids) == LONG.max_tokens and choice.versions[0][0] == 0
                    with torch.no_grad():
                        logits = model(torch.tensor([prompt + choice.token_ids])).logits[0]
                    table = logits[len(prompt) - 1 : -1].log_softmax(-1)
                    expected = table[range(len(table)), choice.token_ids]
                    own = llm.score(choice.token_ids, context=prompt)[0].logprobs
                    for span in (span for version, span in spans(choice) if version == name):
                        if task.options.is_greedy:
                            assert (table[span].amax(-1) - expected[span]).max() < 1e-4
                        if choice.logprobs:
                            assert choice.logprobs[span] == own[span]
                            assert own[span] == pytest.approx(expected[span].tolist(), abs=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_commands_between_any_two_steps_lose_no_token(seed):
    """With windows, recurrent states, a steady batch and steps in flight."""

    def run(is_disturbed):
        rng, noise = random.Random(seed), random.Random(-seed)
        groups = hashing.cache_groups(40, rng.choice([0, 6]), num_states=rng.choice([0, 24]))
        depth = rng.choice([1, 2])
        policy = Policy(6, 16, run_ahead=depth == 2, min_steady_batch=rng.choice([1, None]))
        loop, answers = hashing.make_loop(groups, policy, depth), hashing.Answers()
        for number in range(8):
            options = rng.choice([Options(), Options(n=2), Options(num_beams=2)])
            report = rng.choice([None, LogprobsSpec()])
            prompt = [rng.randrange(6) for _ in range(rng.randint(1, 20))]
            loop.submit(hashing.request_of(number, prompt, options, 14, number, report=report))
        for step in range(30 * is_disturbed):
            answers.step(loop)
            if noise.random() < 0.3:
                loop.control(Hold(True, salt=b"%d" % step))
                loop.control(Renew("same", keeps_cache=noise.random() < 0.3))
                loop.control(Hold(False))
            if step == 10:
                loop.control(Abort([0]))
        return answers.drain(loop)

    calm, disturbed = run(False), run(True)
    for choice, (token_ids, _, _, ending) in disturbed.pop(0).items():
        assert ending in (["abort"], ["length"]) and len(token_ids) <= len(calm[0][choice][0])
    del calm[0]
    assert disturbed == calm


def test_a_steady_batch_reports_each_kind_of_logprob_as_the_scheduler_does(llm, monkeypatch):
    kinds = [{}, {"logprobs": None}, {"sampled_logprobs": True}, {"temperature": 0}]
    options = [LONG.replace(**{"temperature": 0.5, "seed": i} | kinds[i % 4]) for i in range(12)]
    alone = [llm.generate(PROMPT, each)[0] for each in options]
    runner, sizes = llm.driver.engine.executor, []
    launch = runner.launch
    monkeypatch.setattr(
        runner, "launch", lambda plan: sizes.append(plan.num_decodes) or launch(plan)
    )
    assert llm.generate([PROMPT] * 12, options) == alone and max(sizes) == 12


def test_a_pause_holds_threads_and_streams_until_it_ends(llm):
    (expected,) = llm.generate(PROMPT, LONG)
    stream = llm.stream(PROMPT, LONG)
    deltas = [next(stream) for _ in range(3)]
    llm.pause()
    num_steps = llm.stats.num_steps
    with ThreadPoolExecutor() as threads:
        rest, later = threads.submit(list, stream), threads.submit(llm.generate, PROMPT, LONG)
        waited = threads.submit(asyncio.run, llm.agenerate(PROMPT, LONG))
        wait_until(lambda: llm.stats.num_waiting == 2)
        time.sleep(0.1)
        has_stood_still = llm.stats.num_steps == num_steps
        llm.resume()
    assert has_stood_still and later.result() == waited.result() == [expected]
    assert [i for delta in deltas + rest.result() for i in delta.token_ids] == expected.token_ids


def test_cancelling_an_async_call_during_an_update_does_not_freeze_its_loop(llm):
    async def cancel_while_held():
        call = asyncio.ensure_future(llm.agenerate(PROMPT, LONG))
        while not llm.stats.num_waiting:
            await asyncio.sleep(0.01)
        held = threads.submit(hold_driver)
        await asyncio.to_thread(is_held.wait)
        call.cancel()
        await asyncio.wait([call])
        may_go_on.set()
        return held

    def hold_driver():
        with llm.driver.exclusive():
            is_held.set()
            return may_go_on.wait(10)

    is_held, may_go_on = threading.Event(), threading.Event()
    llm.pause()
    with ThreadPoolExecutor() as threads:
        assert asyncio.run(cancel_while_held()).result()
    wait_until(lambda: not llm.stats.num_waiting)


def test_paused_requests_outlast_sleep_and_an_update(llm, models):
    task = begin(llm)
    llm.pause()
    llm.sleep(weights=True)
    llm.update(models["1"].state_dict(), "1")
    llm.resume()
    llm.driver.step()  # asleep, so it has no cache to run on
    llm.wake()
    result = finish(llm, task)
    assert result.choices[0].versions == [(0, "0"), (5, "1")]
    assert result.to_json()["versions"] == [[0, "0"], [5, "1"]]
    assert result.logprobs[5:] == llm.score(result.token_ids, context=PROMPT)[0].logprobs[5:]


def test_a_kept_cache_is_not_recomputed_or_shared(llm, models):
    task = begin(llm)
    llm.update(models["1"].state_dict(), "1", in_flight="continue", keep_cache=True)
    result = finish(llm, task)
    assert result.choices[0].versions == [(0, "0"), (5, "1")]
    assert llm.generate(PROMPT, max_tokens=1)[0].num_cached_tokens == 0
    assert result.logprobs[5:] != llm.score(result.token_ids, context=PROMPT)[0].logprobs[5:]


def test_a_search_and_a_half_read_prompt_begin_again(folder, models):
    kinds = Options(num_beams=3, max_tokens=8), LONG.replace(prompt_logprobs=1)
    with megarun.load(folder, **SMALL, max_step_tokens=16) as llm:
        for name, options, num_steps in zip("12", kinds, (5, 1), strict=True):
            task = begin(llm, options, num_steps=num_steps)
            llm.update(models[name].state_dict(), name, in_flight="continue")
            assert [finish(llm, task)] == llm.generate(PROMPT, options)
            assert task.result().choices[0].versions == [(0, name)]


def test_a_refused_update_changes_nothing_and_a_broken_one_fails_requests(llm, models):
    task, tensors = begin(llm), list(models["1"].state_dict().items())
    with pytest.raises(megarun.CheckpointError):
        llm.update(tensors[:3], in_flight="continue")
    with pytest.raises(OptionError, match="in_flight"):
        llm.update(tensors, in_flight="now")
    assert [finish(llm, task)] == llm.generate(PROMPT, LONG)
    task = begin(llm)
    with pytest.raises(megarun.CheckpointError):
        llm.update(iter(tensors[:3]), in_flight="continue")
    with pytest.raises(EngineError, match="broke off"):
        task.result()


def test_aborted_requests_end_with_what_they_have(llm):
    options = LONG.replace(n=10, logprobs=None)  # enough for a steady batch
    (whole,) = llm.generate(PROMPT, options)
    running = begin(llm, options)
    unstarted = begin(llm, options.replace(prompt_logprobs=0), num_steps=0)
    score = llm.frontend.score(PROMPT, None, Options())
    llm.driver.submit(score)
    llm.abort_all()
    for task, count in ((running, 5), (unstarted, 0)):
        for choice, full in zip(task.result().choices, whole.choices, strict=True):
            assert (choice.finish_reason, choice.token_ids) == ("abort", full.token_ids[:count])
    assert unstarted.result().prompt_score is None and llm.stats.num_used_blocks == 0
    with pytest.raises(EngineError, match="aborted"):
        score.result()


@pytest.mark.slow
def test_an_abort_reaches_the_replicas_of_other_processes(folder):
    with megarun.load(folder, **SMALL, dp=2) as llm:
        llm.pause()
        tasks = [begin(llm, num_steps=0) for _ in range(4)]
        llm.abort_all()
        llm.resume()
        assert [task.result().finish_reason for task in tasks] == ["abort"] * 4
        assert len(llm.generate(PROMPT, LONG)[0].token_ids) == LONG.max_tokens


def test_an_abort_reaches_the_prompts_that_a_call_has_not_submitted(folder):
    with megarun.load(folder, **SMALL, max_batch_size=1) as llm, ThreadPoolExecutor() as threads:
        llm.pause()
        call = threads.submit(llm.generate, [PROMPT] * 20, LONG)
        wait_until(lambda: llm.stats.num_waiting)
        llm.abort_all()
        assert [result.finish_reason for result in call.result(60)] == ["abort"] * 20


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp": 2}, marks=pytest.mark.slow)], ids=str)
def test_adapters_come_and_go_under_requests(layout, folder, tmp_path):
    paths = {
        name: saved(with_lora(trained("llama-3", 0), rank, r=rank), tmp_path / name)
        for name, rank in (("a", 2), ("b", 5))
    }
    with megarun.load(folder, **SMALL, **layout, adapters=paths) as llm:
        plain, (long_a,) = answer(llm), llm.generate(PROMPT, LONG, adapter="a")
        a, b = answer(llm, adapter="a"), answer(llm, adapter="b")
        assert plain != a != b
        llm.pause()
        running = begin(llm, LONG.replace(adapter="a"), num_steps=0)
        late = llm.frontend.generate(PROMPT, LONG.replace(adapter="b"))
        llm.unload_adapter("b")
        llm.load_adapter("a", paths["b"])
        llm.resume()
        assert (answer(llm, adapter="a"), finish(llm, running)) == (b, long_a)
        with pytest.raises(OptionError, match="unloaded"):
            llm.driver.submit(late)
        llm.unload_adapter("a")
        assert answer(llm) == plain
        llm.load_adapter("again", paths["a"])
        assert (answer(llm, adapter="again"), answer(llm)) == (a, plain)
