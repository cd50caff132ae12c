"""From a path to a running model."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from megarun.checkpoint.loader import ConfigSource, PathLike, open_checkpoint
from megarun.checkpoint.random_shapes import random_checkpoint
from megarun.checkpoint.storage.files import check_unchanged
from megarun.distributed.layout import Layout
from megarun.engine.commands import Address
from megarun.engine.launch.environment import current_job
from megarun.engine.launch.launcher import MirrorEngine, start_ranks
from megarun.engine.launch.rendezvous import join
from megarun.engine.runner.builder import build_engine
from megarun.engine.runner.devices import chosen_dtype, unusable_card, uses_gpu, uses_plain_kernels
from megarun.engine.runner.host import fit_threads_to_quota, keep_forks_from_hanging
from megarun.engine.scheduler.messages import Engine
from megarun.llm import LLM
from megarun.model.sharding import check_layout
from megarun.self_check import load_proven
from megarun.settings import Settings
from megarun.text.tokenizer import MissingTokenizer
from megarun.urls import as_path
from megarun.util import collector_paused, progress_bar

logger = logging.getLogger(__name__)

_OPENING = (
    "tokenizer",
    "config",
    "base",
    "chat_template",
    "model_defaults",
    "revision",
    "ignore_settings",
    "average",
    "average_weights",
)


def load(
    model: PathLike | Sequence[PathLike],
    *,
    tokenizer: PathLike | None = None,
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    base: PathLike | None = None,
    chat_template: PathLike | None = None,
    model_defaults: bool = False,
    revision: str | None = None,
    ignore_settings: str | Sequence[str] | None = None,
    average: int | None = None,
    average_weights: Sequence[float] | None = None,
    progress: bool = True,
    **settings: Any,
) -> LLM:
    """Open a Megatron-LM, NeMo or Hugging Face checkpoint, by its path or hub id.

    `tokenizer` is a file, folder or hub id to use instead of the checkpoint's. `config` is a file
    or mapping of model settings that overrule the saved ones, or a list of them. `base` is the
    model under a LoRA adapter. `chat_template` is a file, or a template's text. `model_defaults`
    samples as generation_config.json says, where a request does not. `revision` is a branch, tag or
    commit on the hub. `ignore_settings` names saved settings that are known to leave the maths
    alone. `progress` allows bars on a terminal. The other keywords, such as `device`,
    `dtype`, `tp` and `max_length`, are the fields of `megarun.settings.Settings`.

    `average` opens the mean of that many saves of a run, ending at `model`; a list of paths is
    averaged too. `average_weights` has a number for each, oldest first.

    Under torchrun or Slurm, every process makes the same calls and gets the same results.
    """
    return _load(
        model,
        False,
        progress,
        tokenizer=tokenizer,
        config=config,
        base=base,
        chat_template=chat_template,
        model_defaults=model_defaults,
        revision=revision,
        ignore_settings=ignore_settings,
        average=average,
        average_weights=average_weights,
        **settings,
    )


def load_isolated(model: PathLike, **keywords: Any) -> LLM:
    """`load`, with the engine in a process of its own even if there is only one rank."""
    return _load(model, True, **keywords)


def load_shape(name: str, settings: Settings) -> LLM:
    """A well-known model's shape, with random weights."""
    checkpoint, layout, job = random_checkpoint(name), Layout.of(settings), current_job()
    check_layout(checkpoint.config, layout)
    if job or layout.num_ranks > 1:
        return LLM(checkpoint, start_ranks(name, settings, job), settings=settings)
    return LLM(checkpoint, build_engine(checkpoint, settings), settings=settings)


def follow(llm: LLM) -> bool:
    """Under torchrun or Slurm, let rank 0 make all further calls alone.

    On rank 0, or outside such a job, this returns False at once. The other ranks work for it
    until it closes `llm`, and then return True.
    """
    if isinstance(engine := llm.driver.engine, MirrorEngine):
        engine.follow()
    return isinstance(engine, MirrorEngine)


@collector_paused()
def _load(model: Any, is_isolated: bool, /, progress: bool = True, **keywords: Any) -> LLM:
    opening = {name: keywords.pop(name) for name in _OPENING if name in keywords}
    chosen, job = Settings(**keywords), current_job()
    fit_threads_to_quota()
    keep_forks_from_hanging()
    checkpoint = open_checkpoint(model, **opening, rounds_average=chosen.dtype == "auto")
    layout, model = Layout.of(chosen), model[-1] if isinstance(model, list | tuple) else model
    found = checkpoint.path, checkpoint.version, checkpoint.overrides
    is_on_hub = isinstance(model, str) and not as_path(model).expanduser().exists()
    address = Address(as_path(model), *found, opening.get("revision"), is_on_hub)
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

    def start(settings: Settings) -> LLM:
        engine: Engine
        with progress_bar("Loading", checkpoint.num_parameters, show=progress) as advance:
            if job or is_isolated or layout.num_ranks > 1:
                engine = start_ranks(address, settings, job, advance)
                # Each rank opened the files for itself, after this process did.
                with ExitStack() as on_failure:
                    on_failure.callback(engine.close)
                    check_unchanged(checkpoint.stamps)
                    on_failure.pop_all()
            else:
                engine = build_engine(checkpoint, settings, advance)
                check_unchanged(checkpoint.stamps)
        llm = LLM(checkpoint, engine, progress, settings)
        if is_leader:
            _say_what_was_chosen(llm, settings)
        return llm

    is_checked = chosen.self_check and uses_gpu(chosen) and not uses_plain_kernels(chosen)
    llm = load_proven(start, chosen) if is_checked else start(chosen)
    llm.frontend.may_sample_padding = checkpoint.may_have_padding
    llm.frontend.head = checkpoint.head
    return llm


def _say_what_was_chosen(llm: LLM, settings: Settings) -> None:
    on_gpu, count = uses_gpu(settings), Layout.of(settings).num_ranks
    dtype = str(chosen_dtype(settings) or llm.checkpoint.dtype).removeprefix("torch.")
    logger.info(
        "Running %s on %s in %s, with a cache of %d blocks and a context of %d tokens.",
        llm.name,
        f"{count} GPU{'s' * (count > 1)}" if on_gpu else "the CPU",
        settings.quantize or (f"FP8 ({settings.fp8})" if settings.fp8 else dtype),
        llm.stats.num_blocks,
        llm.max_length,
    )
    if on_gpu and dtype == "float32":
        logger.warning("In float32 a GPU's matrix units sit idle; dtype='bfloat16' is far faster.")
    if on_gpu and uses_plain_kernels(settings):
        logger.warning("With plain kernels, the last bits of an answer depend on its batch.")
    if settings.device == "auto" and (reason := unusable_card()):
        logger.warning("NOT USING THE GPU: %s. device='cpu' silences this.", reason)
