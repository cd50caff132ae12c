"""The operations that a model is made of. An implementation that forgets one cannot be built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megarun.ops.types import (
    Activation,
    AttentionMetadata,
    AttentionSpec,
    CacheSpec,
    Epilogue,
    Filters,
    Fp8,
    History,
    LayerCache,
    Ngrams,
    Norm,
    PackedLinear,
    Penalties,
    Pooling,
    Rotation,
    Routing,
    RowSpec,
    Runs,
    Scan,
    Sinkhorn,
    StateSpec,
)
from megarun.tensors import LazyTensor, Shape

Work = Callable[[], Tensor]


class Ops(ABC):
    """Activations have type `dtype`. The residual stream and logits are fp32."""

    block_size = 32  # tokens in a cache block
    is_asynchronous = False  # calls only queue work, and never wait for the device
    is_packing_briefly = False
    records_steps = True  # else `record` is not used
    has_fp8_units = False  # otherwise FP8 codes are widened before they are multiplied

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = dtype  # of keys and values; E4M3 ones are clamped to its range

    # Steps

    @abstractmethod
    def record(self, work: Work) -> tuple[Tensor, Work]:
        """`work()`, and something that repeats it on whatever the same buffers then hold.

        `work` may take views and call these operations, and nothing else. Recordings share their
        memory, so a result lasts until the next is run.
        """

    def collective(self, function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        """`function(*parts)`, which is free to use PyTorch even in a recording."""
        return function(*parts)

    # Moving values, which is exact

    @abstractmethod
    def join(self, *parts: Tensor) -> Tensor:
        """A contiguous copy of views with up to three dims, side by side along the last."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> None:
        """`x += y * gate`, in place. `gate` is [rows, 1]."""

    def rounded(self, x: Tensor) -> Tensor:
        """In the activations' type. It is `x` itself if that has it."""
        return x.to(self.dtype)

    def add_in_order(self, parts: Tensor) -> Tensor:
        """The sum along dim 0, in fp32 and from the first to the last."""
        total = parts[0].float()
        for part in parts[1:]:
            total += part
        return total.to(parts.dtype)

    def even_bounds(self, num_groups: int, size: int) -> Tensor:
        """Bounds for `linear` that give each group `size` rows."""
        return torch.arange(num_groups + 1, dtype=torch.int32, device=self.device) * size

    def no_slots(self, num_tokens: int) -> Tensor:
        """Slots for `attend` with which it caches nothing."""
        return torch.full((num_tokens,), -1, dtype=torch.int32, device=self.device)

    # Matmuls

    @contextmanager
    def packing_briefly(self) -> Iterator[None]:
        """For matrices that will be copied over others, and dropped."""
        self.is_packing_briefly = True
        try:
            yield
        finally:
            self.is_packing_briefly = False

    @abstractmethod
    def pack(
        self,
        weights: Sequence[LazyTensor],  # [rows, inputs] each
        biases: Sequence[LazyTensor],  # [rows] each, or none
        epilogue: Epilogue,
        dtype: torch.dtype | None,  # None keeps the saved type; int8 and int4 round
    ) -> PackedLinear:
        """Read weights into the layout that `linear` and `embed` take."""

    @abstractmethod
    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> PackedLinear:
        """Read weights into 8 bits. `linear` then quantises its input too."""

    def _stack_biases(self, biases: Sequence[LazyTensor]) -> Tensor | None:
        return torch.stack([self.vector(bias) for bias in biases]) if biases else None

    def vector(self, values: LazyTensor) -> Tensor:
        """In fp32, unless they are integers."""
        dtype = torch.float32 if values.dtype.is_floating_point else values.dtype
        return values.read().to(self.device, dtype, copy=True).contiguous()

    @abstractmethod
    def embed(
        self, ids: Tensor, table: PackedLinear, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        """Scaled rows of a matrix, in fp32. A table that starts at `first_id` gives others 0."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,  # [tokens, inputs]
        matrices: PackedLinear,
        bounds: Tensor | None = None,  # int32 [groups + 1]
        addend: Tensor | None = None,  # fp32 [tokens, rows]: joins the sums before the epilogue
    ) -> Tensor:
        """`x @ weight.T`. With `bounds`, rows `bounds[g]:bounds[g + 1]` use matrix g.

        The result for a row outside the bounds is undefined.
        """

    def linear_of_rows(
        self, x: Tensor, rows: Tensor, matrices: PackedLinear, bounds: Tensor
    ) -> Tensor:
        """This and the other operations that join two are one launch on a GPU."""
        return self.linear(self.take_rows(x, rows), matrices, bounds)

    def result_dtype(self, epilogue: Epilogue) -> torch.dtype:
        return torch.float32 if epilogue.in_float32 else self.dtype

    # Norms

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Normalise the rows of `x`, after adding `add` to them in place."""

    @abstractmethod
    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        """Normalise, in place, the heads at the start of each row, each with its own weight."""

    # Gates

    @abstractmethod
    def gate(
        self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None
    ) -> None:
        """In place, multiply each head of `x` by `activation(gates + bias)`, [rows, heads].

        Both may be views of some columns.
        """

    def scale(self, x: Tensor, factors: Tensor) -> None:
        """In place, multiply each of as many equal runs of columns by its factor, fp32 [runs]."""
        self.gate(x, factors.expand(len(x), -1), Activation.NONE)

    @abstractmethod
    def glu(self, x: Tensor, activation: Activation, limit: float, offset: float) -> Tensor:
        """`activation(gate) * (up + offset)`, of fp32 columns that alternate gate and up.

        Unless `limit` is 0, the gate is first kept below it, and the up within it either way.
        """

    @abstractmethod
    def xielu(self, x: Tensor, constants: Tensor) -> None:
        """In place. `constants` are fp32: `p`, `n`, `beta` and `eps`.

        To `beta * x` it adds `softplus(p) * x * x` above 0, and elsewhere
        `(beta + softplus(n)) * (exp(min(x, eps)) - 1 - x)`.
        """

    @abstractmethod
    def position_gains(
        self, positions: Tensor, strength: float, period: int, offset: int
    ) -> Tensor:
        """fp32 [tokens, 1]: `1 + strength * log(1 + (position + offset) // period)`."""

    @abstractmethod
    def position_powers(self, positions: Tensor, power: float, period: int) -> Tensor:
        """fp32 [tokens, 1]: `(1 + (position + 1) / period) ** power`."""

    # Recurrent layers, in fp32. The result for a token outside the runs is undefined.

    @abstractmethod
    def convolve(
        self,
        x: Tensor,  # [tokens, at least channels]
        taps: Tensor,  # [width, channels], the oldest token's first
        bias: Tensor | None,
        recent: Tensor,  # [blocks, width - 1, channels]
        runs: Runs,
    ) -> Tensor:
        """The SiLU of each channel's causal convolution, [tokens, channels]."""

    @abstractmethod
    def scan(
        self,
        qkv: Tensor,  # a query for each group, a key for each, then a value for each head
        steps: Tensor,  # [tokens, heads], perhaps a view of some columns
        rates: Tensor | None,  # [tokens, heads], with the same stride
        scan: Scan,
        states: Tensor,  # [blocks, heads, panels, key size, STATE_PANEL]
        runs: Runs,
    ) -> Tensor:
        """Each token's `query @ state + skip * value`, [tokens, heads * value_size].

        With `step = softplus(steps + dt_bias)`, a state first decays by `exp(-exp(a_log) *
        step)`. It then gains `outer(key, new)`, where `new` is `step * value`, or with `rates`,
        `sigmoid(rates) * (value - key @ state)`.
        """

    @abstractmethod
    def hash_ngrams(self, token_ids: Tensor, ngrams: Ngrams, recent: Tensor, runs: Runs) -> Tensor:
        """int32 [tokens, heads]. `recent` is fp32 [blocks, n - 1], the latest id first.

        A hash is the XOR of each id times its multiplier. A token outside the runs gets 0.
        """

    # Several residual streams, side by side in a row of fp32

    @abstractmethod
    def stream_weights(self, streams: Tensor, logits: Tensor, sinkhorn: Sinkhorn) -> Tensor:
        """From fp32 logits of the streams before their RMS norm, a weight for each.

        Those for reading n streams come first. If there are more, n for writing follow, and then
        n by n for carrying, whose rows and columns are made to sum to 1.
        """

    @abstractmethod
    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Their weighted sum, in fp32. `weights` is fp32 [tokens, n], and may be a view."""

    @abstractmethod
    def write_streams(self, streams: Tensor, update: Tensor, weights: Tensor) -> None:
        """In place, add `update` to stream j by weight j. `weights` is fp32, and may be a view.

        If n by n more follow, stream j first becomes the sum of each stream i by weight (i, j).
        """

    @abstractmethod
    def match_streams(self, streams: Tensor, keys: Tensor, num_streams: int) -> Tensor:
        """fp32 [tokens, n]: the signed root of `stream @ key / sqrt(size)`, at least 1e-3."""

    # Attention

    @abstractmethod
    def cache_shapes(self, spec: AttentionSpec) -> list[Shape]:
        """The shapes of one block's keys and, if they are stored apart, its values."""

    def block_layout(self, spec: CacheSpec) -> tuple[tuple[Shape, ...], torch.dtype]:
        """The shapes of the parts of one block of any cache, and their type."""
        if isinstance(spec, StateSpec):
            return (spec.recent_shape, spec.state_shape), torch.float32
        if isinstance(spec, RowSpec):
            shape = spec.block_tokens(self.block_size) // spec.ratio, spec.width
            return (shape,), torch.float32 if spec.in_float32 else self.cache_dtype
        return tuple(self.cache_shapes(spec)), self.cache_dtype

    @abstractmethod
    def tile_tokens(self, spec: AttentionSpec) -> int:
        """The most tokens that one of `AttentionMetadata.tiles` may hold."""

    @abstractmethod
    def rotations(
        self, positions: Tensor, frequencies: Tensor, scale: float, lag: int = 0
    ) -> Tensor:
        """fp32 [tokens, 2 * frequencies]: the cosines, then the sines, at `positions - lag`."""

    @abstractmethod
    def attend(
        self,
        qkv: Tensor,  # [tokens, row of `spec`]; overwritten
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,  # fp32 [heads]: what a score loses a token of distance
    ) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys, cache keys and values, and attend causally.

        The first dims of a head rotate, i paired with i + half of them. Returns the output
        [tokens, heads * value_size] and the scores' log-sum-exp, fp32 [tokens, heads]; for a query
        that sees no key they are 0 and -inf.
        """

    def norm_and_attend(self, qkv: Tensor, norm: Norm, *others: Any) -> tuple[Tensor, Tensor]:
        """`others` are the rest of `attend`'s arguments."""
        self.norm_heads(qkv, norm)
        return self.attend(qkv, *others)

    # Sparse attention, on caches of a `RowSpec`. Every block must be on this rank.

    @abstractmethod
    def rotate(self, x: Tensor, rotations: Tensor, rotation: Rotation) -> None:
        """In place."""

    @abstractmethod
    def store_rows(self, x: Tensor, rows: Tensor, slots: Tensor, ratio: int = 1) -> None:
        """Cache the last columns of each token that ends a group of `ratio`."""

    @abstractmethod
    def pool(self, rows: Tensor, metadata: AttentionMetadata, pooling: Pooling) -> Tensor:
        """fp32 [tokens, size]: for a token that ends a group, its pool; for any other, 0.

        `rows` has each token's values, then any scores. Each column has a softmax of its own.
        """

    @abstractmethod
    def select_keys(
        self,
        queries: Tensor,  # [tokens, at least heads * key_size]
        weights: Tensor | None,  # fp32 [tokens, heads]; None is all 1
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        """Which keys are each token's best, by `sum(weight * relu(query @ key))` over the heads.

        int32 [tokens, `selection_size`], rising and then -1. Of equal keys, the earlier is the
        better.
        """

    def selection_size(self, rows: Tensor, metadata: AttentionMetadata, spec: AttentionSpec) -> int:
        return min(spec.top_k, metadata.blocks.shape[-1] * rows.shape[1])

    @abstractmethod
    def attend_selected(
        self,
        queries: Tensor,  # [tokens, at least heads * key_size]
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        selected: Tensor | None = None,  # of `select_keys`; None is every key in the window
        earlier: tuple[Tensor, Tensor] | None = None,  # a result over other keys of the softmax
    ) -> tuple[Tensor, Tensor]:
        """Gives what `attend` does. For a token outside the tiles that is undefined."""

    # Experts

    @abstractmethod
    def route(
        self,
        logits: Tensor,  # fp32 [tokens, experts]
        choice_bias: Tensor | None,  # [experts]: changes which are chosen, not their weights
        routing: Routing,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32), best first, and their weights (fp32): [tokens, top_k]."""

    @abstractmethod
    def weigh_experts(self, logits: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        """The weights that `route` would give to experts that were chosen otherwise."""

    @abstractmethod
    def sort_by_expert(self, chosen: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each of `route`'s choices a row, with each expert's together and in token order.

        Returns each row's token, the bounds of the `own` experts' rows, and each choice's row
        [tokens, top_k], which is -1 for another expert. All int32. Outside the bounds, a row has
        any token.
        """

    def route_and_sort(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing, own: range
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        chosen, weights = self.route(logits, choice_bias, routing)
        return chosen, weights, *self.sort_by_expert(chosen, own)

    @abstractmethod
    def combine(
        self,
        outputs: Tensor,  # [tokens * top_k, size]
        rows: Tensor,  # int32 [tokens, top_k]: which of `outputs`; below 0 to skip
        weights: Tensor,  # fp32 [tokens, top_k]
    ) -> Tensor:
        """Each token's weighted sum of its experts' outputs."""

    # Sampling, on fp32 logits [rows, vocabulary]

    @abstractmethod
    def log_sum_exp(self, logits: Tensor) -> Tensor: ...

    @abstractmethod
    def penalize(self, logits: Tensor, history: History, penalties: Penalties) -> None:
        """In place: divide the logits of tokens seen before, then shift them, and the biased.

        A shift is summed in fp64, and rounded once.
        """

    @abstractmethod
    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        """In place: add -inf where a row's bit is clear. `bits` is uint8, low bit first."""

    @abstractmethod
    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        """In place: divide by the temperature, then set what the filters drop to -inf.

        Top-k keeps ties with the k-th. Top-p keeps a token if the mass before it, likeliest
        first and then by id, is at most p.
        """

    @abstractmethod
    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        """Add Gumbel noise in place, after which the largest logit is a fair sample.

        A token's noise is a hash of its id and the row's key, int32 [rows, 2]. A key of zeros
        means no noise.
        """

    @abstractmethod
    def argmax(self, logits: Tensor) -> Tensor:
        """The largest logit's id, int32 [rows]; of equals the first. -1 unless it is finite."""
