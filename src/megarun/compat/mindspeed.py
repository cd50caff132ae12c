"""MindSpeed-LLM's MegatronModuleForCausalLM and GPTModelInfer."""

import logging
import os
from argparse import Namespace
from dataclasses import fields
from typing import Any, Self

import torch

from megarun.checkpoint.loader import PathLike
from megarun.compat.megatron_lm import current_args, get_args, initialize_megatron, load_model
from megarun.compat.mindspeed_generation import (
    GenerateCall,
    Keywords,
    Prompter,
    TransformersView,
    first_id,
    marker_in,
)
from megarun.compat.shared import from_rank_0, seed_stream
from megarun.errors import OptionError, summarize
from megarun.llm import LLM

__all__ = ["GPTModelInfer", "MegatronModuleForCausalLM", "get_args", "initialize_megatron"]

logger = logging.getLogger(__name__)


class MegatronModuleForCausalLM:
    """Made by `from_pretrained`. A keyword holds for its own call only."""

    def __init__(self, llm: LLM, args: Namespace) -> None:
        self.llm = llm
        self.args = args
        self.tokenizer = TransformersView(llm.tokenizer)
        self._seeds = seed_stream(args.seed)

    @classmethod
    def from_pretrained(
        cls,
        model_provider: Any = None,
        pretrained_model_name_or_path: PathLike | None = None,
        **kwargs: Any,
    ) -> "GPTModelInfer":
        """Keywords overwrite Megatron's arguments. `model_provider` is never called."""
        if isinstance(model_provider, str | os.PathLike):
            raise OptionError("the first argument is model_provider, and the path is the second")
        args = current_args()
        vars(args).update(
            kwargs, load=pretrained_model_name_or_path or kwargs.get("load", args.load)
        )
        return GPTModelInfer(load_model(args), args)

    @property
    def infer_model(self) -> Self:
        return self

    def eval(self) -> Self:
        return self

    def generate(self, input_ids: Any = None, broadcast: bool = False, **kwargs: Any) -> Any:
        """docs/migrating.md lists the keywords, and the shape that each gives the result."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        names = [field.name for field in fields(Keywords) if field.name in given]
        keywords = Keywords(**{name: given.pop(name) for name in names})
        seeds = seed_stream(given.pop("seed")) if "seed" in given else self._seeds
        tokenizer, chosen_ends = given.get("tokenizer", self.tokenizer), given.get("eos_token_id")
        prompter = self._prompter(given)
        end_ids = _as_ids(chosen_ends) or prompter.template_end_ids or self._end_ids(tokenizer)
        prompts = _rows(prompter, input_ids, broadcast)
        call = GenerateCall(self.llm, tokenizer, keywords, prompts, end_ids, seeds)
        return call.stream() if keywords.stream else call.finish()

    def score(
        self,
        input_ids: Any = None,
        placeholder_token: str | None = None,
        reward_tokens: list[str] | None = None,
        broadcast: bool = False,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """For each row, the first reward token's probability at each `placeholder_token`."""
        marker = placeholder_token or self.args.placeholder_token
        rewards = reward_tokens or self.args.reward_tokens
        if not (marker and rewards):
            raise OptionError(f"{'reward_tokens' if marker else 'placeholder_token'} is required")
        tokenizer = kwargs.get("tokenizer") or self.tokenizer
        prompts = _rows(self._prompter(kwargs), input_ids, broadcast)
        reward_ids = [first_id(tokenizer, token) for token in rewards]
        is_ours = tokenizer is self.tokenizer
        marker = marker_in(tokenizer, prompts, marker) if is_ours else first_id(tokenizer, marker)
        return list(map(torch.tensor, self.llm.step_rewards(prompts, marker, reward_ids)))

    def _prompter(self, kwargs: dict[str, Any]) -> Prompter:
        # No row is ever padded, so `pad_token_id` has nothing to change.
        known = {"tokenizer", "hf_chat_template", "prompt_type", "enable_thinking"}
        known |= {f"{role}_token_id" for role in ("bos", "eos", "pad")}
        if unknown := sorted(kwargs.keys() - known):
            logger.warning("No effect: the keywords %s.", summarize(unknown))
        return Prompter(
            kwargs.get("tokenizer") or self.tokenizer,
            kwargs.get("hf_chat_template", self.args.hf_chat_template),
            kwargs.get("prompt_type", self.args.prompt_type),
            _as_ids(kwargs.get("bos_token_id")),
            bool(kwargs.get("enable_thinking", getattr(self.args, "enable_thinking", None))),
        )

    def _end_ids(self, tokenizer: Any) -> list[int]:
        own, end_ids = self.llm.tokenizer, _as_ids(tokenizer.eos_token_id)
        if not end_ids:
            raise OptionError("the tokenizer has no end token; pass eos_token_id")
        return sorted(own.end_ids) if end_ids == [own.eos_id] else end_ids


class GPTModelInfer(MegatronModuleForCausalLM):
    """What `from_pretrained` returns. It is its own `infer_model`."""


def _rows(prompter: Prompter, input_ids: Any, broadcast: bool) -> list[Any]:
    return prompter.rows(from_rank_0(input_ids) if broadcast else input_ids)


def _as_ids(value: Any) -> list[int]:
    return [] if value is None else list(torch.as_tensor(value).reshape(-1).tolist())
