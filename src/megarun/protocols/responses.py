"""OpenAI's Responses, with nothing stored, as a translation onto its chat."""

import itertools
import reprlib
import time
import uuid
from typing import Any

from pydantic import ConfigDict, Field

from megarun.errors import OptionError, PromptError, refuse_unknown
from megarun.protocols.openai import ChatRequest
from megarun.protocols.replies import Block, BlockReply, Event, Json, Served, arguments_text
from megarun.protocols.translation import assistant_call, function_tool, joined_text
from megarun.protocols.wire import Problem, Wire, without_idle_fields
from megarun.text.huggingface import encode_in_parts

_BOOKKEEPING = ("max_tool_calls", "stream_options", "client_metadata")
_ONLY_WHEN_OFF = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    **dict.fromkeys(("background", "logprobs"), (False,)),
    "include": ([], ["reasoning.encrypted_content"]),  # reasoning comes as plain text
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "n": (1,),
}
_FIELD_NAMES = {"max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
# By a block's kind: the prefix of its item's id, and the name of its text in parts and events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


class ResponsesRequest(Wire):
    """Other fields are those of a chat, such as `temperature` and `seed`."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = Field({}, description="format and verbosity.")
    reasoning: dict[str, Any] = Field({}, description="Reads effort. Nothing is summarised.")
    metadata: dict[str, Any] = Field({})

    def as_chat(self) -> ChatRequest:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        is_text = isinstance(self.input, str)
        for item in [{"role": "user", "content": self.input}] if is_text else self.input:
            _add_item(messages, item)
        refuse_unknown("field of text", self.text, ("format", "verbosity"))
        choice = self.tool_choice
        if isinstance(choice, dict):
            choice = _chat_tool(choice, "tool_choice")
        fields = {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "stream": self.stream,
            "tools": [_chat_tool(tool, "tools") for tool in self.tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _chat_format(self.text.get("format")),
            "verbosity": self.text.get("verbosity"),
            "reasoning_effort": self.reasoning.get("effort"),
            "include_reasoning": True,
        }
        extra = without_idle_fields(self.model_extra or {}, _BOOKKEEPING, _ONLY_WHEN_OFF)
        return ChatRequest.parse(fields | extra)


def _add_item(messages: list[Json], item: Any) -> None:
    """An assistant's reasoning, text and calls are separate items, and one message of a chat."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match item:
        case {"type": "function_call", "call_id": str(key), "name": str(name)}:
            call = assistant_call(key, name, item.get("arguments"))
            turn().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(key), "output": output}:
            text = joined_text(output, "a function's output")
            messages.append({"role": "tool", "tool_call_id": key, "content": text})
        case {"type": "reasoning"}:
            parts = item.get("content") or item.get("summary") or ""
            turn()["reasoning_content"] = joined_text(parts, "reasoning") or None
        case {"role": "assistant", "content": content}:
            turn()["content"] += joined_text(content, "a message")
        case {"role": str(role), "content": content}:
            messages.append({"role": role, "content": joined_text(content, "a message")})
        case _:
            raise PromptError(f"input: this item is not supported: {reprlib.repr(item)}")


def _chat_tool(tool: Json, field: str) -> Json:
    if tool.get("type") != "function":
        raise OptionError(f"{field}: the type {reprlib.repr(tool.get('type'))} is not supported")
    return function_tool(tool)


def _chat_format(chosen: Any) -> Any:
    if isinstance(chosen, dict) and chosen.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {"schema": chosen.get("schema")}}
    return chosen


class ResponsesReply(BlockReply):
    def __init__(self, served: Served, body: ResponsesRequest) -> None:
        (task,) = body.as_chat().tasks(served, _FIELD_NAMES)
        super().__init__(served, task, body.stream)
        self._tokenizer = served.llm.tokenizer
        self._sequence_numbers = itertools.count()
        repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        self._header = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model,
            "store": False,
            "temperature": task.options.temperature,
            "top_p": task.options.top_p,
            "text": {"format": body.text.get("format") or {"type": "text"}},
            **{name: getattr(body, name) for name in (*repeated, "tools", "tool_choice")},
        }

    def last_events(self) -> list[Event]:
        summary = self._summary()
        return [self._event(summary["status"], response=summary)]

    def failure_events(self, problem: Problem) -> list[Event]:
        events = self._first_events() if self._last is None else []
        error = {"code": "server_error", "message": problem.message}
        failed = self._summary() | {"status": "failed", "error": error}
        return [*events, self._event("failed", response=failed)]

    def _summary(self) -> Json:
        reason = self._last.finish_reason if self._last else None
        status = {None: "in_progress", "stop": "completed", "length": "incomplete"}[reason]
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "output_tokens": self._num_new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
        }
        return self._header | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": [_item(block, "completed") for block in self._blocks],
            "usage": usage if reason else None,
            "weights_version": self.tasks[0].version,
        }

    def _count_reasoning_tokens(self) -> int:
        """From its text, which the model may have drawn as other tokens."""
        text = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        return min(len(encode_in_parts(self._tokenizer, text, False)), self._num_new_tokens)

    def _first_events(self) -> list[Event]:
        return [self._event(name, response=self._summary()) for name in ("created", "in_progress")]

    def _start_events(self, block: Block) -> list[Event]:
        empty: Json = {"arguments": ""} if block.call else {"content": []}
        item = _item(block, "in_progress") | empty
        added = self._event("output_item.added", output_index=block.index, item=item)
        if block.call:
            return [added, *self._text_events(block, arguments_text(block.call))]
        return [added, self._block_event("content_part.added", block, part=_part(block))]

    def _text_events(self, block: Block, text: str) -> list[Event]:
        return [self._block_event(f"{_NAMES[block.kind][1]}.delta", block, delta=text)]

    def _end_events(self, block: Block) -> list[Event]:
        done, item = f"{_NAMES[block.kind][1]}.done", _item(block, "completed")
        if block.call:
            events = [
                self._block_event(done, block, name=item["name"], arguments=item["arguments"])
            ]
        else:
            events = [
                self._block_event(done, block, text=block.text),
                self._block_event("content_part.done", block, part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Event:
        fields |= {} if block.call else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        kind = f"response.{name}"
        return Event(
            kind, {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        )


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.id}"


def _item(block: Block, status: str) -> Json:
    fields = {"id": _item_id(block), "status": status}
    if call := block.call:
        described = {"call_id": block.id, "name": call.name, "arguments": arguments_text(call)}
        return fields | {"type": "function_call", **described}
    if block.kind == "reasoning":
        return fields | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return fields | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    extra: Json = {"annotations": []} if block.kind == "text" else {}
    return {"type": _NAMES[block.kind][1], "text": block.text, **extra}
