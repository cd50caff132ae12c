"""OpenAI's completion and chat requests. Every field of `Options` is accepted as an extra."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, TypeAdapter

from megarun.errors import OptionError, refuse_unknown
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols.limits import MAX_ECHOED_TOKENS, check_limit
from megarun.protocols.translation import (
    encode,
    encode_chat,
    end_string_options,
    split_prompts,
)
from megarun.protocols.wire import Wire

# These say who is asking, or how to bill or cache. None changes the answer.
_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "parallel_tool_calls", "prediction"),
)
# Features that megarun lacks, each with the values that turn it off.
_ONLY_WHEN_OFF: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_OPTIONS = {
    name: field
    for name, field in Options.__dataclass_fields__.items()
    if name not in ("logprobs", "prompt_logprobs", "full_logprobs")
}


def _document_options(schema: dict[str, Any]) -> None:
    for name, field in _OPTIONS.items():
        kind: Any = str | list[str] if name == "stop" else field.type
        described = {"description": field.metadata["help"]}
        schema["properties"][name] = TypeAdapter(kind).json_schema() | described


class GenerationRequest(Wire):
    model_config = ConfigDict(extra="allow", json_schema_extra=_document_options)
    field_names: ClassVar[Mapping[str, str]] = {}

    model: str = Field("", description="Any name: a server has one model.")
    stream: bool = False
    stream_options: dict[str, Any] = Field({}, description="Reads include_usage.")
    end_strings: list[str] = Field(
        [], fail_fast=True, description="NeMo's stop strings, which stay in the text."
    )
    best_of: int | None = Field(None, description="Must equal n. For a search, use num_beams.")

    def _options(self, **own: Any) -> Options:
        extra = dict(self.model_extra or {})
        for name in _BOOKKEEPING:
            extra.pop(name, None)
        for name, off in _ONLY_WHEN_OFF.items():
            if extra.pop(name, off[0]) not in off:
                raise OptionError(f"{name} is not supported")
        refuse_unknown(
            "field", [name[:64] for name in extra], [*type(self).model_fields, *_OPTIONS]
        )
        if extra.get("top_k") == -1:  # how vLLM's clients turn it off
            del extra["top_k"]
        if extra.get("stop") in ("", []):
            del extra["stop"]
        ends = end_string_options(self.end_strings)
        if ends and "stop" in extra:
            raise OptionError("stop and end_strings cannot both be set")
        options = Options(**ends | extra | {k: v for k, v in own.items() if v is not None})
        if extra.get("max_tokens", options.max_tokens) != options.max_tokens:
            raise OptionError("max_tokens and max_completion_tokens differ; send one of them")
        if self.best_of not in (None, options.n):
            raise OptionError("best_of must equal n; to search for the best, use num_beams")
        return options


class CompletionRequest(GenerationRequest):
    prompt: str | list[Any] = Field(description="Text or a list of ids, or a list of those.")
    echo: bool = False
    logprobs: int | bool = Field(False, description="How many alternatives to report.")

    def translate(self, llm: LLM) -> tuple[list[list[int]], Options]:
        # NeMo's server takes a flag here, and OpenAI's a count.
        num_top = None if self.logprobs is False else 0 if self.logprobs is True else self.logprobs
        options = self._options(logprobs=num_top, prompt_logprobs=num_top if self.echo else None)
        prompts = [encode(llm, each, options.add_bos) for each in split_prompts(llm, self.prompt)]
        if self.echo:
            num_echoed = sum(map(len, prompts)) * options.n
            check_limit("the size of echo (prompt tokens times n)", num_echoed, MAX_ECHOED_TOKENS)
        return prompts, options


class ChatRequest(GenerationRequest):
    field_names = {"logprobs": "top_logprobs"}  # noqa: RUF012

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})

    def translate(self, llm: LLM) -> tuple[list[list[int]], Options]:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true")
        num_top = self.top_logprobs if self.logprobs else None
        options = self._options(max_tokens=self.max_completion_tokens, logprobs=num_top)
        is_given = "add_generation_prompt" in self.model_fields_set
        variables = {"add_generation_prompt": self.add_generation_prompt} if is_given else {}
        messages = [_plain_message(message) for message in self.messages]
        prompt = encode_chat(llm, messages, variables | self.chat_template_kwargs)
        prompt = encode(llm, prompt, options.add_bos)
        if options.max_tokens is None:
            options = options.replace(max_tokens=max(1, llm.max_length - len(prompt)))
        return [prompt], options


def _plain_message(message: dict[str, Any]) -> dict[str, Any]:
    """Templates know no developer role."""
    return message | {"role": "system"} if message.get("role") == "developer" else message
