"""The least time in which hardware could run a workload.

The prompts are one step, and each further token of all live requests is another. A step takes the
longer of its arithmetic at the matrix rate and its bytes at the memory bandwidth.
"""

import math
from collections.abc import Callable, Sequence

from megarun.jobs.bench.hardware import Hardware
from megarun.jobs.bench.workloads import Workload
from megarun.model.attention import attention_spec
from megarun.model.config import ModelConfig
from megarun.model.schema import weight_shapes


class Costs:
    """A model's arithmetic and memory traffic."""

    def __init__(
        self, config: ModelConfig, weight_itemsize: Callable[[str], int], cache_itemsize: int
    ) -> None:
        self._config = config
        sizes = {name: math.prod(shape) for name, shape in weight_shapes(config) if len(shape) == 2}
        blocks = [name for name in sizes if name.startswith("layers.")]
        head = "embedding.weight" if config.tied_output else "output.weight"
        routed = {name for name in blocks if ".experts." in name}
        experts = config.experts
        self._chosen_share = experts.routing.top_k / experts.num_experts if experts else 0.0

        self._head_flops = 2 * sizes[head]
        self._token_flops = 2 * sum(
            sizes[name] * (self._chosen_share if name in routed else 1) for name in blocks
        )
        num_bytes = {name: sizes[name] * weight_itemsize(name) for name in (*blocks, head)}
        self._routed_bytes = sum(num_bytes[name] for name in routed)
        self._dense_bytes = sum(num_bytes.values()) - self._routed_bytes

        spec = attention_spec(config, config.layers[0])
        self._key_flops = 2 * spec.num_heads * (spec.key_size + spec.value_size)
        cached_size = spec.key_size if spec.latent else spec.key_size + spec.value_size
        self._key_bytes = spec.num_groups * cached_size * cache_itemsize

    def least_seconds(self, workload: Workload, hardware: Hardware) -> float:
        requests = workload.requests
        num_keys = self._keys_seen(max(map(sum, requests)))

        def step(positions: Sequence[int], num_logits: int, num_cached: int) -> float:
            flops = len(positions) * self._token_flops + num_logits * self._head_flops
            flops += sum(num_keys[position] for position in positions) * self._key_flops
            num_bytes = self._weight_bytes(len(positions)) + num_cached * self._key_bytes
            return max(flops / hardware.flops_per_second, num_bytes / hardware.bytes_per_second)

        prompts = [position for num_in, _ in requests for position in range(num_in)]
        seconds = step(prompts, len(prompts if workload.is_scoring else requests), 0)
        for done in range(1, max(num_out for _, num_out in requests)):
            live = [num_in + done - 1 for num_in, num_out in requests if num_out > done]
            seconds += step(live, len(live), sum(num_keys[position] for position in live))
        return seconds

    def _keys_seen(self, length: int) -> list[int]:
        """By position, over all layers."""
        windows = [layer.window or length for layer in self._config.layers]
        return [sum(min(position + 1, window) for window in windows) for position in range(length)]

    def _weight_bytes(self, num_tokens: int) -> float:
        """With experts chosen at random."""
        return self._dense_bytes + self._routed_bytes * (1 - (1 - self._chosen_share) ** num_tokens)
