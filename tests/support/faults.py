"""A rank that goes wrong, or slowly, in the way that stands for its checkpoint."""

import threading
import time

from torch import distributed

from megarun.engine.launch import supervisor, worker, worker_loop
from megarun.engine.runner.model_runner import ModelRunner
from support.models import random_checkpoint

FATAL_TOKEN = 100


def failing_checkpoint(how):
    """The last rank raises or hangs at a prompt that starts with `FATAL_TOKEN`."""
    launch = ModelRunner.launch

    def faulty(self, plan):
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        is_last = rank == self.decoder.mesh.layout.replica_size - 1
        if is_last and any(c.position == 0 and c.token_ids[0] == FATAL_TOKEN for c in plan.chunks):
            if how == "raise":
                raise ZeroDivisionError("on purpose")
            supervisor._STEP_TIMEOUTS = 1
            threading.Event().wait()
        time.sleep(0.02)  # so that a request is still pending when a test acts
        return launch(self, plan)

    ModelRunner.launch = faulty
    return random_checkpoint()


if __name__ == "__main__":
    worker_loop._open = failing_checkpoint
    worker.main()
