"""Loss on packed documents as Megatron computes it, and on the assistant's turns of chats."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megarun.checkpoint.megatron.run_config import RUN_CONFIG
from megarun.checkpoint.megatron.tokenizer import has_old_tokenizers
from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickles import read_torch_save
from megarun.checkpoint.types import Checkpoint
from megarun.engine.commands import RearrangePositions
from megarun.engine.frontend.tasks import LogprobsTask, Task
from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec
from megarun.errors import DivergedError, MegarunError, OptionError, PromptError
from megarun.jobs.eval.data import WINDOW, DataSet, TokenFile
from megarun.llm import LLM
from megarun.ops.types import RowSpec, StateSpec
from megarun.options import Options
from megarun.results import Score
from megarun.tensors import LazyTensor
from megarun.text.tokenizer import MissingTokenizer, NullTokenizer, Tokenizer
from megarun.util import Advance

# For a model that does not say: its whole context may be far longer than a validation set.
_USUAL_LENGTH = 2048
# The first that is saved wins. NeMo 1 has a `seq_length` too, which it does not train with.
_SPELLINGS = {
    "seq_length": ("sequence_length", "encoder_seq_length", "seq_length"),
    "inter_document_masking": ("inter_document_masking", "dataloader_inter_document_masking"),
    "create_attention_mask": ("create_attention_mask", "create_attention_mask_in_dataloader"),
}

_TOKENS_IN_HAND = 1 << 20
Ids = NDArray[np.int64]


@dataclass(frozen=True)
class SamplePacking:
    """How documents become samples. The names are Megatron's."""

    seq_length: int
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    inter_document_masking: bool = False
    pad_id: int | None = None  # a target that is this does not count


def packing_of(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> SamplePacking:
    saved = _SavedValues(checkpoint)
    values = {each.name: saved.get(each.name) for each in fields(SamplePacking)}
    if saved.get("create_attention_mask") is False or ignores_attention_mask(checkpoint):
        values["reset_attention_mask"] = False  # no mask reached the model
    values["seq_length"] = values["seq_length"] or min(
        checkpoint.config.context_length, _USUAL_LENGTH
    )
    values = {name: value or False for name, value in (values | {**overrides}).items()}
    values["pad_id"] = _pad_id(checkpoint)
    return SamplePacking(**values)


def ignores_attention_mask(checkpoint: Checkpoint) -> bool:
    """Transformer Engine's causal attention and FlashAttention never read the mask."""
    peek = checkpoint.settings.peek
    is_te = peek("transformer_impl") == "transformer_engine" or peek("transformer_engine")
    is_fused = is_te or any(map(peek, ("mcore_gpt", "use_flash_attn", "use_flash_attention")))
    return bool(is_fused and not peek("use_arbitrary_attention_mask"))


def _pad_id(checkpoint: Checkpoint) -> int | None:
    """As Megatron's GPTDataset finds it."""
    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer
    kind = settings.peek("tokenizer_type")
    if checkpoint.format.startswith("NeMo") or tokenizer.pad_id is None or tokenizer.pad_id < 0:
        return None
    # Of the older classes, only these two name a pad token.
    has_old_class = kind is not None and has_old_tokenizers(settings)
    if has_old_class and kind not in ("SentencePieceTokenizer", "GPTSentencePieceTokenizer"):
        return None
    is_ambiguous = tokenizer.pad_id == tokenizer.eos_id
    return (
        None
        if is_ambiguous and not settings.peek("allow_ambiguous_pad_tokens")
        else tokenizer.pad_id
    )


def consumed_tokens(checkpoint: Checkpoint) -> int | None:
    saved, state = _SavedValues(checkpoint), checkpoint.path / "train_state.pt"
    samples = saved.get("consumed_train_samples")
    if not samples and state.is_file():
        values = read_torch_save(Blob.of_file(state))
        samples = values.get("consumed_train_samples") if isinstance(values, dict) else None
        samples = samples.read().item() if isinstance(samples, LazyTensor) else samples
    if not samples and (match := re.search(r"consumed_samples=(\d+)", checkpoint.path.name)):
        samples = int(match[1])
    length = saved.get("seq_length")
    return samples * length if type(samples) is type(length) is int and samples else None


class _SavedValues:
    """Megatron's arguments, NeMo 1's `data` section, or the data set of a run_config.yaml."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings, file = checkpoint.settings, checkpoint.path / RUN_CONFIG
        config = Blob.of_file(file).read_settings() if file.is_file() else {}
        section = (config.get("data") or config).get("dataset")
        self._dataset = section if isinstance(section, dict) else {}

    def get(self, name: str) -> Any:
        for each in _SPELLINGS.get(name, (name,)):
            found = self._dataset.get(each), *map(self._settings.peek, (each, f"data.{each}"))
            if (value := next((v for v in found if isinstance(v, int)), None)) is not None:
                return value
        return None


class _Span(NamedTuple):
    """Inputs that attend to one another, and one more token as the last one's target."""

    ids: Ids
    is_counted: NDArray[np.bool_]  # for each input
    positions: Ids | None  # into the table of learned positions, unless they run from 0


class _Totals:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._target_counts = np.zeros(vocab_size, np.int64)
        self._nats, self.num_tokens = 0.0, 0

    def add(self, targets: Any, logprobs: Any) -> None:
        self._nats -= float(np.sum(logprobs))
        self.num_tokens += len(targets)
        np.add.at(self._target_counts, np.asarray(targets, np.int64), 1)
        if not math.isfinite(self._nats):
            raise DivergedError("the model has diverged: its loss is not a finite number")

    def result(self, name: str) -> dict[str, Any]:
        if not self.num_tokens:
            raise MegarunError(f"no token of {name} counts towards the loss")
        loss, num_bytes = self._nats / self.num_tokens, self._num_bytes()
        return {
            "loss": loss,
            "tokens": self.num_tokens,
            "perplexity": math.exp(loss) if loss < 700 else None,
            "bits_per_byte": self._nats / math.log(2) / num_bytes if num_bytes else None,
        }

    def _num_bytes(self) -> int:
        tokenizer, counts = self._tokenizer, self._target_counts
        if isinstance(tokenizer, MissingTokenizer | NullTokenizer):
            return 0
        used = set(np.flatnonzero(counts).tolist()) - tokenizer.special_ids
        return sum(int(counts[i]) * len(tokenizer.token_bytes(i)) for i in used)


def count_samples(file: TokenFile, packing: SamplePacking) -> int:
    return max(0, file.ids.size - 1) // packing.seq_length


def holds_token(file: TokenFile, token_id: int | None) -> bool:
    starts = range(0, file.ids.size, WINDOW) if token_id is not None else ()
    return any((file.ids.read(start, start + WINDOW) == token_id).any() for start in starts)


def check_packing(
    data: DataSet, file: TokenFile, packing: SamplePacking, checkpoint: Checkpoint
) -> None:
    """All that can be known before the model loads."""
    config, length = checkpoint.config, packing.seq_length
    if data.largest_id >= config.vocab_size:
        raise PromptError(
            f"{data.path} has token id {data.largest_id}, but the vocabulary of {checkpoint.path} "
            f"runs from 0 to {config.vocab_size - 1}; was it made with another tokenizer?"
        )
    if data.max_tokens is not None and data.max_tokens < length:
        raise OptionError(f"--max-tokens-per-set is less than one sample, which is {length} tokens")
    if not count_samples(file, packing):
        raise PromptError(
            f"{data.path} is too short: it has {file.ids.size} tokens, and one sample takes "
            f"{length + 1}; give more data, or a smaller --seq-length"
        )
    at_eod = packing.reset_position_ids or packing.reset_attention_mask or packing.eod_mask_loss
    if at_eod and checkpoint.tokenizer.eos_id is None:
        raise OptionError("the loss depends on which token ends a document; name a --tokenizer")
    mixes_tokens = any(
        isinstance(spec, StateSpec) or (isinstance(spec, RowSpec) and spec.ratio > 1)
        for spec in config.caches()
    )
    if mixes_tokens and packing.reset_attention_mask and not packing.inter_document_masking:
        raise OptionError(
            "reset_attention_mask is not supported with recurrent layers or pooled keys, which "
            "no mask stops at a document's end; --no-reset-attention-mask measures without it"
        )


def packed_loss(
    llm: LLM,
    name: str,
    file: TokenFile,
    packing: SamplePacking,
    adapter: str | None,
    advance: Advance,
) -> dict[str, Any]:
    """`llm` should have kept its padding rows. `advance` is told of tokens."""
    totals, length = _Totals(llm.tokenizer, llm.vocab_size), packing.seq_length
    if length > llm.max_length:
        raise OptionError(f"seq_length is {length}, but the context holds {llm.max_length} tokens")
    starts = iter(range(0, count_samples(file, packing) * length, length))
    while batch := list(islice(starts, max(1, _TOKENS_IN_HAND // length))):
        spans = [span for start in batch for span in _spans(llm, file, start, packing)]
        for span, logprobs in _score(llm, spans, Options(adapter=adapter)):
            totals.add(span.ids[1:][span.is_counted], np.array(logprobs)[span.is_counted])
            advance(len(logprobs))
    how = asdict(packing)
    del how["pad_id"]
    return totals.result(name) | how


def _spans(llm: LLM, file: TokenFile, start: int, packing: SamplePacking) -> Iterator[_Span]:
    """Attention that stops at a document's end is the same as scoring the documents apart."""
    length = packing.seq_length
    ids = file.ids.read(start, start + length + 1).astype(np.int64)
    is_end = ids[:-1] == llm.tokenizer.eos_id
    after_ends = (np.flatnonzero(is_end[:-1]) + 1).tolist()
    cuts = after_ends if packing.reset_attention_mask else []
    restarts = after_ends if packing.reset_position_ids else []
    if packing.inter_document_masking:
        cuts = file.document_starts(start, start + length) if file.byte_offsets else after_ends
        restarts = cuts
    is_counted = ~is_end if packing.eod_mask_loss else np.ones(length, bool)
    if packing.pad_id is not None:
        is_counted &= ids[1:] != packing.pad_id
        ids[ids == packing.pad_id] = 0  # as Megatron feeds it
    # Megatron's rotary positions pay no heed to position ids.
    positions = None
    if llm.checkpoint.config.learned_positions:
        positions = np.concatenate([np.arange(b - a) for a, b in pairwise([0, *restarts, length])])
    for a, b in pairwise([0, *cuts, length]):
        is_usual = positions is None or (positions[a:b] == np.arange(b - a)).all()
        own = None if positions is None or is_usual else positions[a:b]
        yield _Span(ids[a : b + 1], is_counted[a:b], own)


def _score(
    llm: LLM, spans: Sequence[_Span], options: Options
) -> Iterator[tuple[_Span, list[float]]]:
    usual = [span for span in spans if span.positions is None]
    with closing(llm.driver.run(_to_task(llm, span, options) for span in usual)) as finished:
        yield from ((span, task.result()) for span, task in zip(usual, finished, strict=True))
    # The engine counts positions from 0, so each of the others runs alone, on a rearranged table.
    moved = [span for span in spans if span.positions is not None]
    try:
        for span in moved:
            llm.driver.control(RearrangePositions(np.asarray(span.positions).tolist()))
            (task,) = llm.driver.run([_to_task(llm, span, options)])
            yield span, task.result()
    finally:
        if moved:
            llm.driver.control(RearrangePositions(None))


def _to_task(llm: LLM, span: _Span, options: Options) -> Task[list[float]]:
    """The last target is read from the last row, so it needs no place in the context."""
    *inputs, last_target = span.ids.tolist()
    report = LogprobsSpec(token_ids=(last_target,))
    request = llm.frontend.reading(inputs, range(len(inputs)), report, options)
    if span.positions is not None:
        request = replace(request, salt=span.positions.tobytes())
    return LogprobsTask(request, _target_logprobs)


def _target_logprobs(readings: list[LogprobRow]) -> list[float]:
    return [*(reading.logprob for reading in readings[:-1]), readings[-1].picked[0]]


def conversation_loss(
    llm: LLM, data: DataSet, adapter: str | None, advance: Advance
) -> dict[str, Any]:
    """Whole conversations, until the data's `max_tokens` have gone through the model."""

    def tasks() -> Iterator[Task[Score]]:
        count, options = 0, Options(prompt_logprobs=0, adapter=adapter)
        for where, messages, tools in data.conversations():
            try:
                task = llm.frontend.score_chat(messages, options, tools=tools)
            except PromptError as error:
                raise PromptError(f"{where}: {error}") from error
            count += len(task.request.prompt)
            if data.max_tokens is not None and count > data.max_tokens:
                return
            yield task

    totals = _Totals(llm.tokenizer, llm.vocab_size)
    with closing(llm.driver.run(tasks())) as finished:
        for score in (task.result() for task in finished):
            rows = [i for i, logprob in enumerate(score.logprobs) if logprob is not None]
            totals.add([score.token_ids[i] for i in rows], [score.logprobs[i] for i in rows])
            advance(len(score.token_ids))
    return totals.result(data.name)
