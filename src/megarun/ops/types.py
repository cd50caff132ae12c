"""The plain data that operations take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from torch import Tensor

STATE_PANEL = 32  # a recurrent head's state is stored in runs of this many value dims


class Activation(IntEnum):
    """Numbered, because the kernels switch on it."""

    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    RELU = 5
    SQUARED_RELU = 6
    SIGMOID = 7


@dataclass(frozen=True)
class Epilogue:
    """What a matmul does to its sums, after adding the bias."""

    activation: Activation = Activation.NONE
    gated: bool = False  # outputs alternate gate and up, and become activation(gate) * up
    softcap: float = 0.0  # cap * tanh(x / cap); 0 is off
    in_float32: bool = False  # keep the result in fp32 whatever the activations' type


class Recipe(IntEnum):
    """Which values share an FP8 scale. Numbered, because the kernels switch on it."""

    ROWWISE = 0  # a token's inputs; an output's weights
    TENSORWISE = 1  # all the inputs that meet a matrix in one step; the matrix
    DELAYED = 2  # the same, but both scales were saved in training
    MXFP8 = 3  # each run of 32 along a row


class Fp8(NamedTuple):
    """How to quantise a matmul."""

    recipe: Recipe
    saved_scales: Sequence[tuple[float, float]] = ()  # each group's input and weight, if delayed


class Scaling(NamedTuple):
    """What goes with matrices of FP8 codes."""

    recipe: Recipe
    factors: Tensor  # fp32 [groups, rows, blocks of a row], unless the `Ops` chose otherwise
    input_scales: Tensor  # fp32 [groups], if delayed


@dataclass(frozen=True)
class PackedLinear:
    """One weight matrix, or one for each expert or head, in the layout that its `Ops` chose."""

    weight: Tensor
    bias: Tensor | None  # fp32 [groups, rows], possibly padded
    num_rows: int
    epilogue: Epilogue
    scaling: Scaling | None = field(default=None, kw_only=True)

    @property
    def num_outputs(self) -> int:
        return self.num_rows // 2 if self.epilogue.gated else self.num_rows


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # fp32 [size], or [heads, size] for `norm_heads`
    bias: Tensor | None
    epsilon: float
    centered: bool  # LayerNorm if set, else RMSNorm


@dataclass(frozen=True)
class AttentionSpec:
    """A token's row holds its query heads, then a key for each group, then a value for each."""

    num_heads: int
    num_kv_heads: int
    key_size: int
    value_size: int
    scale: float
    softcap: float = 0.0  # on the scores; 0 is off
    window: int = 0  # how many keys a query sees, its own included; 0 is all
    latent: bool = False  # the row has no values: each is the end of its key
    chunked: bool = False  # a query sees only the keys since the last multiple of `window`
    # Of sparse attention, whose keys are in a cache of rows:
    top_k: int = 0  # how many of them an indexer selects
    ratio: int = 1  # a key stands for this many tokens, and is seen from the last of them on
    run: int = 1  # an index selects this many keys, and those after the last whole run are seen too

    @property
    def heads_per_group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def values_per_token(self) -> int:
        """That must be cached."""
        return self.num_kv_heads * (self.key_size + (0 if self.latent else self.value_size))


@dataclass(frozen=True)
class RowSpec:
    """A cache of plain rows, [blocks, rows of a block, width], that kernels gather from.

    Attention's row is a key for each group, then a value for each.
    """

    width: int
    ratio: int = 1  # tokens a row
    window: int = 0  # how many of the latest tokens are read; 0 is all
    in_float32: bool = False  # whatever the cache's type

    @property
    def values_per_token(self) -> float:
        return self.width / self.ratio

    def block_tokens(self, block_size: int) -> int:
        """So that no row is split between blocks."""
        return math.lcm(block_size, self.ratio)


@dataclass(frozen=True)
class StateSpec:
    """A recurrent sublayer's block is its state after some token, in two fp32 parts."""

    recent_shape: tuple[int, ...]  # the inputs that its convolution still needs
    state_shape: tuple[int, ...]


CacheSpec = AttentionSpec | RowSpec | StateSpec


class LayerCache(NamedTuple):
    """One layer's keys and values. Dim 0 is the block; the rest is up to the `Ops`."""

    keys: Tensor
    values: Tensor


class AttentionMetadata(NamedTuple):
    """Where a step's tokens are, in their sequences and in the cache. All int32.

    A slot or block below 0 is padding, or lives on another rank: it is neither written nor read.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    # [tiles, 4], each a run of one sequence's tokens: first token, token count, first position,
    # and where that sequence's table starts in `blocks`, flattened.
    tiles: Tensor
    blocks: Tensor  # [tables, blocks of a sequence]


class Rotation(NamedTuple):
    """Which of a row's values `Ops.rotate` turns."""

    num_heads: int  # from the start of the row
    head_size: int
    at_end: bool = False  # a head's last dims, each with its neighbour; else as `Ops.attend` does
    is_inverse: bool = False


class Pooling(NamedTuple):
    """How each group of `ratio` tokens becomes one row of `size`."""

    size: int
    ratio: int
    # fp32 [ratio, size]: added to the scores of each token of a group. With none, a pool is a mean.
    # With twice the columns, a pool also covers the group before, through the first half of them.
    position_bias: Tensor | None = None

    @property
    def num_groups(self) -> int:
        return 1 if self.position_bias is None else self.position_bias.shape[1] // self.size


class Sinkhorn(NamedTuple):
    """The constants of one hyper-connection."""

    num_streams: int
    scales: Tensor  # fp32 [3]: of the logits for reading, writing and carrying; or only the first
    bias: Tensor  # fp32, one for each logit
    num_iterations: int
    epsilon: float  # keeps weights and their sums above 0
    norm_epsilon: float
    is_inside_root: bool  # `norm_epsilon` joins the mean square, and not its root


class Ngrams(NamedTuple):
    """How the n-grams that end at a token become rows of a table. The tensors are int64."""

    multipliers: Tensor  # [n]: of a token's id, and of each id before it
    moduli: Tensor  # [heads]: as many for 2-grams as for 3-grams, and so on
    offsets: Tensor  # [heads]
    end_id: int  # stands for the tokens before a sequence's start, and before the last such id


class Runs(NamedTuple):
    """Which states a step's tokens start from and leave."""

    # int32 [runs, 4], each consecutive tokens of another sequence: first token, token count (0 is
    # padding), the block to start from (-1 is zeros), and the block to leave: perhaps the same,
    # or -1 for none. No run starts from a block that another leaves.
    table: Tensor


class Scan(NamedTuple):
    """A recurrent sublayer's constants. Each tensor is fp32 [heads]."""

    num_groups: int
    value_size: int
    min_dt: float
    a_log: Tensor
    dt_bias: Tensor
    skip: Tensor | None
    # The steps and `dt_bias` are then [heads * key size], and each row of a state has its decay.
    decays_by_key: bool = False


class StepCache(NamedTuple):
    """A sublayer's cache, and where a step's tokens are in it."""

    blocks: LayerCache
    places: AttentionMetadata | Runs  # for attention, and for a recurrent sublayer


@dataclass(frozen=True)
class Routing:
    """How a token chooses experts, and weighs them."""

    top_k: int
    sigmoid: bool = False  # score each expert alone, not by a softmax over all
    renormalize: bool = True  # make the chosen weights sum to 1
    scale: float = 1.0
    # Experts come in `num_groups` runs, of which only the best `top_groups` can be chosen from.
    # A run is as good as the sum of its best `group_score_size` scores.
    num_groups: int = 1
    top_groups: int = 1
    group_score_size: int = 1
    groups_by_logits: bool = False  # rank by the logits themselves, not by their scores
    sqrt_softplus: bool = False  # score each expert alone by that, in place of the sigmoid


class Filters(NamedTuple):
    """How each row of logits is narrowed before a sample. Each is [rows]."""

    temperature: Tensor  # fp32; 0 leaves the row as it is
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # fp32; 1 is off
    min_p: Tensor  # fp32; 0 is off


class History(NamedTuple):
    """The ids of the tokens in the cache. Both int32."""

    token_ids: Tensor  # [blocks, tokens of a block]
    tables: Tensor  # [tables, blocks of a sequence]


class Penalties(NamedTuple):
    """For some rows of logits, each at most once."""

    # int32 [rows, 9]: the row, and its sequence's table; the positions at which repeats start to
    # count, the answer starts and the sequence ends; where its biases start and end; and a token
    # (or -1) straight after which the last is banned.
    integers: Tensor
    # fp64 [rows, 4]: a repeat's divisor if its logit is positive, and if not; then the presence
    # and frequency penalties.
    amounts: Tensor
    bias_ids: Tensor  # int32; no row has one twice
    biases: Tensor  # fp64
