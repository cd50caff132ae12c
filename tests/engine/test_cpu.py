"""What is particular to running on a CPU: recorded steps, threads and cached machine code."""

import os
import subprocess
import sys
from unittest import mock

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from megarun.model.decoder import Stack
from megarun.ops.cpu.backend import CpuOps
from support.models import ARCHITECTURES, random_checkpoint, random_prompts, run_on

OPTIONS = {"max_tokens": 40, "seed": 1, "logprobs": 0}


class OnlyViews(TorchDispatchMode):
    """A recording would miss whatever PyTorch computed."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_constant = function.__name__.split(".")[0] in ("empty", "arange", "mul", "detach_")
        assert function.is_view or is_constant, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_decoding_is_replayed_with_the_same_bits(name):
    checkpoint, prompts = random_checkpoint(ARCHITECTURES[name]), random_prompts(5, 60)
    plain = CpuOps(2)
    plain.record = lambda work: (work(), work)
    expected = run_on(plain, checkpoint).generate(prompts, **OPTIONS)

    def run_watched(*args, original=Stack.__call__):
        with OnlyViews():
            return original(*args)

    llm = run_on(CpuOps(2), checkpoint)
    with mock.patch.object(Stack, "__call__", autospec=True, side_effect=run_watched) as stack:
        assert llm.generate(prompts, **OPTIONS) == expected
    assert stack.call_count == 2  # the prompts, and the step that is recorded


@pytest.mark.parametrize("name", ["llama", "latent-experts"])
def test_threads_change_no_bit_even_with_more_than_there_are_cores(name):
    checkpoint, prompts = random_checkpoint(ARCHITECTURES[name]), random_prompts(200, 60)
    one, *many = (run_on(CpuOps(n), checkpoint).generate(prompts, **OPTIONS) for n in (1, 3, 16))
    assert many == [one, one]


def run_a_kernel(**variables):
    program = (
        "import sys, torch; from megarun.ops.cpu.backend import CpuOps; ops = CpuOps();"
        "print(ops.argmax(torch.eye(3)[1:]).tolist(), ops.num_threads, 'numba' in sys.modules)"
    )
    return subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)


@pytest.mark.slow
def test_machine_code_is_cached_and_survives_damage(tmp_path):
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    assert run_a_kernel(**variables) == b"[1, 2] 1 True\n"
    assert run_a_kernel(**variables) == b"[1, 2] 1 False\n"
    (stored,) = tmp_path.glob("*/*/*")
    stored.write_bytes(stored.read_bytes()[:200])
    assert run_a_kernel(**variables) == b"[1, 2] 1 True\n"
    assert run_a_kernel(**variables | {"NUMBA_CACHE_DIR": str(stored)}) == b"[1, 2] 1 True\n"


@pytest.mark.slow
def test_a_program_may_end_just_as_its_threads_do():
    program = (
        "import torch; from megarun.ops.cpu.backend import CpuOps;"
        "x = torch.ones(64, 4096); CpuOps(32).add(x, x)"
    )
    for _ in range(3):
        assert subprocess.run([sys.executable, "-c", program]).returncode == 0
