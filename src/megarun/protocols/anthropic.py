"""Anthropic's Messages, as a translation onto OpenAI's chat."""

import json
import re
import reprlib
import uuid
from typing import Any, Literal

from pydantic import ConfigDict, Field

from megarun.errors import OptionError, PromptError, refuse_unknown
from megarun.protocols.openai import ChatRequest
from megarun.protocols.replies import Block, BlockReply, Event, Json, Served
from megarun.protocols.translation import assistant_call, function_tool, joined_text
from megarun.protocols.wire import Problem, Wire, with_extras, without_idle_fields

_BOOKKEEPING = (
    *("metadata", "service_tier", "cache_control", "inference_geo", "context_management"),
    *("speed", "diagnostics", "user_profile_id", "workspace_id"),
)
_ONLY_WHEN_OFF = {"container": (), "mcp_servers": ([],), "n": (1,), "logprobs": (False,)}
_FIELD_NAMES = {"stop": "stop_sequences", "thinking_token_budget": "budget_tokens"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Clients offer these unasked, and a model may always leave a tool unused.
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "tool_search_tool_")
# Claude Code's is new in each request, so no prefix would ever come from the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]

    def as_chat_messages(self) -> list[Json]:
        """Each result of a tool is a message of its own."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results, texts, thoughts, calls = [], [], [], []
        for block in self.content:
            match block:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case {"type": "thinking", "thinking": str(text)}:
                    thoughts.append(text)
                case {"type": "redacted_thinking"}:  # only Anthropic can read it
                    pass
                case {"type": "tool_use", "id": str(key), "name": str(name), "input": dict(given)}:
                    calls.append(assistant_call(key, name, given))
                case {"type": "tool_result", "tool_use_id": str(key)}:
                    text = _result_text(block.get("content") or "")
                    results.append({"role": "tool", "tool_call_id": key, "content": text})
                case _:
                    raise PromptError(f"this block is not supported: {reprlib.repr(block)}")
        own = {"role": self.role, "content": "".join(texts), "tool_calls": calls or None}
        own["reasoning_content"] = "".join(thoughts) or None
        return results + ([] if results and not texts else [own])


def _result_text(content: Any) -> str:
    """Every tool is in the prompt already, so a reference to one need only name it."""
    parts = []
    for part in content if isinstance(content, list) else [{"text": content}]:
        match part:
            case {"type": "tool_reference", "tool_name": str(name)}:
                parts.append({"text": f"{name}\n"})
            case _:
                parts.append(part)
    return joined_text(parts, "a tool_result")


class ToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputFormat(Wire):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class Thinking(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class MessagesRequest(Wire):
    """Other fields are those of a chat, such as `temperature` and `top_k`."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: str | list[dict[str, Any]] = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: list[str] = Field([], fail_fast=True)
    stream: bool = False
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: dict[str, Any] = Field({}, description="format and effort.")
    output_format: dict[str, Any] | None = None

    def as_chat(self) -> ChatRequest:
        blocks = self.system if isinstance(self.system, list) else [{"text": self.system}]
        system = "".join(_BILLING_LINE.sub("", joined_text([each], "system")) for each in blocks)
        tools = [each for each in self.tools if not str(each.get("type")).startswith(_HOSTED_TOOLS)]
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.as_chat_messages()]
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        refuse_unknown("field of output_config", self.output_config, ("format", "effort"))
        chosen_format = self.output_config.get("format") or self.output_format
        fields = {
            "model": self.model,
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "clamp_max_tokens": True,
            "stop": self.stop_sequences,
            "stream": self.stream,
            "tools": list(map(_chat_tool, tools)),
            "tool_choice": _CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": OutputFormat.parse(chosen_format).schema_ if chosen_format else None,
            "include_reasoning": True,
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
        }
        variables = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        if effort := self.output_config.get("effort"):
            variables["reasoning_effort"] = effort
        extra = without_idle_fields(self.model_extra or {}, _BOOKKEEPING, _ONLY_WHEN_OFF)
        if isinstance(given := extra.get("chat_template_kwargs"), dict):
            variables |= given
            del extra["chat_template_kwargs"]
        return ChatRequest.parse(with_extras({"chat_template_kwargs": variables} | fields, extra))


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise OptionError(f"tools: the type {reprlib.repr(tool['type'])} is not supported")
    return function_tool(tool | {"parameters": tool.get("input_schema")})


class MessagesReply(BlockReply):
    def __init__(self, served: Served, body: MessagesRequest) -> None:
        (task,) = body.as_chat().tasks(served, _FIELD_NAMES)
        super().__init__(served, task, body.stream)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._was_clamped = task.request.max_tokens != body.max_tokens

    def last_events(self) -> list[Event]:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return [ending, _event("message_stop")]

    def failure_events(self, problem: Problem) -> list[Event]:
        return [Event("error", problem.for_anthropic())]

    def _summary(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(_describe, self._blocks)),
            **self._ending(),
            "usage": self._usage(),
            "weights_version": self.tasks[0].version,
        }

    def _ending(self) -> Json:
        reason, sequence = None, None
        if self._last is None:
            pass
        elif self._last.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._was_clamped else "max_tokens"
        elif any(block.kind == "call" and block.is_whole for block in self._blocks):
            reason = "tool_use"
        elif isinstance(self._last.stop_reason, str):
            reason, sequence = "stop_sequence", self._last.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        return {
            "input_tokens": self._num_prompt_tokens - self._num_cached_tokens,
            "cache_read_input_tokens": self._num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_new_tokens,
        }

    def _first_events(self) -> list[Event]:
        return [_event("message_start", message=self._summary())]

    def _start_events(self, block: Block) -> list[Event]:
        return [_event("content_block_start", index=block.index, content_block=_describe(block))]

    def _text_events(self, block: Block, text: str) -> list[Event]:
        name = "thinking" if block.kind == "reasoning" else "text"
        delta = {"type": f"{name}_delta", name: text}
        if block.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": text}
        return [_event("content_block_delta", index=block.index, delta=delta)]

    def _end_events(self, block: Block) -> list[Event]:
        return [_event("content_block_stop", index=block.index)]


def _describe(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text) if block.is_whole else {}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _event(name: str, /, **fields: Any) -> Event:
    return Event(name, {"type": name, **fields})
