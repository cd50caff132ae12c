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
    """The `Executor` of one device. Where it is one rank of several, all must run each plan.

    On an asynchronous one it keeps two steps in flight and replays small steps as graphs.
    """

    def __init__(self, decoder: Decoder, num_blocks: int, limits: Limits, may_pad: bool) -> None:
        ops, spec = decoder.ops, decoder.layers[0].attention.spec
        self.depth = 2 if ops.is_asynchronous else 1
        self.resolves_tokens = ops.is_asynchronous
        self.decoder, self.num_blocks, self.limits = decoder, num_blocks, limits
        self._mesh = mesh = decoder.mesh
        self._device = ops.device
        self._block_size, self._tile_tokens = ops.block_size, ops.tile_tokens(spec)
        self._cache = Cache(ops, spec, len(decoder.layers), num_blocks)
        self._sampler = Sampler(decoder)
        self._graphs = Graphs(ops.device, may_pad)
        self._uses_graphs = ops.is_asynchronous
        self._padded_inputs: dict[int, Inputs] = {}
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=ops.device)

        largest = BUCKETS[-1] if self._uses_graphs else 0
        max_blocks = limits.max_length // ops.block_size + mesh.context.size
        table_length = min(largest, limits.max_batch_size) * max_blocks
        length = sum(Sizes(largest, largest, largest).section_lengths()) + table_length
        self._fixed_buffer = torch.zeros(length, dtype=torch.int32, device=ops.device)
        shape = 0 if mesh.is_first_stage else largest, decoder.config.hidden_size
        self._fixed_residual = torch.zeros(shape, dtype=torch.float32, device=ops.device)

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
        sizes = plan.num_tokens, len(plan.draws)
        bucket = self._graphs.bucket(*sizes) if self._uses_graphs else None
        inputs = self._upload(plan, bucket)
        start = inputs.token_ids if self._mesh.is_first_stage else self._receive(plan, bucket)

        def run(work: Callable[[Tensor, Inputs], Tensor]) -> Tensor:
            if bucket is None:
                return work(start, inputs)
            return self._graphs.run((bucket, work.__name__), partial(work, start, inputs))

        if not self._mesh.is_last_stage:
            self._mesh.send_to_next_stage(run(self._forward)[: plan.num_tokens])
            return self._last_tokens, lambda: Outcome([], [])

        # Every row of a graph is drawn from, which is wasteful unless nearly all were asked for.
        if not is_plain(plan) or (bucket or 0) > max(64, 2 * len(plan.draws)):
            return self._sampler.run(run(self._forward), inputs, plan)
        tokens = run(self._forward_and_draw)[: len(plan.draws)]
        host_tokens = download(tokens)
        return tokens, lambda: Outcome(list(map(Drawn, host_tokens.tolist())), [])

    def _upload(self, plan: Plan, bucket: int | None) -> Inputs:
        sizes = Sizes(bucket, bucket, bucket) if bucket else exact_sizes(plan, self._tile_tokens)
        numbers = pack(plan, sizes, self._block_size, self._tile_tokens, self._mesh.context)
        packed = staged(torch.from_numpy(numbers), self._device)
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

    def _receive(self, plan: Plan, bucket: int | None) -> Tensor:
        fixed = self._fixed_residual
        residual = fixed[:bucket] if bucket else fixed.new_empty(plan.num_tokens, fixed.shape[1])
        residual[plan.num_tokens :] = 0
        self._mesh.receive_from_previous_stage(residual[: plan.num_tokens])
        return residual

    def _resolve_tokens_in_flight(self, token_ids: Tensor) -> None:
        drawn = self._last_tokens.index_select(0, (-1 - token_ids).clamp(min=0))
        torch.where(token_ids < 0, drawn, token_ids, out=token_ids)

    def _forward(self, start: Tensor, inputs: Inputs) -> Tensor:
        return self.decoder(start, self._cache.layers, inputs.paging)

    def _forward_and_draw(self, start: Tensor, inputs: Inputs) -> Tensor:
        return self._sampler.draw_plainly(self._forward(start, inputs), inputs)
