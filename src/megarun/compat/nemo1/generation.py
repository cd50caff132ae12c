"""NeMo 1's generation as Python callers see it: `PUT /generate` with tensors, and scoring."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megarun.errors import PromptError
from megarun.llm import LLM
from megarun.options import Options
from megarun.protocols import nemo
from megarun.protocols.translation import named_as
from megarun.results import Result

logger = logging.getLogger(__name__)

Reply = dict[str, Any]

END_OF_TEXT = "<|endoftext|>"

# These only choose kernels.
_IGNORED = ("use_flash_attention", "compute_attention_mask", "strategy")
_SCORING = {
    "tokens_to_generate": 1,
    "min_tokens_to_generate": 0,
    "all_probs": True,
    "add_BOS": False,
    "greedy": True,
}


@dataclass(frozen=True)
class Answers:
    """The results for some rows. Any run of them makes a reply, padded to its own width."""

    llm: LLM
    request: nemo.NemoRequest
    results: list[Result]
    is_scoring: bool

    def reply(self, rows: slice = slice(None)) -> Reply:
        fields = nemo.reply(self.llm, self.request, self.results[rows])
        full = fields.get("full_logprob")
        reply = {
            "sentences": fields["sentences"],
            "tokens": fields["tokens"],
            "logprob": torch.tensor(fields["logprob"]),
            "full_logprob": None if full is None else torch.from_numpy(full),
            "token_ids": fields["token_ids"],
            "offsets": fields["offsets"],
        }
        return self._scores(reply, rows) if self.is_scoring else reply

    def _scores(self, reply: Reply, rows: slice) -> Reply:
        """Each row is cut to its prompt, which leaves the log-probs of one token more."""
        lengths = [len(result.prompt_token_ids) for result in self.results[rows]]
        cut = {
            name: [row[:length] for row, length in zip(reply[name], lengths, strict=True)]
            for name in ("tokens", "token_ids", "logprob", "full_logprob", "offsets")
        }
        if all(isinstance(given, str) for given in self.request.sentences):
            sentences = self.request.sentences[rows]
        else:
            decode = self.llm.tokenizer.decode
            sentences = [decode(row, skip_special_tokens=True) for row in cut["token_ids"]]
        return {"sentences": sentences, **cut}


def parse_request(inputs: Any, settings: Mapping[str, Any], is_scoring: bool) -> nemo.NemoRequest:
    """`settings` have the names of the server's fields."""
    fields = {name: value for name, value in settings.items() if name not in _IGNORED}
    if _is_list(fields.get("end_strings")):
        fields["end_strings"] = list(fields["end_strings"])
    if isinstance(inputs, tuple) and len(inputs) == 2 and torch.is_tensor(inputs[0]):
        padded, lengths = inputs[0].tolist(), torch.as_tensor(inputs[1]).tolist()
        if len(padded) != len(lengths):
            raise PromptError(f"{len(lengths)} lengths were given for {len(padded)} rows of ids")
        inputs = [row[:length] for row, length in zip(padded, lengths, strict=True)]
        fields["add_BOS"] = False
    elif not _is_list(inputs):
        raise NotImplementedError(
            f"inputs must be a list of strings or a tuple (ids, lengths), not {type(inputs)}"
        )
    fields |= {"sentences": list(inputs), "compute_logprob": True}
    return nemo.NemoRequest.parse(fields | _SCORING if is_scoring else fields)


def answer(llm: LLM, request: nemo.NemoRequest, is_scoring: bool) -> Answers:
    translation = nemo.translate(llm, request)
    rooms = [llm.max_length - len(prompt) for prompt in translation.prompts]
    options = list(map(_shortened, translation.options, rooms))
    if options != translation.options:
        logger.warning(
            "Warning: the context of %d tokens leaves as few as %d of tokens_to_generate=%d.",
            *(llm.max_length, min(rooms), request.tokens_to_generate),
        )
    with named_as(translation.field_names):
        return Answers(llm, request, llm.generate(translation.prompts, options), is_scoring)


def _shortened(options: Options, room: int) -> Options:
    max_tokens = min(options.max_tokens or 0, room)
    return options.replace(max_tokens=max_tokens, min_tokens=min(options.min_tokens, max_tokens))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
