"""vLLM's `/inference/v1/generate`: a completion from token ids to token ids."""

from typing import Any

from pydantic import Field

from megarun.engine.frontend.tasks import Generation
from megarun.protocols.openai import CompletionRequest
from megarun.protocols.openai_replies import ChoicesReply
from megarun.protocols.replies import Json, Served, finite
from megarun.protocols.wire import Wire, without_idle_fields
from megarun.results import Choice, Delta

# Of vLLM's `SamplingParams`, these say only how its engine hands over an answer.
_BOOKKEEPING = ("output_kind", "detokenize", "flat_logprobs", "skip_clone")


class TokensRequest(Wire):
    token_ids: list[int] = Field(min_length=1, fail_fast=True)
    sampling_params: dict[str, Any] = Field({}, description="The fields of /v1/completions.")
    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    priority: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def as_completion(self) -> CompletionRequest:
        params = without_idle_fields(self.sampling_params, _BOOKKEEPING, {"extra_args": ({},)})
        own = self.model_dump(exclude={"token_ids", "sampling_params"}, exclude_none=True)
        return CompletionRequest.parse(params | own | {"prompt": self.token_ids})


class TokensReply(ChoicesReply):
    id_prefix = "generate-tokens"
    whole_object = chunk_object = "generate"

    def __init__(self, served: Served, body: TokensRequest) -> None:
        super().__init__(served, body.as_completion())
        self._request_id = body.request_id or self._id

    def whole(self) -> Json:
        return super().whole() | self._prompt_fields(self.tasks[0])

    def _envelope(self, kind: str, choices: list[Json], row: int = 0) -> Json:
        return super()._envelope(kind, choices, row) | {"request_id": self._request_id}

    def _content(self, task: Generation, index: int, piece: Choice | Delta) -> Json:
        if piece.logprobs is None:
            return {"logprobs": None}
        content = []
        tokens = zip(piece.token_ids, piece.logprobs, piece.top_logprobs or (), strict=True)
        for token_id, logprob, top in tokens:
            alternatives = [_entry(*each) for each in ({token_id: logprob} | top).items()]
            content.append(_entry(token_id, logprob) | {"top_logprobs": alternatives})
        return {"logprobs": {"content": content}}


def _entry(token_id: int, logprob: float) -> Json:
    """vLLM names the token by `token` until 0.31, and by `token_id` since."""
    return {"token": f"token_id:{token_id}", "token_id": token_id, "logprob": finite(logprob)}
