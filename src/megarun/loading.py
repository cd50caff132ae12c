"""From a path to a running model."""

import logging
from collections.abc import Sequence
from typing import Any

from megarun.checkpoint.opening import ConfigSource, PathLike, open_checkpoint
from megarun.engine.build import build_engine
from megarun.llm import LLM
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
    `device`, `dtype` and `max_length`, are the fields of `megarun.settings.Settings`.
    """
    chosen = Settings(**settings)
    checkpoint = open_checkpoint(model, tokenizer=tokenizer, config=config, base=base)
    if isinstance(checkpoint.tokenizer, MissingTokenizer):
        logger.warning(
            "Results will have no text, since there is %s.", checkpoint.tokenizer.problem
        )
    with progress_bar("Loading", checkpoint.num_parameters, show=progress) as advance:
        engine = build_engine(checkpoint, chosen, advance)
    return LLM(checkpoint, engine, progress)
