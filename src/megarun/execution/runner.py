"""Runs plans on one device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megarun.execution.cache import Cache
from megarun.execution.devices import download, fence, made_current, staged
from megarun.execution.graphs import BUCKETS, Graphs
from megarun.execution.inputs import Inputs, Sizes, exact_sizes, pack, unpack
from megarun.execution.sampler import Sampler, is_plain
from megarun.model.decoder import Decoder
from megarun.ops.types import StepCache
from megarun.scheduling.messages import Command, Limits
from megarun.scheduling.plan import DrawResult, Plan, PlanResult


class Runner:
    """The `Executor` of one device. Where it is one rank of several, all must run each plan.

    It replays small steps as graphs, and on an asynchronous device keeps two steps in flight.
    """

    def __init__(self, decoder: Decoder, num_blocks: int, limits: Limits, may_pad: bool) -> None:
        ops, mesh = decoder.ops, decoder.mesh
        self.depth = 2 if ops.is_asynchronous else 1
        self.resolves_tokens = ops.is_asynchronous
        self.decoder, self.limits = decoder, limits
        self._mesh, self._device = mesh, ops.device
        tables = limits.max_batch_size, limits.max_length
        self.cache = Cache(ops, decoder.stack.caches, num_blocks, *tables, mesh.context)
        self._sampler = Sampler(decoder, self.cache.history)
        self._graphs = Graphs(ops, may_pad)
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=ops.device)

        largest = BUCKETS[-1]
        length = sum(Sizes(largest, largest, largest).section_lengths())
        self._fixed_buffer = torch.zeros(length, dtype=torch.int32, device=ops.device)
        self._fixed_inputs: dict[Sizes, Inputs] = {}
        shape = 0 if mesh.is_first_stage else largest, decoder.config.hidden_size
        self._fixed_residual = torch.zeros(shape, dtype=torch.float32, device=ops.device)

    def launch(self, plan: Plan) -> Callable[[], PlanResult]:
        with made_current(self._device), torch.inference_mode():
            self.cache.prepare(plan)
            tokens, collect = self._run(plan)
            if self.resolves_tokens and plan.draws:
                self._last_tokens = tokens.clamp(min=0)
            wait = fence(self._device)

        def result() -> PlanResult:
            wait()
            return collect()

        return result

    def control(self, command: Command) -> list[Any]:
        try:
            with made_current(self._device), torch.inference_mode():
                return [command.run(self)]
        except Exception as error:
            return [error]

    def close(self) -> None:
        vars(self).clear()
        torch.cuda.empty_cache()

    def _run(self, plan: Plan) -> tuple[Tensor, Callable[[], PlanResult]]:
        exact = exact_sizes(plan, self.cache.tile_tokens)
        fixed = self._graphs.sizes(exact)
        inputs = self._upload(plan, fixed or exact, is_fixed=bool(fixed))
        start = inputs.token_ids if self._mesh.is_first_stage else self._receive(plan, fixed)

        def run(work: Callable[[Tensor, Inputs], Tensor]) -> Tensor:
            if fixed is None:
                return work(start, inputs)
            return self._graphs.run((fixed, work.__name__), partial(work, start, inputs))

        if not self._mesh.is_last_stage:
            self._mesh.send_to_next_stage(run(self._forward)[: plan.num_tokens])
            return self._last_tokens, lambda: PlanResult([], [])

        self.cache.history.token_ids.view(-1)[inputs.id_slots] = inputs.token_ids
        # Every row of a graph is drawn from, which is wasteful unless nearly all were asked for.
        if not is_plain(plan) or (fixed or exact).num_draws > max(64, 2 * len(plan.draws)):
            return self._sampler.run(run(self._forward), inputs, plan)
        tokens = run(self._forward_and_draw)[: len(plan.draws)]
        host_tokens = download(tokens)
        return tokens, lambda: PlanResult(list(map(DrawResult, host_tokens.tolist())), [])

    def _upload(self, plan: Plan, sizes: Sizes, *, is_fixed: bool) -> Inputs:
        packed = staged(torch.from_numpy(pack(plan, sizes, self.cache)), self._device)
        if is_fixed:
            self._fixed_buffer[: len(packed)].copy_(packed, non_blocking=True)
            if sizes not in self._fixed_inputs:
                self._fixed_inputs[sizes] = unpack(self._fixed_buffer, sizes, self.cache)
            inputs = self._fixed_inputs[sizes]
        else:
            inputs = unpack(packed.to(self._device, non_blocking=True), sizes, self.cache)
        if self.resolves_tokens and any(chunk.token_ids[-1] < 0 for chunk in plan.chunks):
            self._resolve_tokens_in_flight(inputs.token_ids)
        return inputs

    def _receive(self, plan: Plan, fixed: Sizes | None) -> Tensor:
        kept, count = self._fixed_residual, plan.num_tokens
        residual = kept[: fixed.num_tokens] if fixed else kept.new_empty(count, kept.shape[1])
        residual[count:] = 0
        self._mesh.receive_from_previous_stage(residual[:count])
        return residual

    def _resolve_tokens_in_flight(self, token_ids: Tensor) -> None:
        drawn = self._last_tokens.index_select(0, (-1 - token_ids).clamp(min=0))
        torch.where(token_ids < 0, drawn, token_ids, out=token_ids)

    def _forward(self, start: Tensor, inputs: Inputs) -> Tensor:
        cache = [StepCache(layer, inputs.paging) for layer in self.cache.layers]
        return self.decoder(start, inputs.paging.positions, cache)

    def _forward_and_draw(self, start: Tensor, inputs: Inputs) -> Tensor:
        return self._sampler.draw_plainly(self._forward(start, inputs), inputs)
