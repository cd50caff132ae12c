import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megarun.ops import cuda

OLDEST_TRITON = Path(sys.prefix, "triton-floor")  # the one that the oldest allowed torch pins


def compile_for(card):
    """The names of the kernels."""
    command = [sys.executable, Path(__file__).with_name("compile_for_card.py"), str(card)]
    assert OLDEST_TRITON.is_dir(), "`make test` installs it"
    paths = os.pathsep.join([str(OLDEST_TRITON), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return {line.split()[0] for line in run.stdout.splitlines()}


@pytest.mark.slow
def test_every_kernel_compiles_for_hopper():
    backend = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert compile_for(90) == set(re.findall(r"launch\(\s*(?:\w+\.)?(\w+),\s", backend)) - {"self"}


@pytest.mark.slow
@pytest.mark.parametrize("card", [80, 86, 89, 100, 120])
def test_products_attention_and_recurrent_layers_fit_other_cards(card):
    assert {"linear", "attend", "scan"} <= compile_for(card)
