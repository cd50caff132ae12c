"""What an installed copy holds, and what it loads."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def test_the_wheel_has_every_file_of_the_package_and_no_other(tmp_path):
    source = tmp_path / "source"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = filter(Path.is_file, (source / "src").rglob("*"))
    expected = {path.relative_to(source / "src").as_posix() for path in files}

    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("megarun.cli", {"torch", "numba", "numpy", "fastapi"}),
        ("megarun.loader", {"fastapi", "uvicorn", "transformers", "ray", "hydra", "grpc"}),
    ],
)
def test_importing_loads_nothing_that_it_does_not_need(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert module in loaded
    assert not unwanted.intersection(loaded)
