"""Loading and listing, each against the least that the same job could cost.

    python benchmarks/storage.py [--layers 20] [--save RUN --before OTHER_CHECKOUT]

The store is a process on loopback that adds 20 ms to each request, as a cloud's does. It needs
s3fs, and 2 GB of disk. `--save` instead times that run's load against another version of megarun.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from load_memory import Llama, write_safetensors

import megarun
from megarun.cli import app

LATENCY_SECONDS = 0.02
PART_BYTES = 1 << 23
SMALL_SAVE = Path(__file__).parents[1] / "tests/checkpoints/megatron-deepseek-dist-pp2ep2"
TIMED_LOAD = """
import sys, time
from megarun import load
start = time.perf_counter()
load(sys.argv[1], device="cpu", cache_tokens=128)
print(time.perf_counter() - start)
"""


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as reading needs. moto copies a whole object for each range of it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    root: Path

    def do_GET(self) -> None:
        time.sleep(LATENCY_SECONDS)
        url = urlsplit(self.path)
        file = self.root / url.path.lstrip("/")
        if "list-type" in (query := parse_qs(url.query)):
            listing = list_objects(file, query.get("prefix", [""])[0])
            self.begin(200, len(listing))
            self.wfile.write(listing)
        elif not file.is_file():
            self.begin(404, 0)
        elif self.command == "HEAD":
            self.begin(200, file.stat().st_size)
        else:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.begin(206, last + 1 - first)
            with file.open("rb") as source:
                self.connection.sendfile(source, first, last + 1 - first)

    do_HEAD = do_GET

    def begin(self, status: int, size: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(size))
        self.send_header("ETag", '"1"')
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def list_objects(bucket: Path, prefix: str) -> bytes:
    objects = "".join(
        f"<Contents><Key>{prefix}{file.name}</Key><Size>{file.stat().st_size}</Size>"
        '<ETag>"1"</ETag></Contents>'
        for file in (bucket / prefix).glob("*")
    )
    return f"<ListBucketResult>{objects}</ListBucketResult>".encode()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(name: str, ours: float, baseline: float) -> None:
    print(f"| {name} | {ours:.2f} | {baseline:.2f} | {ours / baseline:.2f} |", flush=True)


def load(model: object, **settings: str) -> None:
    megarun.load(model, device="cpu", cache_tokens=128, progress=False, **settings).close()


def time_disk(folder: Path, tiny: Path) -> None:
    for name, settings in {"bf16": {}, "int4": {"quantize": "int4"}}.items():
        load(tiny, **settings)  # compiles the kernels
        reading = seconds((folder / "model.safetensors").read_bytes)
        loading = seconds(lambda settings=settings: load(folder, **settings))
        show(f"load as {name}, against reading the file", loading, reading)


def time_store(folder: Path) -> None:
    import fsspec

    Bucket.root = folder.parents[1]
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    server.socket.listen(64)
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
    process.start()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    fsspec.config.conf["s3"] = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
    store, url = fsspec.filesystem("s3", use_listings_cache=False), f"s3://bucket/{folder.name}"
    size = store.size(f"{url}/model.safetensors")

    def fetch(start: int) -> bytes:
        end = min(size, start + PART_BYTES)
        return store.cat_file(f"{url}/model.safetensors", start=start, end=end)

    with ThreadPoolExecutor(16) as threads:
        download = seconds(lambda: list(threads.map(fetch, range(0, size, PART_BYTES))))
    show("load from S3, against a parallel download", seconds(lambda: load(url)), download)
    process.terminate()


def time_inspect(scratch: Path, num_saves: int) -> None:
    run = shutil.copytree(SMALL_SAVE, scratch / "run") / "checkpoint"

    def inspect() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            app(["inspect", str(run)], standalone_mode=False)

    def command() -> None:
        words = [sys.executable, "-m", "megarun", "inspect", run]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

    inspect()
    of_one = seconds(inspect), seconds(command)
    for number in range(11, 10 + num_saves):
        shutil.copytree(run / "iter_0000010", run / f"iter_{number:07d}", copy_function=os.link)
        (run / "latest_checkpointed_iteration.txt").write_text(str(number))
    show(f"inspect {num_saves} small saves, against one", seconds(command), of_one[1])
    show("the same, without Python's start", seconds(inspect), of_one[0])


def time_save(save: Path, before: Path) -> None:
    def timed(checkout: Path, model: Path) -> float:
        environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
        words = [sys.executable, "-c", TIMED_LOAD, model]
        return float(subprocess.check_output(words, env=environment))

    times = []
    for checkout in (Path(__file__).parents[1], before):
        timed(checkout, SMALL_SAVE / "checkpoint")  # compiles the kernels
        times.append(timed(checkout, save))
    show(f"load {save.name}, against {before.name}", *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="20 make about 2 GB")
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--saves", type=int, default=500)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--before", type=Path)
    given = parser.parse_args()
    logging.disable()
    print("| Work | Seconds | Baseline | Ratio |\n|---|---|---|---|")
    if given.save:
        time_save(given.save, given.before)
        return
    with tempfile.TemporaryDirectory() as name:
        folder, tiny = Path(name, "bucket/model"), Path(name, "tiny")
        folder.mkdir(parents=True)
        tiny.mkdir()
        write_safetensors(Llama(given.layers, vocabulary=given.vocabulary), folder)
        write_safetensors(Llama(layers=1, hidden=128, mlp=128, vocabulary=128), tiny)
        time_disk(folder, tiny)
        time_store(folder)
        time_inspect(Path(name), given.saves)


if __name__ == "__main__":
    main()
