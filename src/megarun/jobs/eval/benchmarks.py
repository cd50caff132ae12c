"""Runs tasks of lm-evaluation-harness on a model that is already loaded."""

import hashlib
import logging
import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from pprint import pformat
from typing import Any

from megarun.errors import EngineError, MegarunError, OptionError
from megarun.llm import LLM

_SEED, _FEWSHOT_SEED = 0, 1234  # the harness's defaults
_DOCUMENTS_AT_ONCE = 1024


def require_harness() -> None:
    if not find_spec("lm_eval"):
        raise OptionError("tasks need lm-eval; add it with: pip install 'megarun[eval]'")


class Benchmarks:
    """`choices` are the harness's limit, num_fewshot and apply_chat_template. Data loads once."""

    def __init__(self, names: Sequence[str], include_path: Path | None, **choices: Any) -> None:
        require_harness()
        from lm_eval.tasks import TaskManager

        if include_path and not include_path.is_dir():
            raise OptionError(f"--include-path takes a folder of tasks, and {include_path} is none")
        self.choices = {name: value for name, value in choices.items() if value is not None}
        own = (
            TaskManager(include_path=include_path, include_defaults=False) if include_path else None
        )
        # Listing the harness's own thousands of tasks takes seconds.
        is_enough = own and set(names) <= set(own.all_tasks) and not own.all_groups
        manager = own if own and is_enough else TaskManager(include_path=include_path)
        for name in (name for name in names if name not in manager.all_tasks):
            close = get_close_matches(name, manager.all_tasks, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "`lm_eval ls tasks` lists them"
            raise OptionError(f"unknown task {name!r}; {hint}")
        self._tasks = {}
        for name in dict.fromkeys(names):
            with _blamed_on(name):
                random.seed(_SEED)  # some tasks shuffle as they load
                self._tasks[name] = manager.load([name])
        self.recipes = {name: _recipe_of(loaded) for name, loaded in self._tasks.items()}

    def run(
        self, llm: LLM, name: str, padding_ids: range, adapter: str | None
    ) -> dict[str, dict[str, float]]:
        """The metrics of the task, or of a group and each of its tasks."""
        from lm_eval import evaluate

        from megarun.jobs.eval.harness import HarnessModel

        # As the harness's command line sets up, but without its seconds spent on git and pip.
        random.seed(_SEED)
        for task in self._tasks[name]["tasks"].values():
            own, wanted = task.get_config("num_fewshot"), self.choices.get("num_fewshot")
            task.set_config("num_fewshot", own or 0 if wanted is None or own == 0 else wanted)
            task.set_fewshot_seed(_FEWSHOT_SEED)
        is_chat = bool(self.choices.get("apply_chat_template"))
        with _blamed_on(name):
            found = evaluate(
                HarnessModel(llm, adapter=adapter, padding_ids=padding_ids, progress=False),
                self._tasks[name],
                limit=self.choices.get("limit"),
                apply_chat_template=is_chat,
                fewshot_as_multiturn=is_chat,
                log_samples=False,
                bootstrap_iters=1000,
            )
        return {
            task: {
                metric.removesuffix(",none"): float(value)
                for metric, value in values.items()
                if "," in metric and isinstance(value, int | float)
            }
            for task, values in found["results"].items()
        }


def _recipe_of(loaded: dict[str, Any]) -> str:
    """What the tasks' files and data say, so that an edited task is measured again."""
    digest = hashlib.sha256()
    for task in loaded["tasks"].values():
        for split in (getattr(task, "dataset", None) or {}).values():
            for start in range(0, len(split), _DOCUMENTS_AT_ONCE):
                digest.update(ascii(split[start : start + _DOCUMENTS_AT_ONCE]).encode())
    configs = {
        name: {key: value for key, value in task.dump_config().items() if key != "metadata"}
        for name, task in loaded["tasks"].items()
    }
    # A function that the harness cannot show as source has an address, which varies between runs.
    return re.sub(r" at 0x\w+", "", pformat(configs)) + digest.hexdigest()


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
