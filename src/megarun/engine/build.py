"""Assembles an engine from a checkpoint and its settings."""

import logging

from megarun.checkpoint.types import Checkpoint
from megarun.engine.blocks import BlockPool
from megarun.engine.cache import bytes_per_block
from megarun.engine.devices import choose_ops, chosen_dtype
from megarun.engine.loop import StepLoop
from megarun.engine.memory import free_bytes
from megarun.engine.messages import Limits, Report
from megarun.engine.plan import Chunk, Draw, Executor, Plan
from megarun.engine.ranks import Leader
from megarun.engine.runner import Runner
from megarun.engine.scheduler import Policy, Scheduler
from megarun.errors import OptionError
from megarun.model.config import ModelConfig
from megarun.model.decoder import Decoder
from megarun.model.quantization import choose_quantization, is_quantized
from megarun.model.sharding import own_weights
from megarun.model.weights import Weights
from megarun.ops.reference import Ops
from megarun.parallel.layout import Layout
from megarun.parallel.mesh import ALONE, Mesh
from megarun.progress import Advance, ignore_progress
from megarun.settings import Settings

logger = logging.getLogger(__name__)

# A CPU's cache takes memory only as it is written, so finished prompts may not fill all of it.
_CPU_MAX_IDLE_TOKENS = 8192
# What a step on a GPU needs besides its activations: slices of logits, and the graphs' memory.
_GPU_WORKSPACE_BYTES = 3 << 29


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
    num_sharing: int = 1,
) -> Runner:
    """Every rank of `mesh` must call this. `num_sharing` ranks draw on the same memory."""
    config = checkpoint.config
    max_length = _max_length(config, settings)
    tensors = own_weights(config, checkpoint.weights, mesh)
    fp8 = choose_quantization(settings.fp8, config, checkpoint.fp8_scales)
    itemsize = (chosen_dtype(settings) or checkpoint.dtype).itemsize
    num_bytes = sum(
        tensor.numel * (1 if fp8 and is_quantized(config, name) else itemsize)
        for name, tensor in tensors.items()
    )
    _check_weights_fit(num_bytes, ops)
    dtype = ops.dtype if ops.is_asynchronous else chosen_dtype(settings)
    decoder = Decoder(Weights(config, tensors, ops, dtype, advance, fp8=fp8), mesh)

    block_size = ops.block_size * mesh.context.size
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
    max_idle = None if ops.device.type == "cuda" else _CPU_MAX_IDLE_TOKENS // ops.block_size
    pool = BlockPool(runner.num_blocks, block_size, max_idle)
    return StepLoop(Scheduler(pool, policy), executor, runner.limits)


def _warm_up(runner: Runner) -> None:
    """One token, so that kernels are compiled while loading and not during the first request."""
    draw = Draw(0, temperature=1.0, noise_key=1, report=Report())
    runner.launch(Plan(chunks=[Chunk(0, [0], [0])], draws=[draw], num_tokens=1))()


def _max_step_tokens(settings: Settings, ops: Ops) -> int:
    return settings.max_step_tokens or (8192 if ops.device.type == "cuda" else 512)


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
    block_bytes = bytes_per_block(ops, decoder.layers[0].attention.spec, len(decoder.layers))
    free = free_bytes(ops.device) // num_sharing
    if settings.cache_tokens:
        num_blocks = -(-settings.cache_tokens // block_size)
        if num_blocks * block_bytes > free:
            raise OptionError(
                f"cache_tokens={settings.cache_tokens} needs {num_blocks * block_bytes / 1e9:.1f} "
                f"GB, but {ops.device} has {free / 1e9:.1f} GB free"
            )
        return num_blocks
    fraction = settings.memory_fraction or (0.9 if ops.device.type == "cuda" else 0.5)
    if ops.device.type == "cuda":
        fan_out = config.experts.routing.top_k if config.experts else 1
        floats_per_token = (6 + fan_out) * config.hidden_size + config.mlp_size
        free -= _GPU_WORKSPACE_BYTES + 4 * floats_per_token * _max_step_tokens(settings, ops)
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
