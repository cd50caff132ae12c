"""Runs plans on one device."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from megarun.engine.cache import Cache
from megarun.engine.graphs import BUCKETS, Graphs
from megarun.engine.inputs import Inputs, Sizes, exact_sizes, pack, unpack
from megarun.engine.messages import Limits
from megarun.engine.plan import Drawn, Outcome, Plan
from megarun.engine.sampler import Sampler, is_plain
from megarun.engine.transfer import download, fence, staged
from megarun.model.decoder import Decoder


class Runner:
    """The `Executor` of one device.

    On an asynchronous one it keeps two steps in flight and replays small steps as graphs.
    """

    def __init__(self, decoder: Decoder, num_blocks: int, limits: Limits) -> None:
        ops, spec = decoder.ops, decoder.layers[0].attention.spec
        self.depth = 2 if ops.is_asynchronous else 1
        self.resolves_tokens = ops.is_asynchronous
        self._decoder = decoder
        self._device = ops.device
        self._block_size, self._tile_tokens = ops.block_size, ops.tile_tokens(spec)
        self._cache = Cache(ops, spec, len(decoder.layers), num_blocks)
        self._sampler = Sampler(decoder)
        self._graphs = Graphs(ops.device)
        self._buckets = BUCKETS if ops.is_asynchronous else ()
        self._padded_inputs: dict[int, Inputs] = {}
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=ops.device)

        largest = max(self._buckets, default=0)
        table_length = min(largest, limits.max_batch_size) * -(-limits.max_length // ops.block_size)
        length = sum(Sizes(largest, largest, largest).section_lengths()) + table_length
        self._fixed_buffer = torch.zeros(length, dtype=torch.int32, device=ops.device)

    def launch(self, plan: Plan) -> Callable[[], Outcome]:
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else None
        with on_device or nullcontext(), torch.inference_mode():
            self._cache.copy_blocks(plan.copies)
            tokens, collect = self._run(plan)
            if self.resolves_tokens and plan.draws:
                self._last_tokens = tokens.clamp(min=0)
            wait = fence(self._device)

        def outcome() -> Outcome:
            wait()
            return collect()

        return outcome

    def close(self) -> None:
        vars(self).clear()
        torch.cuda.empty_cache()

    def _run(self, plan: Plan) -> tuple[Tensor, Callable[[], Outcome]]:
        size = max(plan.num_tokens, len(plan.draws))
        bucket = next((bucket for bucket in self._buckets if bucket >= size), None)
        inputs = self._upload(plan, bucket)

        def run(work: Callable[[Inputs], Tensor]) -> Tensor:
            if bucket is None:
                return work(inputs)
            return self._graphs.run((bucket, work.__name__), partial(work, inputs))

        # Every row of a graph is drawn from, which is wasteful unless nearly all were asked for.
        if not is_plain(plan) or (bucket or 0) > max(64, 2 * len(plan.draws)):
            return self._sampler.run(run(self._forward), inputs, plan)
        tokens = run(self._forward_and_draw)[: len(plan.draws)]
        host_tokens = download(tokens)
        return tokens, lambda: Outcome(list(map(Drawn, host_tokens.tolist())), [])

    def _upload(self, plan: Plan, bucket: int | None) -> Inputs:
        sizes = Sizes(bucket, bucket, bucket) if bucket else exact_sizes(plan, self._tile_tokens)
        packed = torch.from_numpy(pack(plan, sizes, self._block_size, self._tile_tokens))
        packed = staged(packed, self._device)
        if bucket is None:
            inputs = unpack(packed.to(self._device, non_blocking=True), sizes)
        else:
            self._fixed_buffer[: len(packed)].copy_(packed, non_blocking=True)
            if bucket not in self._padded_inputs:
                self._padded_inputs[bucket] = unpack(self._fixed_buffer, sizes)
            inputs = self._padded_inputs[bucket]
        if any(chunk.token_ids[-1] < 0 for chunk in plan.chunks):
            self._resolve_tokens_in_flight(inputs.token_ids)
        return inputs

    def _resolve_tokens_in_flight(self, token_ids: Tensor) -> None:
        drawn = self._last_tokens.index_select(0, (-1 - token_ids).clamp(min=0))
        torch.where(token_ids < 0, drawn, token_ids, out=token_ids)

    def _forward(self, inputs: Inputs) -> Tensor:
        return self._decoder(inputs.token_ids, self._cache.layers, inputs.paging)

    def _forward_and_draw(self, inputs: Inputs) -> Tensor:
        return self._sampler.draw_plainly(self._forward(inputs), inputs)
