"""Joins a Ray cluster that is already running, and asks it for replicas."""

import logging
import math
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megarun.errors import MegarunError, OptionError
from megarun.jobs.batch.answers import Answerer
from megarun.parallel.layout import Layout
from megarun.settings import Settings

logger = logging.getLogger(__name__)

_MAX_RESTARTS = 5  # of one replica: a row that kills every process it meets must end the job
_CONNECT_SECONDS = 10


def check_cluster(address: str, settings: Settings) -> None:
    """What can be refused without Ray's help, which retries a wrong address for minutes."""
    if not find_spec("ray"):
        raise OptionError("--ray needs Ray; add it with: pip install 'megarun[ray]'")
    if ":" in settings.device:
        raise OptionError("with --ray, the cluster chooses the GPUs; pass --device cuda")
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    # Given `local` or nothing, Ray would start a cluster of its own.
    if not (host and port):
        raise OptionError(
            f"--ray takes a running cluster's HOST:PORT, or auto, not {address!r}; "
            "megarun does not start one"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise MegarunError(f"no Ray cluster answers at {address}: {error}") from error


@contextmanager
def on_cluster(
    address: str,
    model: str,
    keywords: dict[str, Any],
    settings: Settings,
    num_replicas: int | None,
    num_rows: int,
    record_version: int,
) -> Iterator[Answerer]:
    """`keywords` are those of `open_checkpoint`. With no `num_replicas`, it fills the cluster."""
    import ray

    from megarun.jobs.batch.replicas import CHUNKS_AT_ONCE, ClusterAnswerer, Replica

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ImportError) as error:
        raise MegarunError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        listed = ray.nodes()  # type: ignore[no-untyped-call]
        nodes = [node["Resources"] for node in listed if node["Alive"]]
        count, needs = plan_replicas(nodes, settings, num_replicas)
        logger.info("Asking Ray for %d x %s.", count, needs)
        actor = ray.remote(Replica).options(
            **needs,
            scheduling_strategy="SPREAD",
            max_concurrency=CHUNKS_AT_ONCE,
            max_restarts=_MAX_RESTARTS,
            # A finite number would be spent before Ray has noticed that a node is gone.
            max_task_retries=-1,
        )
        settings = settings.replace(dp=1, device="cuda" if "num_gpus" in needs else "cpu")
        adapters = {name: _absolute(path) for name, path in (settings.adapters or {}).items()}
        settings = settings.replace(adapters=adapters)
        if settings.speculate not in ("auto", "off", "ngram", "mtp"):
            settings = settings.replace(speculate=_absolute(settings.speculate))
        keywords = {name: _absolute(value) for name, value in keywords.items()}
        replicas = [
            actor.remote(_absolute(model), keywords, settings, record_version) for _ in range(count)
        ]
        share = math.ceil(num_rows / (count * CHUNKS_AT_ONCE))
        with redirect_stdout(sys.stderr):  # where Ray's news of lost workers belongs
            yield ClusterAnswerer(replicas, max(1, min(settings.max_batch_size, share)))
    finally:
        ray.shutdown()


def plan_replicas(
    nodes: list[dict[str, float]], settings: Settings, count: int | None
) -> tuple[int, dict[str, float]]:
    """How many replicas to run, and what each reserves. A replica's ranks share one node."""
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    if settings.device == "cuda" or (settings.device == "auto" and any(gpus)):
        num_ranks = Layout.of(settings).replica_size
        num_fitting = sum(num_gpus // num_ranks for num_gpus in gpus)
        if not (count or num_fitting):
            raise OptionError(
                f"a replica needs {num_ranks} GPUs on one node, but no node has more than "
                f"{max(gpus)}; if the cluster scales up on demand, pass --dp"
            )
        return count or num_fitting, {"num_gpus": num_ranks, "num_cpus": 0}
    cpus = [node["CPU"] for node in nodes if node.get("CPU")] or [1]
    count = count or len(cpus)
    share = min(cpus) / math.ceil(count / len(cpus))
    # Ray takes a whole number of CPUs, or a part of one.
    return count, {"num_cpus": math.floor(share) or math.floor(share * 1000) / 1000}


def _absolute(value: Any) -> Any:
    """Workers have another working folder. What is not a path here may be a hub id."""
    if isinstance(value, str):
        path = Path(value).expanduser()
        return str(path.absolute()) if path.exists() else value
    if isinstance(value, list):
        return list(map(_absolute, value))
    return value
