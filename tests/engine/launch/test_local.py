"""Ranks and replicas that megarun starts itself."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import megarun
from support.fixtures import LLAMA3
from support.processes import finish, is_alive, running, wait_until

pytestmark = pytest.mark.slow

PROMPTS, GREEDY = LLAMA3.expected["input_ids"][:, :8].tolist(), LLAMA3.expected["greedy"].tolist()
GREEDILY = {"temperature": 0, "max_tokens": len(GREEDY[0]), "ignore_eos": True}
TIMEOUT_SECONDS = 10


@pytest.fixture(scope="module")
def llm():
    with megarun.load(LLAMA3.path, tp=2, dp=2, rank_timeout=TIMEOUT_SECONDS) as llm:
        ranks = list(map(psutil.Process, llm.driver.engine.pids))
        yield llm
    assert len(ranks) == 4
    assert not any(map(is_alive, ranks))


@pytest.fixture(scope="module")
def alone():
    with megarun.load(LLAMA3.path) as llm:
        yield llm


def tokens(results):
    return [result.token_ids for result in results]


def test_logits_and_greedy_tokens(llm):
    logits = torch.stack([llm.logits(ids) for ids in LLAMA3.expected["input_ids"]])
    torch.testing.assert_close(logits, LLAMA3.expected["logits"], atol=2e-4, rtol=0)
    assert tokens(llm.generate(PROMPTS, **GREEDILY)) == GREEDY


def test_unseeded_samples_differ_and_both_replicas_work(llm):
    before = {
        replica: stats.num_steps for replica, stats in llm.driver.engine._supervisor.stats.items()
    }
    results = llm.generate([PROMPTS[0]] * 8, max_tokens=12, temperature=2, ignore_eos=True)
    assert len(set(map(tuple, tokens(results)))) == 8
    assert all(llm.driver.engine._supervisor.stats[r].num_steps > before[r] for r in (0, 1))


def test_seeded_samples_repeat_for_any_replica_count(llm, alone):
    options = [megarun.Options(seed=index // 2, max_tokens=12) for index in range(8)]
    results = llm.generate([PROMPTS[0]] * 8, options)
    assert results[0::2] == results[1::2]
    assert tokens(results) == tokens(alone.generate([PROMPTS[0]] * 8, options))


def test_ranks_share_each_unseeded_token_and_stop(llm):
    """A rank that went its own way would have another cache, and so spoil the log-probs."""
    stop_id = GREEDY[0][0]
    results = llm.generate(
        [PROMPTS[0]] * 16, max_tokens=30, logprobs=0, stop_token_ids=range(stop_id % 4, 400, 4)
    )
    assert len({len(result.token_ids) for result in results}) > 1
    scores = llm.score([result.prompt_token_ids + result.token_ids for result in results])
    assert [score.logprobs[8:] for score in scores] == [result.logprobs for result in results]


def test_stop_strings_choices_and_beams(llm, alone):
    text = alone.generate(PROMPTS[0], seed=1, max_tokens=20)[0].text
    options = [
        megarun.Options(seed=1, max_tokens=20, stop=[text[10:14]], n=2),
        megarun.Options(num_beams=3, n=2, max_tokens=5),
    ]
    found, expected = (each.generate([PROMPTS[0]] * 2, options) for each in (llm, alone))
    assert found[0].finish_reason == "stop"
    assert [tokens(r.choices) for r in found] == [tokens(r.choices) for r in expected]
    assert llm.driver.engine.is_idle


def test_leaving_a_stream_frees_its_blocks(llm):
    next(llm.stream(PROMPTS[0], max_tokens=100, ignore_eos=True))
    assert llm.driver.engine.is_idle
    wait_until(lambda: llm.stats.num_used_blocks == 0)


def test_threads_share_it(llm):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda prompt: llm.generate(prompt, **GREEDILY)[0], PROMPTS * 2)
        assert tokens(results) == GREEDY * 2


def test_every_socket_is_on_loopback(llm):
    ranks = map(psutil.Process, llm.driver.engine.pids)
    hosts = {connection.laddr.ip for rank in ranks for connection in rank.net_connections()}
    assert hosts
    assert hosts <= {"127.0.0.1", "::1"}
    assert not torch.distributed.is_initialized()


def test_an_idle_model_never_times_out(llm):
    time.sleep(TIMEOUT_SECONDS + 2)
    assert tokens(llm.generate(PROMPTS, **GREEDILY)) == GREEDY


def test_a_script_without_a_main_guard_or_a_close(tmp_path):
    script, scratch = tmp_path / "script.py", tmp_path / "scratch"
    scratch.mkdir()
    script.write_text(
        "import megarun\n"
        f"llm = megarun.load({os.fspath(LLAMA3.path)!r}, pp=2)\n"
        f"print([r.token_ids for r in llm.generate({PROMPTS}, **{GREEDILY})])\n"
    )
    with running(sys.executable, script, TMPDIR=scratch) as process:
        assert finish(process) == (0, f"{GREEDY}\n", "")
    assert not list(scratch.glob("megarun*"))


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="there are enough GPUs")
def test_too_few_gpus():
    with pytest.raises(megarun.OptionError, match="2 ranks need one GPU each"):
        megarun.load(LLAMA3.path, device="cuda", tp=2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["tp", "pp", "cp", "dp"])
def test_on_two_gpus(axis):
    with megarun.load(LLAMA3.path, device="cuda", dtype="float32", **{axis: 2}) as llm:
        test_logits_and_greedy_tokens(llm)
