"""The limits that a cluster puts on a job."""

import os
import resource
import subprocess
import sys

import psutil
import pytest
import torch

from megarun.engine.runner import host
from support.fixtures import LLAMA3

MB = 10**6
LAYOUTS = {
    "version 2, in a container": (
        "0::/",
        {
            "memory.max": 90 * MB,
            "memory.stat": f"anon {20 * MB}\nfile 7",
            "cpu.max": "150000 100000",
        },
    ),
    "version 2, under Slurm": (
        "0::/slurm/job_7/step_0/task_0",
        {
            "slurm/job_7/memory.max": 100 * MB,
            "slurm/job_7/memory.stat": f"anon {30 * MB}",
            "slurm/job_7/cpu.max": "200000 100000",
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/step_0/task_0/cpu.max": "max 100000",
        },
    ),
    "version 1, in a container that sees only its own group": (
        "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/docker/a",
        {
            "memory/memory.limit_in_bytes": 80 * MB,
            "memory/memory.stat": f"rss 1\ntotal_rss {10 * MB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 50000,
        },
    ),
}


def pretend(layout, folder, monkeypatch):
    membership, files = LAYOUTS[layout]
    for name, value in {**files, "membership": membership}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "_CGROUPS", folder)
    monkeypatch.setattr(host, "_MEMBERSHIP", folder / "membership")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cgroups_limits_are_found(layout, tmp_path, monkeypatch):
    pretend(layout, tmp_path, monkeypatch)
    assert (host.free_host_bytes(), host.cpu_quota()) == (70 * MB, 2)


@pytest.mark.parametrize(("chosen", "expected"), [({}, [2]), ({"OMP_NUM_THREADS": "64"}, [])])
def test_threads_fit_the_quota_unless_they_were_chosen(chosen, expected, tmp_path, monkeypatch):
    pretend("version 2, under Slurm", tmp_path, monkeypatch)
    counts = []
    monkeypatch.setattr(os, "environ", chosen)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    host.fit_threads_to_quota()
    monkeypatch.undo()
    assert counts == expected


def test_a_limit_on_address_space_counts(monkeypatch):
    limits = {resource.RLIMIT_AS: psutil.Process().memory_info().vms + 50 * MB}
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY),) * 2
    )
    assert 0 < host.free_host_bytes() < 60 * MB


FORKING = """
import os, signal, sys, torch, megarun
llm = megarun.load(sys.argv[1], device="cpu", cache_tokens=256)
expected = llm.generate("The", max_tokens=3, temperature=0)[0].token_ids
llm.generate("The", regex="a+", max_tokens=2)
torch.ones(1 << 20).exp()  # starts OpenMP's threads, as packing a larger model does
if not (pid := os.fork()):
    signal.alarm(60)
    torch.ones(1 << 20).exp()
    llm.generate("The", regex="b+", max_tokens=2)
    os._exit(llm.generate("The", max_tokens=3, temperature=0)[0].token_ids != expected)
sys.exit(os.waitpid(pid, 0)[1] != 0)
"""


@pytest.mark.slow
def test_a_forked_child_answers():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert not subprocess.run(
        [sys.executable, "-c", FORKING, LLAMA3.path], env=environment
    ).returncode
