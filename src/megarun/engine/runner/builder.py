"""Assembles an engine from a checkpoint and its settings."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from megarun.checkpoint.adapters import read_adapters
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.storage.files import files_kept_open
from megarun.checkpoint.storage.read_ahead import read_ahead
from megarun.checkpoint.types import Checkpoint
from megarun.distributed.collectives import ALONE, Mesh
from megarun.distributed.layout import Layout
from megarun.engine.runner.devices import choose_ops, chosen_dtype, free_bytes, policy_of
from megarun.engine.runner.kv_cache import longest_sequence, max_step_tokens, size_cache
from megarun.engine.runner.leader import Leader
from megarun.engine.runner.worker import Worker
from megarun.engine.scheduler.loop import StepLoop
from megarun.engine.scheduler.messages import Limits, LogprobsSpec
from megarun.engine.scheduler.plan import Chunk, Executor, Plan, Sample, TableWrite
from megarun.engine.scheduler.scheduler import Policy, Scheduler
from megarun.engine.scheduler.speculation import DraftModel, Ngrams, Proposer, Speculator
from megarun.errors import CheckpointError, OptionError
from megarun.model.config import ModelConfig
from megarun.model.layers.moe import MoeConfig
from megarun.model.loaded import LoadedModel
from megarun.model.sharding import local_mtp_weights, local_weights
from megarun.model.weights import Tensors, Weight, Weights, choose_quantization, integer_types
from megarun.ops.formats import INT4, bytes_a_weight, seems_to_hold
from megarun.ops.interface import Ops
from megarun.ops.reference import ReferenceOps
from megarun.settings import Settings
from megarun.text.tokenizer import MissingTokenizer
from megarun.util import Advance, ignore_progress

_PROPOSERS = ("auto", "off", "ngram", "mtp")
# What a token adds to the time that a step spends on reading the weights. They err towards dear.
_CPU_TOKEN_COST, _GPU_TOKEN_COST = 0.2, 0.02
_NUM_COMPARED_TOKENS = 512

_MTP_SHARE = 0.2  # of the memory that is free once the model has loaded
# Below these sizes, arrays cost more than they save; and drafts are worth looking for at each
# token.
_MIN_STEADY_BATCH, _MIN_STEADY_BATCH_WITH_DRAFTS = 8, 32
_DRAFT_SHARE = 0.2  # of the memory for caches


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
    if name == "mtp" and not checkpoint.config.mtp_layers:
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


def choose_speculator(runner: Worker, settings: Settings) -> Speculator | None:
    if settings.speculate == "off" or not runner.is_batch_invariant:
        return None
    config = runner.decoder.config
    proposer: Proposer
    num_read = _num_read(config)
    if draft := runner.draft:
        cost = _num_read(draft.decoder.config) / num_read
        scheduler = Scheduler(draft.groups, _policy(draft, settings))
        proposer = DraftModel(scheduler, draft, draft.limits.max_length, cost)
    elif depth := len(runner.model.mtp_layers):
        own = sum(_size(weight) for weight in config.mtp_weights()) / depth
        proposer = Proposer(depth, (own + config.vocab_size * config.hidden_size) / num_read)
    else:
        proposer = Ngrams()
    return Speculator(proposer, _token_cost(runner, settings), settings.speculate != "auto")


def _token_cost(runner: Worker, settings: Settings) -> float:
    config = runner.decoder.config
    cost = _GPU_TOKEN_COST if runner.decoder.ops.is_asynchronous else _CPU_TOKEN_COST
    # These shorten the reading, but not the arithmetic.
    if settings.fp8 or (settings.quantize and settings.arithmetic != "int8"):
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


def build_engine(
    checkpoint: Checkpoint,
    settings: Settings,
    advance: Advance = ignore_progress,
    ops: Ops | None = None,
) -> StepLoop:
    """On one device. `advance` is told how many weights have been read; `ops` overrides its own."""
    assert Layout.of(settings).num_ranks == 1
    ops = ops or choose_ops(settings, checkpoint.dtype)
    return build_loop(build_runner(checkpoint, settings, ops, ALONE, advance), settings)


@files_kept_open()
def build_runner(
    checkpoint: Checkpoint,
    settings: Settings,
    ops: Ops,
    mesh: Mesh,
    advance: Advance = ignore_progress,
    num_local_ranks: int = 1,
) -> Worker:
    """Every rank of `mesh` must call this. `num_local_ranks` are on this machine."""
    config = checkpoint.config
    longest_sequence(config, settings)  # which may refuse, and should before the weights are read
    fp8 = choose_quantization(settings.fp8, config.weights(), checkpoint.fp8_scales)
    is_batch_invariant = not (fp8 and fp8.depends_on_batch)
    draft = open_draft(checkpoint, settings, is_batch_invariant)
    adapters = read_adapters(settings.adapters, checkpoint)
    dtype = ops.dtype if ops.is_asynchronous else chosen_dtype(settings)
    tensors: Tensors = local_weights(config, checkpoint.weights, mesh)
    if mesh.is_last_stage:
        tensors = {**tensors, **checkpoint.head_weights}
    rounded = integer_types(settings.quantize, config.all_weights())
    weights = Weights(config, tensors, ops, dtype, advance, fp8=fp8, rounded=rounded)
    _check_weights_fit(_num_bytes(weights, checkpoint, settings), ops)
    with read_ahead(tensors, checkpoint.stamps) as tensors:
        model = LoadedModel(config, replace(weights, tensors=tensors), mesh, adapters)

    num_sharing = num_local_ranks if policy_of(ops.device).ranks_share_memory else 1
    mtp_specs = []
    if is_batch_invariant and settings.speculate in ("auto", "mtp") and config.mtp_layers:
        tensors = local_mtp_weights(config, {**checkpoint.weights, **checkpoint.mtp_weights}, mesh)
        num_bytes = _num_bytes(replace(weights, tensors=tensors), checkpoint, settings)
        if _takes_mtp_layers(num_bytes * num_sharing, ops, mesh, settings):
            model.add_mtp_layers(tensors)
            mtp_specs = replace(config, layers=sum(config.mtp_layers, ())).caches()
    draft_runner = _build_draft(draft, settings, ops) if draft and mesh.rank == 0 else None

    specs = list(model.caches.values())
    groups, max_length = size_cache(config, mtp_specs, specs, ops, mesh, settings, num_sharing)
    has_experts = config.first(MoeConfig) is not None
    names = tuple(settings.adapters or ())
    limits = Limits(config.vocab_size, max_length, settings.max_batch_size, 1, has_experts, names)
    runner = Worker(model, groups, limits, is_batch_invariant)
    runner.draft = draft_runner
    if not ops.is_asynchronous:
        _warm_up(runner)
    return runner


def build_loop(runner: Worker, settings: Settings) -> StepLoop:
    """On rank 0 of a replica. The others must `follow`."""
    layout = runner.decoder.mesh.layout
    executor: Executor = runner if layout.replica_size == 1 else Leader(runner)
    speculator = choose_speculator(runner, settings)
    policy = _policy(runner, settings)
    policy = replace(policy, run_ahead=executor.resolves_tokens, num_stages=layout.pp)
    # A pipeline spreads its batch over steps. A named proposer and LongRoPE must see every token.
    if layout.pp == 1 and settings.speculate in ("auto", "off") and not policy.long_rope_from:
        least = _MIN_STEADY_BATCH_WITH_DRAFTS if speculator else _MIN_STEADY_BATCH
        policy = replace(policy, min_steady_batch=least)
    return StepLoop(Scheduler(runner.groups, policy), executor, runner.limits, speculator)


def _policy(runner: Worker, settings: Settings) -> Policy:
    return Policy(
        settings.max_batch_size,
        max_step_tokens(settings, runner.decoder.ops),
        settings.prefix_cache,
        long_rope_from=runner.decoder.config.long_rope_from,
    )


def _takes_mtp_layers(num_bytes: int, ops: Ops, mesh: Mesh, settings: Settings) -> bool:
    """Unasked, only out of memory that the cache will not miss."""
    if settings.speculate == "mtp":
        _check_weights_fit(num_bytes, ops)
        return True
    return bool(mesh.least(int(num_bytes <= _MTP_SHARE * free_bytes(ops.device))))


def _build_draft(draft: Checkpoint, settings: Settings, ops: Ops) -> Worker:
    """Whole on one rank, so that it needs no collective and suits every layout."""
    fraction = settings.memory_fraction or policy_of(ops.device).memory_fraction
    own = settings.replace(
        speculate="off",
        adapters=None,
        fp8=None,
        max_length=None,
        memory_fraction=max(0.001, _DRAFT_SHARE * fraction),
    )
    return build_runner(draft, own, ops, ALONE)


def _warm_up(runner: Worker) -> None:
    """One token, so that kernels are compiled while loading and not during the first request."""
    paged = [index for index, group in enumerate(runner.groups) if not group.is_recurrent]
    chunk = Chunk(0, [0], 0, [[-1, 0] if group.is_recurrent else [0] for group in runner.groups])
    sample = Sample(0, temperature=1.0, noise_key=1, report=LogprobsSpec())
    writes = [TableWrite(group, 0, 0, [0]) for group in paged]
    runner.launch(Plan([], writes, [chunk], [sample], num_tokens=1, wants_mtp=True))()


def _num_bytes(weights: Weights, checkpoint: Checkpoint, settings: Settings) -> int:
    itemsize, fp8 = (chosen_dtype(settings) or checkpoint.dtype).itemsize, weights.fp8
    types = dict.fromkeys(_in_mxfp4(weights, checkpoint.config), INT4) | dict(weights.rounded)
    sizes = {name: bytes_a_weight(dtype) for name, dtype in types.items()}
    sizes |= dict.fromkeys(fp8.names if fp8 else (), 1)
    return int(
        sum(each.numel * sizes.get(name, itemsize) for name, each in weights.tensors.items())
    )


def _in_mxfp4(weights: Weights, config: ModelConfig) -> Iterator[str]:
    """The matrices that the tuned kernels will keep in 4 bits, judged as they judge them."""
    if isinstance(weights.ops, ReferenceOps):
        return
    stacks = defaultdict[str, list[str]](list)
    for weight in config.all_weights():
        if weight.expert and len(weight.shape) == 2 and weight.name in weights.tensors:
            stacks[weight.name.replace(f".experts.{weight.expert[0]}.", ".")].append(weight.name)
    for names in stacks.values():
        if seems_to_hold([weights.tensors[name] for name in names]):
            yield from names


def _check_weights_fit(needed: int, ops: Ops) -> None:
    if needed > (free := free_bytes(ops.device)):
        raise OptionError(
            f"the weights need {needed / 1e9:.1f} GB, but {ops.device} has {free / 1e9:.1f} GB "
            "free; split them over more devices or machines with tp, pp or ep"
        )
