import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from megarun.ops import cuda


@pytest.mark.slow
def test_every_kernel_compiles_for_hopper():
    script = Path(__file__).with_name("compile_for_hopper.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    backend = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    compiled = {line.split()[0] for line in run.stdout.splitlines()}
    assert compiled == set(re.findall(r"launch\(\s*\w+\.(\w+)", backend))
