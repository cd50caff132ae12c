"""OpenAI's completion and chat requests. Every field of `Options` is accepted as an extra."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from megarun.engine.frontend.tasks import Generation
from megarun.errors import OptionError, refuse_unknown
from megarun.options import Options
from megarun.protocols import translation
from megarun.protocols.replies import Served
from megarun.protocols.translation import check_limit, end_string_options, named_as, split_prompts
from megarun.protocols.wire import Wire, without_idle_fields
from megarun.text.chat import render_chat
from megarun.text.long_texts import encode_in_parts
from megarun.text.tokenizer import Tokenizer

_ANY_OBJECT = {"type": "object"}
# By vLLM's name, in `structured_outputs` or after `guided_`.
_CONSTRAINTS = {"json": "json_schema", "regex": "regex", "choice": "one_of", "grammar": "grammar"}

# These say who is asking, or how to bill, cache or deliver, or they concern images or routes that
# are refused anyway, or they are hints that only OpenAI's own models take.
_BOOKKEEPING = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"),
    *("prompt_cache_retention", "parallel_tool_calls", "prediction", "session_id"),
    *("stream_interval", "guided_decoding_backend", "mm_processor_kwargs", "media_io_kwargs"),
    *("return_mm_kwargs", "return_token_offsets", "prompt_cache_options", "verbosity"),
)
# Features that megarun lacks, each with the values that turn it off.
_ONLY_WHEN_OFF: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "tools": ([],),  # these two are fields of a chat
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "truncation_side": ("left",),
    "routed_experts_prompt_start": (0,),
    **dict.fromkeys(("early_stopping", "watermarking", "return_prompt_text"), (False,)),
    **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("vllm_xargs", "kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("chat_template", "guided_whitespace_pattern", "structural_tag"), ()),
    **dict.fromkeys(("prompt_embeds", "repetition_detection", "audio", "web_search_options"), ()),
}
_OPTIONS = {
    name: field
    for name, field in Options.__dataclass_fields__.items()
    if name not in ("logprobs", "prompt_logprobs", "full_logprobs")
}
_WIRE_TYPES = {"stop": str | list[str], "json_schema": dict[str, Any] | str}
_CHAT_ARGUMENTS = ("tools", "tool_choice", "parallel_tool_calls", "split_reasoning")


class SchemaFormat(Wire):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(None, description="A schema is always enforced.")


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None
    schema_: Any = Field(None, alias="schema", description="Refused: it belongs in json_schema.")

    def as_schema(self) -> dict[str, Any] | None:
        if self.type == "json_object" and (self.json_schema or self.schema_):
            raise OptionError(
                "response_format: json_object takes no schema; use the type json_schema, and put "
                "the schema in json_schema.schema"
            )
        if self.type != "json_schema":
            return _ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            raise OptionError("response_format.json_schema is required")
        return self.json_schema.schema_


class VllmFields(Wire):
    """Those that are not options under the same name."""

    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] = Field({}, description="json, regex, choice or grammar.")
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = Field(True, description="No effect: none is added.")
    use_beam_search: bool = Field(False, description="A search of width n.")
    prompt_logprobs: int | None = Field(None, ge=0)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = Field(None, min_length=1, max_length=256)

    def options_by_field(self) -> dict[str, tuple[str, Any]]:
        """The option that each given field stands for, and its value."""
        skips = self.skip_special_tokens
        schema = self.response_format.as_schema() if self.response_format else None
        fields = {
            "skip_special_tokens": ("keep_special_tokens", None if skips is None else not skips),
            "include_stop_str_in_output": ("keep_stop", self.include_stop_str_in_output),
            "response_format": ("json_schema", schema),
        }
        structured = {name: value for name, value in self.structured_outputs.items() if value}
        structured.pop("disable_fallback", None)  # there is no other backend to fall back on
        if structured.pop("json_object", None):
            fields["structured_outputs.json_object"] = "json_schema", _ANY_OBJECT
        refuse_unknown("field of structured_outputs", [n[:64] for n in structured], _CONSTRAINTS)
        for name, option in _CONSTRAINTS.items():
            fields[f"structured_outputs.{name}"] = option, self.structured_outputs.get(name)
            fields[f"guided_{name}"] = option, getattr(self, f"guided_{name}")
        return {field: pair for field, pair in fields.items() if pair[1] is not None}


def _document_options(schema: dict[str, Any]) -> None:
    for name, field in _OPTIONS.items():
        kind: Any = _WIRE_TYPES.get(name, field.type)
        described = {"description": field.metadata["help"]}
        schema["properties"][name] = TypeAdapter(kind).json_schema() | described


class GenerationRequest(VllmFields):
    model_config = ConfigDict(extra="allow", json_schema_extra=_document_options)
    field_names: ClassVar[Mapping[str, str]] = {}

    model: str = Field("", description="An adapter's name; without adapters, any name.")
    stream: bool = False
    stream_options: dict[str, Any] = Field(
        {}, description="Reads include_usage and continuous_usage_stats."
    )
    end_strings: list[str] = Field(
        [], fail_fast=True, description="NeMo's stop strings, which stay in the text."
    )
    best_of: int | None = Field(None, description="Must equal n. For a search, use num_beams.")

    def tasks(self, served: Served, field_names: Mapping[str, str] = {}) -> list[Generation]:
        """Checked against the limits. `field_names` are a protocol's that became this request."""
        translated = self.options_by_field()
        own_names = {option: field for field, (option, _) in translated.items()}
        if adapter := served.adapter_named(self.model):
            translated["model"] = "adapter", adapter
        with named_as({**self.field_names, **own_names, **field_names}):
            tasks = self._tasks(served, translated)
        translation.check_reply_size(tasks, served.llm.vocab_size)
        return tasks

    def _tasks(self, served: Served, translated: dict[str, tuple[str, Any]]) -> list[Generation]:
        raise NotImplementedError

    def _options(self, translated: dict[str, tuple[str, Any]], **own: Any) -> Options:
        """`translated` has, by field, the option that it stands for and its value."""
        given = without_idle_fields(self.model_extra or {}, _BOOKKEEPING, _ONLY_WHEN_OFF)
        refuse_unknown("field", [n[:64] for n in given], [*type(self).model_fields, *_OPTIONS])
        if given.get("top_k") == -1:  # how vLLM's clients turn it off
            given["top_k"] = 0
        if given.get("thinking_token_budget") == -1:
            del given["thinking_token_budget"]
        if given.get("stop") in ("", []):
            del given["stop"]
        if self.use_beam_search:
            given = {"num_beams": given.get("n", 1), "temperature": 0} | given
        for field, (option, value) in translated.items():
            if given.setdefault(option, value) != value:
                other = next(f for f, (o, _) in translated.items() if o == option)
                other = option if other == field else other
                raise OptionError(f"`{other}` and `{field}` differ; send one of them")
        ends = end_string_options(self.end_strings)
        if ends and "stop" in given:
            raise OptionError("stop and end_strings cannot both be set")
        options = Options(**ends | given | own)
        translation.check_options(options)
        if self.best_of not in (None, options.n):
            raise OptionError("best_of must equal n; to search for the best, use num_beams")
        if self.stream and (self.prompt_logprobs is not None or options.expert_routes):
            raise OptionError("prompt_logprobs and expert_routes do not work with stream")
        return options


class CompletionRequest(GenerationRequest):
    prompt: str | list[Any] = Field(description="Text or a list of ids, or a list of those.")
    echo: bool = False
    logprobs: int | bool = Field(False, description="How many alternatives to report.")

    def _tasks(self, served: Served, translated: dict[str, tuple[str, Any]]) -> list[Generation]:
        # NeMo's server takes a flag here, and OpenAI's a count.
        num_top = None if self.logprobs is False else 0 if self.logprobs is True else self.logprobs
        in_prompt = [num_top if self.echo else None, self.prompt_logprobs]
        if self.add_special_tokens is False:
            translated["add_special_tokens"] = "add_bos", False
        options = self._options(
            translated,
            logprobs=num_top,
            prompt_logprobs=max((count for count in in_prompt if count is not None), default=None),
        )
        llm = served.llm
        tasks = [llm.frontend.generate(each, options) for each in split_prompts(self.prompt)]
        if self.echo or self.return_token_ids:
            num_echoed = sum(len(task.request.prompt) for task in tasks) * options.n
            what = "the size of echo (prompt tokens times n)"
            check_limit(what, num_echoed, translation.MAX_ECHOED_TOKENS)
        return tasks


class ChatFields(Wire):
    """What decides a chat's prompt."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = Field(None, max_length=64, description="For the template.")
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    def token_ids(self, tokenizer: Tokenizer, add_special_tokens: bool = False) -> list[int]:
        """Even of a chat that is longer than the context."""
        text = self._render(tokenizer)
        check_limit("the length of the chat's text", len(text), translation.MAX_TOKENIZE_CHARACTERS)
        token_ids = encode_in_parts(tokenizer, text, add_special_tokens=False)
        bos = _added_bos(tokenizer) if add_special_tokens else []
        return token_ids if token_ids[:1] == bos else bos + token_ids

    def _render(self, tokenizer: Tokenizer) -> str:
        variables = ({"tools": self.tools} if self.tools else {}) | self._variables()
        return render_chat(tokenizer, self._conversation(), **variables)

    def _conversation(self) -> list[dict[str, Any]]:
        """Templates know no developer role."""
        return [
            message | {"role": "system"} if message.get("role") == "developer" else message
            for message in self.messages
        ]

    def _variables(self) -> dict[str, Any]:
        names = {"add_generation_prompt", "continue_final_message", "documents"}
        variables = {name: getattr(self, name) for name in names & self.model_fields_set}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | self.chat_template_kwargs


class ChatRequest(ChatFields, GenerationRequest):
    model_config = GenerationRequest.model_config
    field_names = {"logprobs": "top_logprobs"}  # noqa: RUF012

    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool | None = Field(
        None, description="False leaves the reasoning out of the reply."
    )
    echo: bool = Field(False, description="Repeat the last message, if it is the assistant's.")

    def _tasks(self, served: Served, translated: dict[str, tuple[str, Any]]) -> list[Generation]:
        options = self._chat_options(served, translated)
        asks_for_parts = (
            self.tools
            or self.tool_choice not in ("auto", "none")
            or self.include_reasoning is not None
            or self.reasoning_effort
            or options.constraint_name
            or options.thinking_token_budget is not None
        )
        for name in self.chat_template_kwargs.keys() & _CHAT_ARGUMENTS:
            raise OptionError(f"{name} belongs beside messages, not in chat_template_kwargs")
        task = served.llm.frontend.chat(
            self._conversation(),
            options,
            split_reasoning=bool(asks_for_parts or served.splits_reasoning),
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            **self._variables(),
        )
        return [task]

    def _chat_options(self, served: Served, translated: dict[str, tuple[str, Any]]) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise OptionError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens is not None:
            translated["max_completion_tokens"] = "max_tokens", self.max_completion_tokens
        if self.add_special_tokens and _added_bos(served.llm.tokenizer):
            translated["add_special_tokens"] = "add_bos", True
        num_top = self.top_logprobs if self.logprobs else None
        options = self._options(translated, logprobs=num_top, prompt_logprobs=self.prompt_logprobs)
        if options.max_tokens is not None:
            return options
        most = min(served.llm.max_length, translation.most_tokens_to_report(options))
        return options.replace(max_tokens=max(most, options.min_tokens), clamp_max_tokens=True)


def _added_bos(tokenizer: Tokenizer) -> list[int]:
    return [i for i in tokenizer.encode("", add_special_tokens=True)[:1] if i == tokenizer.bos_id]
