"""What the `speculate` setting comes to for a model, and what its drafts cost on a device."""

import math

from megarun.checkpoint.opening import open_checkpoint
from megarun.checkpoint.types import Checkpoint
from megarun.errors import CheckpointError, OptionError
from megarun.execution.runner import Runner
from megarun.model.config import ModelConfig
from megarun.model.sublayer import Weight
from megarun.scheduling.proposers import DraftModel, Ngrams, Proposer
from megarun.scheduling.scheduler import Scheduler
from megarun.scheduling.speculation import Speculator
from megarun.settings import Settings
from megarun.text.tokenizer import MissingTokenizer

_PROPOSERS = ("auto", "off", "ngram", "mtp")
# What a token adds to the time that a step spends on reading the weights. They err towards dear.
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.2, 0.02
_NUM_COMPARED_TOKENS = 512


def open_draft(
    checkpoint: Checkpoint, settings: Settings, is_batch_invariant: bool
) -> Checkpoint | None:
    """Checks the setting, and gives the draft model if it names one. Reads no weights."""
    name = settings.speculate
    if name not in ("auto", "off") and not is_batch_invariant:
        raise OptionError(
            f"speculate={name!r} could change the answers with fp8={settings.fp8!r}, which takes "
            "a scale from the batch; use speculate='off' or fp8='rowwise'"
        )
    if name == "mtp" and not checkpoint.config.predictors:
        raise OptionError(
            f"speculate='mtp', but {checkpoint.path} has no multi-token prediction layers; "
            "use 'ngram' or a draft model's path"
        )
    if name in _PROPOSERS:
        return None
    try:
        draft = open_checkpoint(name, is_strict=False)  # a draft changes no answer
    except CheckpointError as error:
        raise OptionError(
            f"speculate={name!r} is not {', '.join(_PROPOSERS)} or a draft model: {error}"
        ) from error
    if difference := _vocabulary_difference(checkpoint, draft):
        raise OptionError(f"the draft model {name} has another vocabulary: {difference}")
    return draft


def choose_speculator(
    runner: Runner, settings: Settings, draft_scheduler: Scheduler | None
) -> Speculator | None:
    if settings.speculate == "off" or not runner.is_batch_invariant:
        return None
    config = runner.decoder.config
    proposer: Proposer
    num_read = _num_read(config)
    if (draft := runner.draft) and draft_scheduler:
        cost = _num_read(draft.decoder.config) / num_read
        proposer = DraftModel(draft_scheduler, draft, draft.limits.max_length, cost)
    elif depth := len(runner.predictors):
        own = sum(_size(weight) for weight in config.predictor_weights()) / depth
        proposer = Proposer(depth, (own + config.vocab_size * config.hidden_size) / num_read)
    else:
        proposer = Ngrams()
    return Speculator(proposer, _token_cost(runner, settings), settings.speculate != "auto")


def _token_cost(runner: Runner, settings: Settings) -> float:
    config = runner.decoder.config
    cost = _GPU_TOKEN_COST if runner.decoder.ops.is_asynchronous else _CPU_TOKEN_COST
    if settings.quantize or settings.fp8:  # which shortens the reading, but not the arithmetic
        cost *= 2
    if runner.groups[-1].is_recurrent:  # a wrong draft has the right ones computed again
        cost *= 2
    # In a small step, each token brings experts of its own to be read.
    routed = sum(_size(weight) for weight in config.weights() if weight.expert)
    share = routed / _num_read(config)
    return (cost + share) / (1 - share)


def _size(weight: Weight) -> float:
    return weight.use * math.prod(weight.shape)


def _num_read(config: ModelConfig) -> float:
    """The weights that one token meets."""
    looked_up = ("positions.weight", *(() if config.tied_output else ("embedding.weight",)))
    return sum(_size(weight) for weight in config.weights() if weight.name not in looked_up)


def _vocabulary_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    size, draft_size = model.config.vocab_size, draft.config.vocab_size
    if size != draft_size:
        return f"it has {draft_size} tokens, and the model {size}"
    tokenizers = model.tokenizer, draft.tokenizer
    if any(isinstance(tokenizer, MissingTokenizer) for tokenizer in tokenizers):
        return None
    size = min(tokenizer.vocab_size for tokenizer in tokenizers)
    for token_id in range(0, size, -(-size // _NUM_COMPARED_TOKENS)):
        own, theirs = (tokenizer.token_bytes(token_id) for tokenizer in tokenizers)
        # A tuned model often renames a few special tokens of the one that it came from.
        if own != theirs and not any(token_id in each.special_ids for each in tokenizers):
            return f"its token {token_id} is {theirs!r}, and the model's is {own!r}"
    return None
