"""The least time in which hardware could run a workload.

The prompts are one step, and each further token of all live requests is another. A step takes the
longer of its arithmetic at the matrix rate and its bytes at the memory bandwidth.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from megarun.jobs.bench.hardware import Hardware
from megarun.jobs.bench.workloads import Workload
from megarun.model.config import ModelConfig
from megarun.model.layers.recurrent import RecurrentConfig
from megarun.model.sublayer import Weight
from megarun.ops.types import AttentionSpec


class Costs:
    """A model's arithmetic and memory traffic."""

    def __init__(
        self, config: ModelConfig, weight_itemsize: Callable[[Weight], float], cache_itemsize: int
    ) -> None:
        matrices = {weight.name: weight for weight in config.weights() if len(weight.shape) == 2}
        blocks = [weight for name, weight in matrices.items() if name.startswith("layers.")]
        head = matrices["embedding.weight" if config.tied_output else "output.weight"]
        self._head_flops = 2 * math.prod(head.shape)
        self._token_flops = 2 * sum(math.prod(weight.shape) * weight.use for weight in blocks)
        self._bytes_by_use = defaultdict[float, float](float)
        for weight in (*blocks, head):
            self._bytes_by_use[weight.use] += math.prod(weight.shape) * weight_itemsize(weight)
        self._caches = Counter(it for it in config.caches() if isinstance(it, AttentionSpec))
        self._cache_itemsize = cache_itemsize
        recurrent = config.every(RecurrentConfig)
        self._state_values = sum(it.num_heads * it.key_size * it.value_size for it in recurrent)

    def least_seconds(self, workload: Workload, hardware: Hardware) -> float:
        requests = workload.requests
        key_flops, key_bytes = self._cache_costs(max(map(sum, requests)))

        def step(positions: Sequence[int], num_logits: int, cache_bytes: int) -> float:
            flops = len(positions) * self._token_flops + num_logits * self._head_flops
            flops += sum(key_flops[position] for position in positions)
            num_bytes = self._weight_bytes(len(positions)) + cache_bytes
            return max(flops / hardware.flops_per_second, num_bytes / hardware.bytes_per_second)

        prompts = [position for num_in, _ in requests for position in range(num_in)]
        seconds = step(prompts, len(prompts if workload.is_scoring else requests), 0)
        for done in range(1, max(num_out for _, num_out in requests)):
            live = [num_in + done - 1 for num_in, num_out in requests if num_out > done]
            seconds += step(live, len(live), sum(key_bytes[position] for position in live))
        return seconds

    def _cache_costs(self, length: int) -> tuple[list[int], list[int]]:
        """The arithmetic and the bytes of a token at each position, over all layers."""
        # A token adds to each value of a state, then multiplies by it. States move in fp32.
        flops, num_bytes = [4 * self._state_values] * length, [8 * self._state_values] * length
        for spec, count in self._caches.items():
            for position in range(length):
                reach = spec.window or length
                num_keys = count * (
                    position % reach + 1 if spec.chunked else min(position + 1, reach)
                )
                flops[position] += num_keys * 2 * spec.num_heads * (spec.key_size + spec.value_size)
                num_bytes[position] += num_keys * spec.values_per_token * self._cache_itemsize
        return flops, num_bytes

    def _weight_bytes(self, num_tokens: int) -> float:
        """With experts chosen at random."""
        return sum(size * (1 - (1 - use) ** num_tokens) for use, size in self._bytes_by_use.items())
