"""Which replica gets a request, and which processes count as a job."""

import random
import sys
import time
from collections import Counter

import pytest

from megarun import Options
from megarun.engine.commands import Wake
from megarun.engine.launch.client import Pending
from megarun.engine.launch.environment import current_job
from megarun.loader import load_isolated
from support.fixtures import LLAMA3
from support.hashing import request_of
from support.processes import finish, free_port, running, wait_until


def request(number, prompt, **fields):
    return request_of(number, prompt, Options(), 64, seed=0, **fields)


def share_of_turns_that_stay(has_prefix_cache):
    """Sixteen chats run at once, and whichever is answered next sends its next turn."""
    chance, pending = random.Random(0), Pending(2, has_prefix_cache)
    chats = [chance.choices(range(1000), k=200) for _ in range(16)]
    homes = [pending.add(request(number, prompt)) for number, prompt in enumerate(chats)]
    num_stays = 0
    for _ in range(50):
        answered = chance.sample(range(16), 4)
        for number in answered:
            pending.end(number)
        for number in chance.sample(answered, 4):
            chats[number] = chats[number] + chance.choices(range(1000), k=80)
            replica = pending.add(request(number, chats[number]))
            num_stays += replica == homes[number]
            homes[number] = replica
    return num_stays / 200


def test_a_chat_stays_with_its_cache():
    assert share_of_turns_that_stay(True) > 0.95
    assert share_of_turns_that_stay(False) < 0.75


def test_one_popular_prefix_does_not_leave_a_replica_idle():
    pending = Pending(4, has_prefix_cache=True)
    replicas = Counter(pending.add(request(i, [7] * 2000 + [i])) for i in range(100))
    assert replicas == dict.fromkeys(range(4), 25)


@pytest.mark.parametrize(("other", "replica"), [({}, 0), ({"salt": b"a"}, 1), ({"adapter": 1}, 1)])
def test_a_prefix_that_cannot_be_shared_does_not_count(other, replica):
    pending = Pending(2, has_prefix_cache=True)
    assert pending.add(request(0, [7] * 200)) == 0
    assert pending.add(request(1, [7] * 200, **other)) == replica


def test_an_interactive_slurm_shell_runs_alone():
    variables = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4"}
    assert current_job(variables).size == 4
    assert current_job(variables | {"SLURM_PTY_PORT": "40000"}) is None


@pytest.mark.slow
def test_a_wait_for_the_job_says_so():
    program = (
        "from megarun.engine.launch import environment, rendezvous\n"
        "rendezvous._SILENT_SECONDS = 0\n"
        "rendezvous.join(environment.current_job())"
    )
    job = {"RANK": 0, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with running(sys.executable, "-c", program, **job) as process:
        line = next(line for line in process.stderr if "waiting" in line)
    assert "4 processes" in line and "MEGARUN_STANDALONE=1" in line


@pytest.mark.slow
def test_ranks_run_only_a_little_ahead_of_their_caller():
    with load_isolated(LLAMA3.path, speculate="off") as llm:
        deltas = llm.stream([5], n=200, max_tokens=30, ignore_eos=True)
        next(deltas)
        wait_until(lambda: llm.stats.num_new_tokens > 1024)
        llm.driver.control(Wake())  # a round trip, in which they could have gone on
        time.sleep(0.5)
        assert llm.stats.num_new_tokens < 3000
        assert sum(len(delta.token_ids) for delta in deltas) == 200 * 30 - 1


_FORKING = """
import os, sys
from megarun.errors import EngineError
from megarun.loader import load_isolated

llm = load_isolated(sys.argv[1])
if (child := os.fork()) == 0:
    try:
        llm.generate([5], max_tokens=1)
    except EngineError as error:
        print(error)
    llm.close()
    sys.exit()
os.waitpid(child, 0)
print(len(llm.generate([5], max_tokens=3, ignore_eos=True)[0].token_ids))
"""


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_leaves_the_ranks_alone():
    with running(sys.executable, "-c", _FORKING, LLAMA3.path) as process:
        status, stdout, stderr = finish(process)
    assert status == 0, stderr
    from_child, from_parent = stdout.splitlines()
    assert "forked child" in from_child and from_parent == "3"
