"""Runs tasks of lm-evaluation-harness on a model that is already loaded."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from megarun.errors import EngineError, MegarunError, OptionError
from megarun.llm import LLM


def require_harness() -> None:
    if not find_spec("lm_eval"):
        raise OptionError("tasks need lm-eval; add it with: pip install 'megarun[eval]'")


class Benchmarks:
    """`choices` are keywords of `lm_eval.simple_evaluate`. Each task's data is loaded once."""

    def __init__(self, names: Sequence[str], include_path: Path | None, **choices: Any) -> None:
        require_harness()
        from lm_eval.tasks import TaskManager

        if include_path and not include_path.is_dir():
            raise OptionError(f"--include-path takes a folder of tasks, and {include_path} is none")
        self.names = list(dict.fromkeys(names))
        self.choices = {name: value for name, value in choices.items() if value is not None}
        own = (
            TaskManager(include_path=include_path, include_defaults=False) if include_path else None
        )
        # Listing the harness's own thousands of tasks takes seconds.
        is_enough = own and set(names) <= set(own.all_tasks) and not own.all_groups
        self._manager = own if is_enough else TaskManager(include_path=include_path)
        for name in (name for name in names if name not in self._manager.all_tasks):
            close = get_close_matches(name, self._manager.all_tasks, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "`lm_eval ls tasks` lists them"
            raise OptionError(f"unknown task {name!r}; {hint}")
        self._tasks = {}
        for name in self.names:
            with _blamed_on(name):
                loaded = self._manager.load([name])
            groups = loaded["groups"]
            self._tasks[name] = [groups[name]] if name in groups else [*loaded["tasks"].values()]

    def run(self, llm: LLM, name: str, padding_ids: range) -> dict[str, dict[str, float]]:
        """The metrics of the task, or of a group and each of its tasks."""
        from lm_eval import simple_evaluate

        from megarun.jobs.eval.harness import HarnessModel

        with _blamed_on(name):
            found = simple_evaluate(
                HarnessModel(llm, padding_ids=padding_ids, progress=False),
                tasks=self._tasks[name],
                task_manager=self._manager,
                log_samples=False,
                bootstrap_iters=1000,
                **self.choices,
            )
        return {
            task: {
                metric.removesuffix(",none"): float(value)
                for metric, value in values.items()
                if "," in metric and isinstance(value, int | float)
            }
            for task, values in found["results"].items()
        }


@contextmanager
def _blamed_on(task: str) -> Iterator[None]:
    """The harness raises errors of every kind, and prints bars and notes for each save anew."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with Path(os.devnull).open("w") as sink, redirect_stdout(sink), redirect_stderr(sink):
            yield
    except (MegarunError, EngineError):
        raise
    except Exception as error:
        raise MegarunError(f"lm-eval failed on the task {task}: {error!r}") from error
    finally:
        logger.setLevel(level)
