"""A Ray cluster of our own, which listens on loopback and calls out to nothing.

Ray reads its settings when it is imported, so the cluster is run by this file as a script.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil


def family(process):
    return [process, *process.children(recursive=True)]


def kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


class Cluster(NamedTuple):
    address: str
    environment: dict  # for a program that joins it
    nodes: list  # each one's raylet, whose children are its workers
    owner: psutil.Process

    def hosts_in_use(self):
        """Every address that the cluster listens on or talks to."""
        links = []
        for process in family(self.owner):
            with suppress(psutil.NoSuchProcess):
                links += process.net_connections()
        ends = [end for link in links for end in (link.laddr, link.raddr) if end]
        return {end.ip.removeprefix("::ffff:") for end in ends}


@contextmanager
def ray_cluster(*cpus_of_nodes):
    """The first node is the head."""
    # Ray's socket paths must be short, which rules out pytest's folders.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, a head asks cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")} | {
            "HOME": home,
            # A worker that a test freezes while it compiles would keep the others waiting.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Even then it posts one report, to say that reports are off. This URL has no host.
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes a node's address loopback
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is not Ray's to police
        }
        command = [sys.executable, "-P", __file__, *map(str, cpus_of_nodes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with psutil.Popen(command, env=environment, **pipes) as owner:
            try:
                address, pids = json.loads(owner.stdout.readline())
                yield Cluster(address, environment, list(map(psutil.Process, pids)), owner)
            finally:
                kill_family(owner)


def _run_until_stdin_closes(cpus_of_nodes):
    from ray.cluster_utils import Cluster as LocalCluster

    cluster = LocalCluster()
    nodes = [
        cluster.add_node(
            num_cpus=int(num_cpus),
            num_gpus=0,
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            dashboard_agent_listen_port=0,
            object_store_memory=80_000_000,
        )
        for num_cpus in cpus_of_nodes
    ]
    pids = [node.all_processes["raylet"][0].process.pid for node in nodes]
    print(json.dumps([cluster.address, pids]), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _run_until_stdin_closes(sys.argv[1:])
