"""When one process of a model fails, they all end, and the cause is named."""

import os
import signal
import sys
from contextlib import contextmanager
from unittest import mock

import psutil
import pytest

import megarun
from megarun.engine.launch.launcher import start_ranks
from megarun.llm import LLM
from megarun.settings import Settings
from support.faults import FATAL_TOKEN
from support.fixtures import LLAMA3
from support.models import random_checkpoint
from support.processes import finish, is_alive, running, wait_until, wait_until_gone

pytestmark = pytest.mark.slow


@contextmanager
def doomed(how="raise", **settings):
    """A model and its ranks' processes, which must have ended without any call of `close`."""
    with mock.patch("megarun.engine.launch.supervisor._WORKER", "support.faults"):
        engine = start_ranks(how, Settings(device="cpu", **settings))
    with LLM(random_checkpoint(), engine) as llm:
        ranks = list(map(psutil.Process, engine.pids))
        yield llm, ranks
        assert not any(map(is_alive, ranks))


@pytest.mark.parametrize(
    ("settings", "number", "cause"),
    [
        ({"tp": 2}, signal.SIGKILL, "rank 1 was ended by signal 9"),
        ({"pp": 2, "rank_timeout": 5}, signal.SIGSTOP, "rank 1 has not responded for 5 s"),
    ],
    ids=["dies", "freezes"],
)
def test_a_rank_fails_during_a_request(settings, number, cause):
    with doomed(**settings) as (llm, ranks):
        deltas = llm.stream([1], max_tokens=500)
        next(deltas)
        ranks[1].send_signal(number)
        with pytest.raises(megarun.EngineError, match=cause):
            list(deltas)
        with pytest.raises(megarun.EngineError, match=cause):
            llm.generate([1])


def test_a_replica_dies_while_idle():
    with doomed(dp=2) as (llm, ranks):
        ranks[1].terminate()
        assert "rank 1 was ended by signal 15" in str(wait_until(lambda: llm.driver.engine.failure))


def test_a_rank_raises():
    cause = r"rank 1 raised ZeroDivisionError\('on purpose'\)"
    with doomed(tp=2) as (llm, _), pytest.raises(megarun.EngineError, match=cause):
        llm.generate([[1], [FATAL_TOKEN]], max_tokens=500)


def test_a_rank_hangs_with_its_heartbeat_running():
    cause = "a step has not ended after 5 s"
    with (
        doomed("hang", rank_timeout=5) as (llm, _),
        pytest.raises(megarun.EngineError, match=cause),
    ):
        llm.generate([FATAL_TOKEN])


def test_a_rank_refuses_its_settings():
    children = psutil.Process().children()
    with pytest.raises(megarun.OptionError, match="max_length=100, but the cache holds 64 tokens"):
        megarun.load(LLAMA3.path, cp=2, max_length=100, cache_tokens=64)
    assert psutil.Process().children() == children


@contextmanager
def generating(scratch):
    """A command with two ranks and hours of work, once they have met."""
    flags = "--tp", 2, "--n", 64, "--max-batch-size", 1, "--ignore-eos", "--device", "cpu"
    command = sys.executable, "-m", "megarun", "generate", LLAMA3.path, *["Hi"] * 200, *flags
    with running(*command, TMPDIR=scratch) as process:
        wait_until(lambda: len(process.children()) == 2)
        ranks = process.children()
        wait_until(lambda: all(any(c.raddr for c in rank.net_connections()) for rank in ranks))
        yield process, ranks
        wait_until_gone(ranks)
    assert not list(scratch.glob("megarun*"))


def test_the_parent_is_killed(tmp_path):
    with generating(tmp_path) as (process, _):
        process.kill()


def test_ctrl_c(tmp_path):
    with generating(tmp_path) as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        status, _, stderr = finish(process)
    assert status == 130
    assert "Traceback" not in stderr


def test_a_command_names_the_cause_and_exits_1(tmp_path):
    with generating(tmp_path) as (process, ranks):
        ranks[0].kill()
        status, _, stderr = finish(process)
    assert status == 1
    (line,) = (line for line in stderr.splitlines() if not line.startswith("megarun: Running"))
    assert line.startswith("megarun: error: rank 0 was ended by signal 9")
