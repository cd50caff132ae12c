"""SGLang's `/generate`, for one prompt and one answer, as RL trainers call it."""

import base64
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from megarun.engine.frontend.tasks import Generation
from megarun.errors import OptionError, refuse_unknown
from megarun.fields import flag
from megarun.model.layers.moe import MoeConfig
from megarun.options import Options
from megarun.protocols.replies import DONE, Event, Json, Reply, Served, finite
from megarun.protocols.translation import check_options, named_as
from megarun.protocols.wire import Problem, Wire, without_idle_fields
from megarun.results import Alternatives, Choice, Delta

_SHARED_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "stop_token_ids", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
    *("json_schema", "regex"),
)
# The option that each of `sampling_params` stands for.
_OPTIONS = {name: name for name in _SHARED_NAMES} | {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "keep_stop",
    "ebnf": "grammar",
}
_BOOKKEEPING = ("spaces_between_special_tokens", "stream_interval")
_ONLY_WHEN_OFF = {"n": (1,), "custom_params": ({},), "structural_tag": (), "stop_regex": ([],)}
_DEFAULT_MAX_TOKENS = 128
# Each event of a stream repeats the answer so far. One is sent when the answer has grown by this
# share, which keeps a stream's size in proportion to its length.
_LEAST_GROWTH = 1 / 32


def is_sglang(values: Any) -> bool:
    """NeMo's server has the same path."""
    if not isinstance(values, dict) or "sentences" in values:
        return False
    return not values.keys().isdisjoint(("input_ids", "text", "sampling_params"))


class SglangRequest(Wire):
    text: str | None = None
    input_ids: list[int] | None = Field(None, fail_fast=True)
    sampling_params: dict[str, Any] = Field({})
    rid: str | None = Field(None, min_length=1, max_length=256)
    stream: bool = False
    lora_path: str | None = Field(None, description="The name of a loaded adapter.")
    priority: int = 0
    return_logprob: bool = False
    logprob_start_len: int = Field(-1, ge=-1)
    top_logprobs_num: int = Field(0, ge=0)
    return_routed_experts: bool = False

    def task(self, served: Served) -> Generation:
        prompt = self.text if self.input_ids is None else self.input_ids
        if prompt is None or None not in (self.text, self.input_ids):
            raise OptionError("either text or input_ids is required, and not both")
        if self.stream and self.return_routed_experts:
            raise OptionError("return_routed_experts does not work with stream")
        with named_as({option: name for name, option in _OPTIONS.items()}):
            options = self._options()
            check_options(options)
            task = served.llm.frontend.generate(prompt, options)
        _report_before_filters(task)
        return task

    def _options(self) -> Options:
        params = without_idle_fields(self.sampling_params, _BOOKKEEPING, _ONLY_WHEN_OFF)
        params = {name: value for name, value in params.items() if value not in (None, [])}
        skips = flag("skip_special_tokens", params.pop("skip_special_tokens", True))
        refuse_unknown("field of sampling_params", [name[:64] for name in params], _OPTIONS)
        given = {_OPTIONS[name]: value for name, value in params.items()}
        if given.get("top_k") == -1:
            given["top_k"] = 0
        num_top = self.top_logprobs_num if self.return_logprob else None
        return Options(
            **{"max_tokens": _DEFAULT_MAX_TOKENS} | given,
            clamp_max_tokens=True,
            keep_special_tokens=not skips,
            logprobs=num_top,
            prompt_logprobs=num_top if self.logprob_start_len >= 0 else None,
            expert_routes=self.return_routed_experts,
            adapter=self.lora_path,
            priority=self.priority,
        )


def _report_before_filters(task: Generation) -> None:
    """SGLang's log-probs come after penalties and temperature, before top-k, top-p and min-p."""
    request, options = task.request, task.options
    if request.report is None:
        return
    if not (options.is_greedy or options.top_k or options.min_p or 0 < options.top_p < 1):
        request.params = replace(request.params, sampled_logprobs=True)
        return
    shifts = options.presence_penalty, options.frequency_penalty, options.min_tokens
    if options.repetition_penalty != 1 or any(shifts) or options.logit_bias or request.constraint:
        raise OptionError(
            "return_logprob does not work with a penalty, bias, least length or constraint "
            "together with greedy decoding, top_k, top_p or min_p"
        )
    if not options.is_greedy:
        request.report = replace(request.report, temperature=options.temperature)


class SglangReply(Reply):
    repeats_prompt = True
    tells_abort = True

    def __init__(self, served: Served, body: SglangRequest) -> None:
        super().__init__(served, [body.task(served)], body.stream)
        self.id = body.rid or uuid.uuid4().hex
        self._body, self._config = body, served.llm.checkpoint.config
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._tops: list[Alternatives] = []
        self._num_sent = 0

    def whole(self) -> Json:
        (choice,) = self.tasks[0].result().choices
        self._add(choice)
        version = choice.versions[-1][1] if choice.versions else self.tasks[0].version
        reply = self._so_far(choice, version)
        if len(choice.versions) > 1:
            reply["meta_info"]["weights_versions"] = choice.versions
        if choice.expert_routes:
            reply["meta_info"]["routed_experts"] = self._routes(choice.expert_routes)
        return reply

    def events(self, row: int, delta: Delta) -> list[Event]:
        self._add(delta)
        if len(self._token_ids) < self._num_sent * (1 + _LEAST_GROWTH) and not delta.finish_reason:
            return []
        self._num_sent = len(self._token_ids)
        return [Event(None, self._so_far(delta, delta.version))]

    def last_events(self) -> list[Event]:
        return [DONE]

    def failure_events(self, problem: Problem) -> list[Event]:
        return [Event(None, problem.for_openai()), DONE]

    def _add(self, piece: Choice | Delta) -> None:
        self._texts.append(piece.text)
        self._token_ids += piece.token_ids
        self._logprobs += piece.logprobs or ()
        self._tops += piece.top_logprobs or ()

    def _so_far(self, last: Choice | Delta, version: str | None) -> Json:
        meta = {
            "id": self.id,
            "finish_reason": self._finish_reason(last),
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": len(self._token_ids),
            "cached_tokens": self._num_cached_tokens,
            "weight_version": version,
        }
        if self._body.return_logprob:
            meta |= self._logprob_fields()
        return {"text": "".join(self._texts), "output_ids": self._token_ids[:], "meta_info": meta}

    def _finish_reason(self, last: Choice | Delta) -> Json | None:
        match last.finish_reason:
            case "stop":
                return {"type": "stop", "matched": last.stop_reason}
            case "length":
                return {"type": "length", "length": len(self._token_ids)}
            case "abort":
                return {"type": "abort", "message": "Aborted"}
        return None

    def _logprob_fields(self) -> Json:
        score, start = self.tasks[0].prompt_score(), self._body.logprob_start_len
        of_prompt = [*zip(score.token_ids, score.logprobs, strict=True)][start:] if score else []
        fields: Json = {
            "input_token_logprobs": _triples(of_prompt),
            "output_token_logprobs": _triples(zip(self._token_ids, self._logprobs, strict=True)),
        }
        if self._body.top_logprobs_num:
            tops = (score and score.top_logprobs) or []
            fields["input_top_logprobs"] = [top and _triples(top.items()) for top in tops[start:]]
            fields["output_top_logprobs"] = [_triples(top.items()) for top in self._tops]
        return fields

    def _routes(self, routes: list[list[list[int]]]) -> str:
        """int32 [tokens, layers, top_k], with zeros for the layers that have no experts."""
        chosen, layers = np.array(routes, "<i4"), self._config.layers
        has_experts = [any(isinstance(each, MoeConfig) for each in layer) for layer in layers]
        whole = np.zeros((len(chosen), len(layers), chosen.shape[2]), "<i4")
        whole[:, has_experts] = chosen
        return base64.b64encode(whole.tobytes()).decode()


def _triples(pairs: Iterable[tuple[int, float | None]]) -> list[Any]:
    """The third would be the token's text."""
    return [(None if value is None else finite(value), token_id, None) for token_id, value in pairs]
