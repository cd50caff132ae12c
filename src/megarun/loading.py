"""From a path to a running model."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megarun.checkpoint.opening import ConfigSource, PathLike, open_checkpoint
from megarun.checkpoint.types import Checkpoint
from megarun.collector import collector_paused
from megarun.engine.build import build_engine
from megarun.engine.messages import Engine
from megarun.launch.job import current_job
from megarun.launch.meeting import join
from megarun.launch.mirror import MirrorEngine
from megarun.launch.starting import start_ranks
from megarun.llm import LLM
from megarun.model.layouts import check_layout
from megarun.parallel.layout import Layout
from megarun.progress import progress_bar
from megarun.settings import Settings
from megarun.text.tokenizer import MissingTokenizer

logger = logging.getLogger(__name__)


def load(
    model: PathLike,
    *,
    tokenizer: PathLike | None = None,
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    base: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> LLM:
    """Open a Megatron-LM, NeMo or Hugging Face checkpoint, by its path or hub id.

    `tokenizer` is a file, folder or hub id to use instead of the checkpoint's. `config` is a file
    or mapping of model settings that overrule the saved ones, or a list of them. `base` is the
    model under a LoRA adapter. `progress` allows bars on a terminal. The other keywords, such as
    `device`, `dtype`, `tp` and `max_length`, are the fields of `megarun.settings.Settings`.

    Under torchrun or Slurm, every process makes the same calls and gets the same results.
    """
    return _load(model, False, tokenizer, config, base, progress, **settings)


def load_isolated(model: PathLike, **keywords: Any) -> LLM:
    """`load`, with the engine in a process of its own even if there is only one rank."""
    return _load(model, True, **keywords)


def follow(llm: LLM) -> bool:
    """Under torchrun or Slurm, let rank 0 make all further calls alone.

    On rank 0, or outside such a job, this returns False at once. The other ranks work for it
    until it closes `llm`, and then return True.
    """
    if isinstance(engine := llm.driver.engine, MirrorEngine):
        engine.follow()
    return isinstance(engine, MirrorEngine)


@collector_paused()
def _load(
    model: PathLike,
    is_isolated: bool,
    /,
    tokenizer: PathLike | None = None,
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    base: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> LLM:
    chosen, job = Settings(**settings), current_job()
    open_at = partial(open_checkpoint, tokenizer=tokenizer, config=config, base=base)
    checkpoint, layout = open_at(model), Layout.of(chosen)
    check_layout(checkpoint.config, layout)
    is_leader = job is None or job.rank == 0
    if is_leader and isinstance(checkpoint.tokenizer, MissingTokenizer):
        logger.warning(
            "Results will have no text, since there is %s.", checkpoint.tokenizer.problem
        )
    if job and job.size == 1:
        join(job)  # for the default process group; any further ranks start here
        job = None
    progress = progress and is_leader
    with progress_bar("Loading", checkpoint.num_parameters, show=progress) as advance:
        engine: Engine
        if job or is_isolated or layout.num_ranks > 1:
            reopen = partial(_reopen, open_at, model, checkpoint.path)
            engine = start_ranks(reopen, chosen, job, advance)
        else:
            engine = build_engine(checkpoint, chosen, advance)
    return LLM(checkpoint, engine, progress)


def _reopen(open_at: Callable[[PathLike], Checkpoint], model: PathLike, found: Path) -> Checkpoint:
    """What was `found` for `model` before, even if training has saved a later iteration since."""
    checkpoint = open_at(model)
    return checkpoint if checkpoint.path.name == found.name else open_at(found)
