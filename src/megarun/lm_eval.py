"""`python -m megarun.lm_eval`: lm-evaluation-harness's command line, with `--model megarun`."""

from importlib import import_module

from megarun.cli.terminal import run_program
from megarun.jobs.eval.benchmarks import require_harness


def _run_harness() -> None:
    require_harness()
    import_module("megarun.jobs.eval.harness")  # registers the model
    import_module("lm_eval.__main__").cli_evaluate()


if __name__ == "__main__":
    run_program(_run_harness)
