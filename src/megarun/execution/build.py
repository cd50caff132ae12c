"""Assembles an engine from a checkpoint and its settings."""

import logging

from megarun.checkpoint.types import Checkpoint
from megarun.errors import OptionError
from megarun.execution.cache import bytes_per_block
from megarun.execution.devices import choose_ops, chosen_dtype, free_bytes, policy_of
from megarun.execution.leader import Leader
from megarun.execution.runner import Runner
from megarun.model.config import ModelConfig
from megarun.model.decoder import Decoder
from megarun.model.quantization import choose_quantization
from megarun.model.sharding import own_weights
from megarun.model.weights import Weights
from megarun.ops.interface import Ops
from megarun.parallel.layout import Layout
from megarun.parallel.mesh import ALONE, Mesh
from megarun.scheduling.blocks import BlockPool
from megarun.scheduling.loop import StepLoop
from megarun.scheduling.messages import Limits, ReadingSpec
from megarun.scheduling.plan import Chunk, Draw, Executor, Plan, TableWrite
from megarun.scheduling.scheduler import Policy, Scheduler
from megarun.settings import Settings
from megarun.util.progress import Advance, ignore_progress

logger = logging.getLogger(__name__)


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


def build_runner(
    checkpoint: Checkpoint,
    settings: Settings,
    ops: Ops,
    mesh: Mesh,
    advance: Advance = ignore_progress,
    num_local_ranks: int = 1,
) -> Runner:
    """Every rank of `mesh` must call this. `num_local_ranks` are on this machine."""
    config = checkpoint.config
    max_length = _max_length(config, settings)
    tensors = own_weights(config, checkpoint.weights, mesh)
    fp8 = choose_quantization(settings.fp8, config, checkpoint.fp8_scales)
    itemsize = (chosen_dtype(settings) or checkpoint.dtype).itemsize
    num_bytes = sum(
        tensor.numel * (1 if fp8 and name in fp8.names else itemsize)
        for name, tensor in tensors.items()
    )
    _check_weights_fit(num_bytes, ops)
    dtype = ops.dtype if ops.is_asynchronous else chosen_dtype(settings)
    decoder = Decoder(Weights(config, tensors, ops, dtype, advance, fp8=fp8), mesh)

    block_size = ops.block_size * mesh.context.size
    num_sharing = num_local_ranks if policy_of(ops.device).ranks_share_memory else 1
    num_blocks = mesh.least(_num_blocks(decoder, settings, max_length, num_sharing))
    max_length = _fit_length(max_length, num_blocks * block_size, settings)
    limits = Limits(config.vocab_size, max_length, settings.max_batch_size)
    runner = Runner(decoder, num_blocks, limits, may_pad=not (fp8 and fp8.depends_on_batch))
    if not ops.is_asynchronous:
        _warm_up(runner)
    return runner


def build_loop(runner: Runner, settings: Settings) -> StepLoop:
    """On rank 0 of a replica. The others must `follow`."""
    ops, layout = runner.decoder.ops, runner.decoder.mesh.layout
    executor: Executor = runner if layout.replica_size == 1 else Leader(runner)
    policy = Policy(
        settings.max_batch_size,
        _max_step_tokens(settings, ops),
        settings.prefix_cache,
        run_ahead=executor.resolves_tokens,
        num_stages=layout.pp,
    )
    block_size = ops.block_size * layout.cp
    max_idle = policy_of(ops.device).max_idle_tokens
    pool = BlockPool(runner.cache.num_blocks, block_size, max_idle and max_idle // ops.block_size)
    return StepLoop(Scheduler(pool, policy), executor, runner.limits)


def _warm_up(runner: Runner) -> None:
    """One token, so that kernels are compiled while loading and not during the first request."""
    draw = Draw(0, temperature=1.0, noise_key=1, report=ReadingSpec())
    runner.launch(
        Plan([], [TableWrite(0, 0, [0])], [Chunk(0, [0], 0, [0])], [draw], num_tokens=1)
    )()


def _max_step_tokens(settings: Settings, ops: Ops) -> int:
    return settings.max_step_tokens or policy_of(ops.device).max_step_tokens


def _max_length(config: ModelConfig, settings: Settings) -> int:
    max_length = settings.max_length or config.context_length
    if config.learned_positions and max_length > config.context_length:
        raise OptionError(
            f"max_length={max_length}, but the model has only {config.context_length} positions"
        )
    return max_length


def _check_weights_fit(needed: int, ops: Ops) -> None:
    if needed > (free := free_bytes(ops.device)):
        raise OptionError(
            f"the weights need {needed / 1e9:.1f} GB, but {ops.device} has {free / 1e9:.1f} GB "
            "free; split them over more devices or machines with tp, pp or ep"
        )


def _num_blocks(decoder: Decoder, settings: Settings, max_length: int, num_sharing: int) -> int:
    ops, config = decoder.ops, decoder.config
    block_size = ops.block_size * decoder.mesh.context.size
    block_bytes = bytes_per_block(ops, decoder.stack.caches)
    free = free_bytes(ops.device) // num_sharing
    if settings.cache_tokens:
        num_blocks = -(-settings.cache_tokens // block_size)
        if num_blocks * block_bytes > free:
            raise OptionError(
                f"cache_tokens={settings.cache_tokens} needs {num_blocks * block_bytes / 1e9:.1f} "
                f"GB, but {ops.device} has {free / 1e9:.1f} GB free"
            )
        return num_blocks
    policy = policy_of(ops.device)
    fraction = settings.memory_fraction or policy.memory_fraction
    if policy.workspace_bytes:
        floats = 6 * config.hidden_size + max(s.working_floats(config) for s in config.sublayers())
        free -= policy.workspace_bytes + 4 * floats * _max_step_tokens(settings, ops)
    most_useful = settings.max_batch_size * -(-max_length // block_size)
    return max(1, min(int(free * fraction) // block_bytes, most_useful))


def _fit_length(max_length: int, cache_tokens: int, settings: Settings) -> int:
    """One sequence must always fit the cache, or it could never finish."""
    if max_length <= cache_tokens:
        return max_length
    if settings.max_length:
        raise OptionError(f"max_length={max_length}, but the cache holds {cache_tokens} tokens")
    if not settings.cache_tokens:
        logger.warning("Free memory limits the context to %d tokens.", cache_tokens)
    return cache_tokens
