"""Processes that torchrun or Slurm started."""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import megarun
from megarun.engine.launch.environment import Job, current_job
from megarun.engine.launch.rendezvous import filling
from megarun.settings import Settings
from support.fixtures import LLAMA3
from support.processes import finish, free_port, running, wait_until, wait_until_gone

PROMPTS, GREEDY = LLAMA3.expected["input_ids"][:, :8].tolist(), LLAMA3.expected["greedy"].tolist()
PROGRAM = f"""
import json, megarun, torch

path = {os.fspath(LLAMA3.path)!r}
greedily = dict(temperature=0, max_tokens={len(GREEDY[0])}, ignore_eos=True)
tokens = lambda results: [result.token_ids for result in results]
found = {{}}
with megarun.load(path, tp=2) as llm:
    found["rank"] = torch.distributed.get_rank()
    found["greedy"] = tokens(llm.generate({PROMPTS}, **greedily))
    found["fresh"] = [next(llm.stream("Hi")).text, tokens(llm.generate(["Hi"] * 4, max_tokens=9))]
    found["digits"] = llm.generate("Hi", regex="[0-9]{{3}}", seed=2**64 - 1)[0].text
    if not megarun.follow(llm):
        found["alone"] = tokens(llm.generate({PROMPTS}, **greedily))
with megarun.load(path) as llm:
    found["replicas"] = llm.driver.engine.limits.num_replicas
    found["from_replicas"] = tokens(llm.generate({PROMPTS}, **greedily))
    try:
        llm.generate([found["rank"]], max_tokens=50, ignore_eos=True)
        llm.generate([1], max_tokens=50, ignore_eos=True)
    except megarun.OptionError as error:
        found["refusal"] = str(error)
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_program_on_two_torchrun_nodes(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    launcher = Path(__file__).parents[2] / "support" / "torchrun.py"
    torchrun = sys.executable, "-P", launcher, "--nnodes=2", "--nproc-per-node=1"
    master = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(running(*torchrun, *master, f"--node-rank={rank}", script))
            for rank in (0, 1)
        ]
        runs = list(map(finish, nodes))
    assert [status for status, *_ in runs] == [0, 0], runs
    first, second = (json.loads(stdout) for _, stdout, _ in runs)
    assert (first.pop("rank"), second.pop("rank")) == (0, 1)
    assert first.pop("alone") == first["greedy"] == first["from_replicas"] == GREEDY
    assert (len(first["digits"]), first["digits"].isdigit()) == (3, True)
    assert first["replicas"] == 2
    assert "rank 1 and rank 0 made different calls" in first["refusal"]
    assert first == second


@contextmanager
def srun(*arguments, **variables):
    """Two tasks of the command, with the variables that srun gives them."""
    job = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "MASTER_PORT": free_port()}
    job |= variables
    command = sys.executable, "-m", "megarun", *arguments
    with ExitStack() as stack:
        yield [
            stack.enter_context(running(*command, SLURM_PROCID=rank, SLURM_LOCALID=rank, **job))
            for rank in (0, 1)
        ]


@pytest.mark.slow
def test_a_job_on_one_machine_listens_on_loopback_whatever_its_address():
    flags = "--tp", 2, "--port", (port := free_port())
    with srun("serve", LLAMA3.path, *flags, MASTER_ADDR="node.invalid") as tasks:

        def listening():
            processes = [each for task in tasks for each in (task, *task.children())]
            sockets = [each for process in processes for each in process.net_connections()]
            return [each.laddr for each in sockets if each.status == "LISTEN"]

        wait_until(lambda: len(listening()) >= 4 and port in [it.port for it in listening()])
        assert {address.ip for address in listening()} == {"127.0.0.1"}


@pytest.mark.slow
def test_only_rank_0_prints():
    with megarun.load(LLAMA3.path) as llm:
        (expected,) = llm.generate("Hi", temperature=0, max_tokens=8)
    flags = "--pp", 2, "--temperature", 0, "--max-tokens", 8, "--json"
    with srun("generate", LLAMA3.path, "Hi", *flags) as tasks:
        (status, stdout, _), other = map(finish, tasks)
    assert (status, json.loads(stdout)["token_ids"]) == (0, expected.token_ids)
    assert other == (0, "", "")


@pytest.mark.slow
def test_only_rank_0_reports_bad_input():
    with srun("generate", LLAMA3.path, "Hi", "--tp", 4) as tasks:
        (status, _, stderr), other = map(finish, tasks)
    assert status == 2
    assert "has 4 ranks, but the job has 2 processes" in stderr
    assert other == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [(0, signal.SIGKILL, "rank 0 has gone"), (1, signal.SIGSTOP, "rank 1 has not responded")],
    ids=["first-dies", "second-freezes"],
)
def test_a_task_fails(victim, number, cause):
    flags = "--tp", 2, "--n", 64, "--max-batch-size", 1, "--ignore-eos", "--rank-timeout", 5
    with srun("generate", LLAMA3.path, *["Hi"] * 200, *flags) as tasks:
        ranks = [wait_until(task.children)[0] for task in tasks]
        wait_until(lambda: all(len(rank.net_connections()) > 2 for rank in ranks))
        hosts = {each.laddr.ip for process in tasks + ranks for each in process.net_connections()}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
        tasks[victim].send_signal(number)
        status, _, stderr = finish(tasks[1 - victim])
        wait_until_gone(ranks)
    assert status == 1
    assert cause in stderr


SLURM = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "31234"}
SRUN = SLURM | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
MASTER = {"MASTER_ADDR": "first"}


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, None),
        ({"RANK": "0"}, None),
        (SLURM | {"SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, None),
        (SLURM | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
        (TORCHRUN | MASTER | {"MEGARUN_STANDALONE": "1"}, None),
        (SRUN | MASTER | {"ENVIRONMENT": "BATCH"}, Job(5, 8, 1, 4, "first", 21234)),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "8"}, Job(5, 8, 1, 8, "127.0.0.1", 21234)),
        (SRUN | TORCHRUN | MASTER | {"MASTER_PORT": "99"}, Job(3, 4, 1, 2, "first", 99)),
    ],
)
def test_reading_the_environment(variables, job):
    assert current_job(variables) == job


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN, "set MASTER_ADDR"),
        (TORCHRUN | MASTER | {"RANK": "x"}, "RANK must be set to a whole number, not 'x'"),
        (TORCHRUN | MASTER | {"RANK": "4"}, "rank 4 is not part of a job of 4"),
    ],
)
def test_a_broken_environment(variables, message):
    with pytest.raises(megarun.OptionError, match=message):
        current_job(variables)


def test_spare_processes_become_replicas():
    job = Job(0, 6, 0, 6, "localhost", 1)
    assert filling(job, Settings(tp=2)) == Settings(tp=2, dp=3)
    for settings in (Settings(tp=4), Settings(tp=2, dp=2)):
        with pytest.raises(megarun.OptionError, match="can be 1, 2, 3, 6"):
            filling(job, settings)
