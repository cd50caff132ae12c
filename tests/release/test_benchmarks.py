"""Nothing else runs the benchmarks, so a renamed function would break them unseen."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"
# That one needs a card as it is imported.
SCRIPTS = sorted(set(FOLDER.glob("*.py")) - {FOLDER / "gpu_measurements.py"})


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_benchmark_finds_all_that_it_imports(script, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    assert any(map(callable, runpy.run_path(str(script)).values()))
