import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from megarun import MegarunError
from megarun.jobs.batch.ray_replicas import _absolute, plan_replicas
from megarun.settings import Settings
from support.batches import count_lines, numbered_prompts, run_batch, write_jsonl
from support.fixtures import LLAMA3
from support.ray_cluster import family, kill_family, ray_cluster

FLAGS = ["--max-tokens=24", "--ignore-eos", "--seed=1", "--logprobs=0"]


def freeze_replicas(nodes, job):
    """Each node's replica, stopped while it is working on rows."""
    frozen, deadline = {}, time.monotonic() + 300
    while len(frozen) < len(nodes):
        assert job.poll() is None, job.stderr.read()
        assert time.monotonic() < deadline
        for node in nodes:
            for process in family(node):
                with suppress(psutil.NoSuchProcess):
                    if "".join(process.cmdline()).startswith("ray::Replica.answer"):
                        process.suspend()
                        frozen[node] = process
        time.sleep(0.02)
    return frozen


def start_on(cluster, model, *args):
    command = [sys.executable, "-m", "megarun", "batch", model, *args, "--ray", cluster.address]
    return psutil.Popen(command, env=cluster.environment, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_a_job_that_loses_a_worker_and_a_node_writes_the_same_file(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": 7}, *numbered_prompts(120)])
    plain, output = tmp_path / "plain", tmp_path / "out"
    run_batch(source, plain, *FLAGS)
    # It also takes over from a run without Ray.
    output.write_bytes(plain.read_bytes()[:1000])
    (tmp_path / "out.resume.json").write_bytes((tmp_path / "plain.resume.json").read_bytes())

    with ray_cluster(1, 1) as cluster:
        kept, lost = cluster.nodes
        model = os.path.relpath(LLAMA3.path)
        job = start_on(cluster, model, source, output, *FLAGS, "--max-batch-size=2")
        try:
            replicas = freeze_replicas([kept, lost], job)
            assert cluster.hosts_in_use() == {"127.0.0.1"}
            assert count_lines(output) < 121
            # Ray has room to restart only one of the two, which must take over the other's rows.
            replicas[kept].kill()
            kill_family(lost)
            _, stderr = job.communicate(timeout=400)
        finally:
            kill_family(job)
        assert job.returncode == 1, stderr
        assert output.read_bytes() == plain.read_bytes(), stderr

        refused = start_on(cluster, tmp_path / "no-model", source, tmp_path / "none")
        assert "no-model' does not exist" in refused.communicate(timeout=400)[1]
        assert refused.returncode == 2


@pytest.mark.parametrize(
    ("address", "variable"), [("local", ""), ("", ""), ("auto", "local"), ("head:port", "")]
)
def test_an_address_that_would_start_a_cluster_is_refused(tmp_path, monkeypatch, address, variable):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    run = run_batch(tmp_path / "in", tmp_path / "out", "--ray", address)
    assert run.status == 2
    assert "megarun does not start one" in run.stderr


def test_an_address_with_no_cluster_is_refused_at_once(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        run = run_batch(tmp_path / "in", tmp_path / "out", f"--ray=127.0.0.1:{port}")
    assert run.status == 2
    assert "no Ray cluster answers" in run.stderr


def test_without_ray_the_message_names_the_command_that_adds_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    run = run_batch(tmp_path / "in", tmp_path / "out", "--ray=auto")
    assert run.status == 2
    assert "pip install 'megarun[ray]'" in run.stderr


@pytest.mark.parametrize(
    ("nodes", "settings", "count", "expected"),
    [
        ([{}, {"CPU": 16}, {"CPU": 8}], {}, None, (2, {"num_cpus": 8})),
        ([{"CPU": 16}], {}, 3, (3, {"num_cpus": 5})),
        ([{"CPU": 1}], {}, 2, (2, {"num_cpus": 0.5})),
        ([{"GPU": 8}, {"GPU": 6}], {"tp": 2, "pp": 2}, None, (3, {"num_gpus": 4, "num_cpus": 0})),
        ([{"CPU": 4, "GPU": 8}], {"device": "cpu"}, None, (1, {"num_cpus": 4})),
        ([{"CPU": 4}], {"device": "cuda"}, 5, (5, {"num_gpus": 1, "num_cpus": 0})),
    ],
)
def test_replicas_fill_the_cluster_unless_counted(nodes, settings, count, expected):
    assert plan_replicas(nodes, Settings(**settings), count) == expected


def test_a_replica_that_fits_no_node_is_refused():
    with pytest.raises(MegarunError, match="needs 8 GPUs on one node"):
        plan_replicas([{"GPU": 4}, {"GPU": 4}], Settings(tp=8), None)


def test_only_paths_change_on_their_way_to_a_replica(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    others = ["org/tiny", "{{ messages }}" * 50]
    assert _absolute(["run", *others]) == [str(tmp_path / "run"), *others]
