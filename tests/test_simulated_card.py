"""A sample of the `gpu` tests, on the simulated card. All of them would take hours there."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import simulated_card

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the `gpu` tests run on the card"),
]

# Each file, with words that pick its cases as pytest's `-k` does.
ENGINE = {
    "engine/test_card.py": "not (hybrid or gates or sparse or beside or shared or [pp] or [cp])",
    "engine/test_backends.py": "test_logits and bfloat16",
}
KERNELS = {
    "engine/test_self_check.py": "",
    "ops/test_packing.py": "bfloat16",
    "ops/test_layer_kernels.py": "bfloat16 and not any_chunks",
    "ops/test_kernels.py": "bfloat16 and any_batch",
    "ops/test_attention.py": "bfloat16 and (700 or crowd)",
}


@pytest.mark.parametrize("sample", [ENGINE, KERNELS], ids=["engine", "kernels"])
def test_on_the_simulated_card(sample):
    files = {Path(__file__).parent / name: words for name, words in sample.items()}
    picks = [f"({file.name} and ({words or file.name}))" for file, words in files.items()]
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-k", " or ".join(picks), "--tb=short"]
    command += ["-p", "no:cacheprovider", *files]
    run = subprocess.run(command, env=simulated_card.environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(f"{file.name} ." in run.stdout for file in files), "the words pick nothing"
