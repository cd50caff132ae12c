"""What is particular to running on a CPU: replayed steps, and threads."""

import os
import subprocess
import sys
from unittest import mock

import numba
import pytest

from megarun.model.decoder import Layer
from support.backends import make_ops
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on

OPTIONS = {"max_tokens": 40, "seed": 1, "logprobs": 0}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_dense_decoding_is_replayed_with_the_same_bits(name):
    checkpoint, prompts = random_checkpoint(ARCHITECTURES[name]), random_prompts(5, 60)
    plain = make_ops("cpu")
    plain.repeatable = lambda owner, inputs, work: work()
    expected = run_on(plain, checkpoint).generate(prompts, **OPTIONS)

    llm = run_on(make_ops("cpu"), checkpoint)
    with mock.patch.object(Layer, "__call__", autospec=True, side_effect=Layer.__call__) as layer:
        assert llm.generate(prompts, **OPTIONS) == expected
    num_plain_steps = layer.call_count // checkpoint.config.num_layers
    # The prompts, the first step of decoding, and the one that is recorded.
    assert num_plain_steps == (40 if name == "latent-experts" else 3)


def test_threads_change_no_bit():
    prompts, results = random_prompts(200, 60), []
    for count in (1, numba.config.NUMBA_NUM_THREADS):
        ops = make_ops("cpu")
        numba.set_num_threads(count)
        ops.num_threads = count
        results.append(run_on(ops, random_checkpoint()).generate(prompts, **OPTIONS))
    assert results[0] == results[1]


@pytest.mark.slow
def test_the_users_thread_count_is_kept():
    program = (
        "import torch; from megarun.ops.cpu.backend import CpuOps;"
        "print(CpuOps().num_threads, CpuOps().num_threads, torch.get_num_threads())"
    )
    variables = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables) == b"1 1 1\n"
