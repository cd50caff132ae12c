"""OpenAI's Responses, with nothing stored, as a translation onto its chat."""

import itertools
import json
import reprlib
import time
import uuid
from typing import Any

from pydantic import ConfigDict, Field

from megarun.errors import OptionError, PromptError, refuse_unknown
from megarun.protocols.openai import ChatRequest
from megarun.protocols.replies import Block, BlockReply, Event, Json, Served
from megarun.protocols.responses_tools import OfferedTool, name_for_model, offered_tools
from megarun.protocols.translation import assistant_call, joined_text
from megarun.protocols.wire import Problem, Wire, with_extras, without_idle_fields
from megarun.results import CallPiece
from megarun.text.long_texts import encode_in_parts

_BOOKKEEPING = ("max_tool_calls", "stream_options", "client_metadata", "storage_routing")
_REASONING_FIELDS = ("effort", "summary", "generate_summary", "context", "mode", "experimental")
_ONLY_WHEN_OFF = {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
    **dict.fromkeys(("background", "logprobs"), (False,)),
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
    include: list[str] = Field([], description="Nothing is encrypted, and no tool is hosted.")

    def as_chat(self) -> ChatRequest:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        is_text, tools = isinstance(self.input, str), offered_tools(self.tools)
        for item in [{"role": "user", "content": self.input}] if is_text else self.input:
            _add_item(messages, item, tools)
        refuse_unknown("field of text", self.text, ("format", "verbosity"))
        refuse_unknown("field of reasoning", self.reasoning, _REASONING_FIELDS)
        if "message.output_text.logprobs" in self.include:
            raise OptionError("include: message.output_text.logprobs is not supported")
        fields = {
            "model": self.model,
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "stream": self.stream,
            "tools": [tool.as_function(name) for name, tool in tools.items()],
            "tool_choice": _chat_choice(self.tool_choice, tools),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": _chat_format(self.text.get("format")),
            "verbosity": self.text.get("verbosity"),
            "reasoning_effort": self.reasoning.get("effort"),
            "include_reasoning": True,
        }
        extra = without_idle_fields(self.model_extra or {}, _BOOKKEEPING, _ONLY_WHEN_OFF)
        return ChatRequest.parse(with_extras(fields, extra))


def _add_item(messages: list[Json], item: Any, tools: dict[str, OfferedTool]) -> None:
    """An assistant's reasoning, text and calls are separate items, and one message of a chat."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    match item:
        case {"type": "function_call" | "custom_tool_call", "call_id": str(key), "name": str()}:
            arguments = {"input": item["input"]} if "input" in item else item.get("arguments")
            call = assistant_call(key, name_for_model(tools, item), arguments)
            turn().setdefault("tool_calls", []).append(call)
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": str(key),
            "output": output,
        }:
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


def _chat_choice(choice: str | Json, tools: dict[str, OfferedTool]) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") not in ("function", "custom") or "name" not in choice:
        raise OptionError(f"tool_choice: {reprlib.repr(choice)} is not supported")
    return {"type": "function", "function": {"name": name_for_model(tools, choice)}}


def _chat_format(chosen: Any) -> Any:
    if isinstance(chosen, dict) and chosen.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": {"schema": chosen.get("schema")}}
    return chosen


class ResponsesReply(BlockReply):
    def __init__(self, served: Served, body: ResponsesRequest) -> None:
        (task,) = body.as_chat().tasks(served, _FIELD_NAMES)
        super().__init__(served, task, body.stream)
        self._tokenizer = served.llm.tokenizer
        self._tools = offered_tools(body.tools)
        self._grammars = {name: tool.grammar(self._tokenizer) for name, tool in self._tools.items()}
        self._held: dict[int, list[str]] = {}  # the pieces of custom tools' calls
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

    def _add_call(self, call: CallPiece) -> list[Event]:
        """A custom tool's input is given out only once it is known to fit the tool's format."""
        if not self._is_custom(call.name):
            return super()._add_call(call)
        self._held.setdefault(call.index, []).append(call.text)
        if not call.is_last:
            return []
        arguments = "".join(self._held.pop(call.index))
        text, grammar = json.loads(arguments).get("input"), self._grammars[call.name]
        if not isinstance(text, str) or (grammar and not grammar.accepts(text.encode())):
            return self._add_text("text", arguments)
        return super()._add_call(CallPiece(call.index, call.name, text, True))

    def _is_custom(self, name: str) -> bool:
        return name in self._tools and self._tools[name].is_custom

    def _summary(self) -> Json:
        reason = self._last.finish_reason if self._last else None
        status = {None: "in_progress", "stop": "completed"}.get(reason, "incomplete")
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self._num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": self._num_new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._count_reasoning_tokens()},
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
        }
        return self._header | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(map(self._item, self._blocks)),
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
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [self._event("output_item.added", output_index=block.index, item=item)]
        return [
            self._event("output_item.added", output_index=block.index, item=item | {"content": []}),
            self._block_event("content_part.added", block, part=_part(block)),
        ]

    def _text_events(self, block: Block, text: str) -> list[Event]:
        return [self._block_event(f"{self._text_name(block)}.delta", block, delta=text)]

    def _end_events(self, block: Block) -> list[Event]:
        done, item = f"{self._text_name(block)}.done", self._item(block)
        if block.kind == "call":
            fields = {key: item[key] for key in ("name", "arguments", "input") if key in item}
            events = [self._block_event(done, block, **fields)]
        else:
            events = [
                self._block_event(done, block, text=block.text),
                self._block_event("content_part.done", block, part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _text_name(self, block: Block) -> str:
        return "custom_tool_call_input" if self._is_custom(block.name) else _NAMES[block.kind][1]

    def _item(self, block: Block) -> Json:
        fields = {"id": _item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "reasoning":
            return fields | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return fields | {"type": "message", "role": "assistant", "content": [_part(block)]}
        tool = self._tools.get(block.name)
        fields |= {"call_id": block.id, **(tool.names if tool else {"name": block.name})}
        if self._is_custom(block.name):
            return fields | {"type": "custom_tool_call", "input": block.text}
        return fields | {"type": "function_call", "arguments": block.text}

    def _block_event(self, name: str, block: Block, /, **fields: Any) -> Event:
        fields |= {} if block.kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        kind = f"response.{name}"
        return Event(
            kind, {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}
        )


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.id}"


def _part(block: Block) -> Json:
    extra: Json = {"annotations": []} if block.kind == "text" else {}
    return {"type": _NAMES[block.kind][1], "text": block.text, **extra}
