"""The `text_input` of Triton's vLLM and TensorRT-LLM backends, as a completion."""

from typing import Any

from pydantic import ConfigDict, Field
from pydantic_core import from_json

from megarun.errors import OptionError
from megarun.protocols.openai import CompletionRequest
from megarun.protocols.replies import Event, Json, Reply, Served
from megarun.protocols.wire import Problem, Wire, without_idle_fields, without_nulls
from megarun.results import Delta

# By TensorRT-LLM's name.
_RENAMED = {
    "stop_words": "stop",
    "random_seed": "seed",
    "min_length": "min_tokens",
    "beam_width": "num_beams",
}
_ONLY_WHEN_OFF = {
    **dict.fromkeys(("return_log_probs", "return_logprobs", "logprobs", "echo"), (False,)),
    **dict.fromkeys(("prompt", "prompt_logprobs", "image"), ()),
    "n": (1,),
}


class TextRequest(Wire):
    """Options may stand beside `text_input`, in `parameters`, or in `sampling_parameters`."""

    model_config = ConfigDict(extra="allow")

    id: str | None = None
    text_input: str
    stream: bool | None = None
    exclude_input_in_output: bool | None = Field(None, description="Default: only in a stream.")
    sampling_parameters: str | dict[str, Any] = Field({}, description="May be JSON text.")
    end_id: int | None = None

    @classmethod
    def from_body(cls, values: Json) -> "TextRequest":
        rest = without_nulls(values)
        if not isinstance(parameters := rest.pop("parameters", {}), dict):
            raise OptionError("parameters must be an object")
        return cls.parse(parameters | rest)

    def as_completion(self) -> CompletionRequest:
        sampling = self.sampling_parameters
        try:
            given = (self.model_extra or {}) | (
                from_json(sampling) if isinstance(sampling, str) else sampling
            )
        except (ValueError, TypeError):
            raise OptionError("sampling_parameters must be a JSON object") from None
        given = without_idle_fields(given, ("pad_id",), _ONLY_WHEN_OFF)
        # TensorRT-LLM's clients send an empty string for no words.
        fields = {_RENAMED.get(n, n): v for n, v in given.items() if v not in ("", [""])}
        if self.end_id not in (None, -1):
            fields["stop_token_ids"] = [self.end_id]
        return CompletionRequest.parse(fields | {"prompt": self.text_input})


class TextReply(Reply):
    def __init__(self, served: Served, body: TextRequest, identity: Json, as_events: bool) -> None:
        field_names = {option: name for name, option in _RENAMED.items() if hasattr(body, name)}
        super().__init__(served, body.as_completion().tasks(served, field_names), as_events)
        if body.stream and not as_events:
            raise OptionError("stream needs the route generate_stream")
        self._header = identity | ({} if body.id is None else {"id": body.id})
        self._comes_in_pieces = as_events and body.stream is not False
        is_excluded = body.exclude_input_in_output
        is_excluded = self._comes_in_pieces if is_excluded is None else is_excluded
        self._owed_prompt = "" if is_excluded else body.text_input

    def whole(self) -> Json:
        return self._output(self.tasks[0].result().text)

    def events(self, row: int, delta: Delta) -> list[Event]:
        is_sent = self._comes_in_pieces and (delta.text or delta.finish_reason)
        return [Event(None, self._output(delta.text))] if is_sent else []

    def last_events(self) -> list[Event]:
        return [] if self._comes_in_pieces else [Event(None, self.whole())]

    def failure_events(self, problem: Problem) -> list[Event]:
        return [Event(None, {"error": problem.message})]

    def _output(self, text: str) -> Json:
        prompt, self._owed_prompt = self._owed_prompt, ""
        version = self.tasks[0].version
        return self._header | {"text_output": prompt + text, "weights_version": version}
