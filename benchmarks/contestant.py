"""An engine of `engines.py` in a process of its own, so that none shares threads or memory."""

import json
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megarun.jobs.bench import Lengths, Workload

FIRST_TOKEN = Workload([Lengths(8, 1)])


class Contestant:
    def __init__(self, name, model, vocab_size, python=sys.executable, **keywords):
        self._vocab_size = vocab_size
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._started_at = time.perf_counter()
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name("engines.py"), name, model, json.dumps(keywords)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def start_seconds(self, timeout=None):
        """From the start of its process to its first token. Call this first."""
        self.seconds(FIRST_TOKEN, 0, timeout)
        return time.perf_counter() - self._started_at

    def seconds(self, workload, seed, timeout=None):
        counts = [num_out for _, num_out in workload.requests]
        job = workload.prompts(self._vocab_size, seed), counts
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            raise TimeoutError(f"stopped after {timeout:.0f} s")
        if not (reply := self._process.stdout.readline()):
            self._log.seek(0)
            raise ChildProcessError(self._log.read()[-2000:])
        return json.loads(reply)
