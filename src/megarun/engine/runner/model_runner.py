"""Runs plans on one device."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from megarun.engine.runner.devices import download, fence, made_current, staged
from megarun.engine.runner.inputs import Inputs, Sizes, exact_sizes, pack, unpack
from megarun.engine.runner.kv_cache import KVCache
from megarun.engine.runner.mtp import propose
from megarun.engine.runner.sampler import Sampler, is_plain
from megarun.engine.scheduler.messages import Limits
from megarun.engine.scheduler.plan import CacheGroup, Plan, PlanResult, SampleResult
from megarun.model.layers.base import Step
from megarun.model.layers.moe import MoeConfig
from megarun.model.loaded import LoadedModel
from megarun.model.lora import LoraBatch
from megarun.ops.interface import Ops, Work

# A GPU's step is padded up to one of these token counts. Past the last, launching costs little.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_MAX_KEPT = 128

_Collect = Callable[[], PlanResult]
# A recurrent state that lags behind accepted drafts gives a step a few tokens with no samples.
_MAX_SPARE_SAMPLES = 8


class Graphs:
    """Replays work that reads only buffers whose addresses never change."""

    def __init__(self, ops: Ops, may_pad: bool = True) -> None:
        """Padding rows would count towards an FP8 scale that the whole step shares."""
        self._ops, self._may_pad = ops, may_pad and ops.is_asynchronous
        self._replays: OrderedDict[Hashable, Work] = OrderedDict()

    def recorded(self) -> list[Hashable]:
        return list(self._replays)

    def sizes(self, exact: Sizes) -> Sizes | None:
        """Those of the graph for a step, if there is one."""
        size = max(exact.num_tokens, exact.num_samples)
        if size > BUCKETS[-1] or not self._ops.records_steps:
            return None
        if self._may_pad:
            return Sizes(*[next(bucket for bucket in BUCKETS if bucket >= size)] * 3)
        # A graph of its own for each size pays only for decoding, where sizes recur.
        return exact if exact.num_tokens == exact.num_samples else None

    def run(self, key: Hashable, work: Work) -> Tensor:
        """The result is valid until the next call: all graphs share their memory."""
        if key in self._replays:
            self._replays.move_to_end(key)
            return self._replays[key]()
        if len(self._replays) == _MAX_KEPT:
            self._replays.popitem(last=False)
        result, self._replays[key] = self._ops.record(work)
        return result


class ModelRunner:
    """Replays small steps as graphs, and on an asynchronous device keeps two steps in flight."""

    def __init__(
        self,
        model: LoadedModel,
        groups: list[CacheGroup],
        limits: Limits,
        is_batch_invariant: bool = True,
    ) -> None:
        self.model, self.decoder = model, model.decoder
        self.groups, self.limits, self.is_batch_invariant = groups, limits, is_batch_invariant
        self.draft: Self | None = None  # of a draft model, on the rank that schedules
        ops, mesh, config = self.decoder.ops, self.decoder.mesh, self.decoder.config
        self.depth = 2 if ops.is_asynchronous else 1
        self.resolves_tokens = ops.is_asynchronous
        self._mesh, self._device = mesh, ops.device
        self._last_tokens = torch.zeros(1, dtype=torch.int32, device=ops.device)

        largest = BUCKETS[-1]
        length = sum(Sizes(largest, largest, largest).section_lengths(groups))
        self._fixed_buffer = torch.zeros(length, dtype=torch.int32, device=ops.device)
        shape = 0 if mesh.is_first_stage else largest, config.residual_size
        self._fixed_residual = torch.zeros(shape, dtype=torch.float32, device=ops.device)
        top_ks = [experts.routing.top_k for experts in config.every(MoeConfig)]
        self._fixed_routes = self._fixed_buffer.new_full(
            (largest, len(top_ks), max(top_ks, default=0)), -1
        )
        earlier = config.sublayers(range(mesh.local_layers(config.num_layers).start))
        self._first_mixture = sum(isinstance(sublayer, MoeConfig) for sublayer in earlier)
        self.wake()

    def launch(self, plan: Plan) -> _Collect:
        with made_current(self._device), torch.inference_mode():
            self.cache.prepare(plan)
            collect = self._run(plan)
            wait = fence(self._device)

        def result() -> PlanResult:
            wait()
            return collect()

        return result

    def forget_graphs(self) -> None:
        self._graphs = Graphs(self.decoder.ops, may_pad=self.is_batch_invariant)

    def sleep(self) -> None:
        """Gives up the cache's memory. Whatever it held must be hidden by a new salt."""
        if self.draft:
            self.draft.sleep()
        del self.cache, self._sampler, self._fixed_inputs
        self.forget_graphs()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        ops, tables = self.decoder.ops, (self.limits.max_batch_size, self.limits.max_length)
        self.cache = KVCache(ops, self.model.caches, self.groups, *tables, self._mesh.context)
        if ops.is_asynchronous:
            # MTP layers sit out some steps, and later read the slots that they did not write.
            for name in self.cache.layers.keys() - self.decoder.stack.caches.keys():
                self.cache.layers[name].keys.zero_()
                self.cache.layers[name].values.zero_()
        self._sampler = Sampler(self.decoder, self.cache.history)
        self._fixed_inputs: dict[Sizes, Inputs] = {}
        self.forget_graphs()
        if self.draft:
            self.draft.wake()

    def close(self) -> None:
        if draft := vars(self).get("draft"):
            draft.close()
        vars(self).clear()
        torch.cuda.empty_cache()

    def _run(self, plan: Plan) -> _Collect:
        exact = exact_sizes(plan, self.cache.tile_tokens)
        fixed = self._graph_sizes(exact)
        inputs = self._upload(plan, fixed or exact, is_fixed=bool(fixed))
        start = inputs.token_ids if self._mesh.is_first_stage else self._receive(plan, fixed)
        routes = self._earlier_routes(plan, fixed) if plan.wants_routes else None

        def run(work: Callable[[Tensor, Inputs, Tensor | None], Tensor]) -> Tensor:
            if fixed is None:
                return work(start, inputs, routes)
            key = fixed, work.__name__, plan.wants_routes
            return self._graphs.run(key, partial(work, start, inputs, routes))

        if not self._mesh.is_last_stage:
            self._mesh.send_to_next_stage(run(self._forward)[: plan.num_tokens])
            if routes is not None:
                self._mesh.send_to_next_stage(routes[: plan.num_tokens])
            return lambda: PlanResult([], [])

        self.cache.history.token_ids.view(-1)[inputs.id_slots] = inputs.token_ids
        # Every row of a graph is sampled from, which is wasteful unless nearly all were asked for.
        is_wasteful = (fixed or exact).num_samples > max(64, 2 * plan.num_samples)
        runs_mtp = plan.wants_mtp and self.model.mtp_layers
        collect: _Collect
        if is_plain(plan) and not (is_wasteful or runs_mtp):
            tokens = run(self._forward_and_sample)[: plan.num_samples]
            collect = partial(_plain_result, download(tokens), len(plan.samples))
        else:
            hidden = run(self._forward)
            tokens, collect = self._sampler.run(hidden, inputs, plan)
            if runs_mtp:
                proposal = propose(self.model, self._sampler, hidden, tokens, inputs, plan)
                collect = partial(_with_proposals, collect, list(map(download, proposal)))
        if self.resolves_tokens and plan.num_samples:
            self._last_tokens = tokens.clamp(min=0)
        if routes is None:
            return collect
        host_routes = download(routes[: plan.num_tokens])
        return lambda: collect()._replace(routes=host_routes.numpy())

    def _graph_sizes(self, exact: Sizes) -> Sizes | None:
        sizes, num_spare = self._graphs.sizes(exact), exact.num_tokens - exact.num_samples
        if not sizes and self.groups[-1].is_recurrent and 0 < num_spare <= _MAX_SPARE_SAMPLES:
            return self._graphs.sizes(exact._replace(num_samples=exact.num_tokens))
        return sizes

    def _upload(self, plan: Plan, sizes: Sizes, *, is_fixed: bool) -> Inputs:
        numbers = pack(plan, sizes, self.cache, self.model.adapters)
        packed = staged(torch.from_numpy(numbers), self._device)
        if is_fixed:
            self._fixed_buffer[: len(packed)].copy_(packed, non_blocking=True)
            if sizes not in self._fixed_inputs:
                self._fixed_inputs[sizes] = unpack(self._fixed_buffer, sizes, self.cache)
            inputs = self._fixed_inputs[sizes]
        else:
            inputs = unpack(packed.to(self._device, non_blocking=True), sizes, self.cache)
        if self.resolves_tokens and (plan.decodes or any(c.token_ids[0] < 0 for c in plan.chunks)):
            self._resolve_tokens_in_flight(inputs.token_ids)
        return inputs

    def _receive(self, plan: Plan, fixed: Sizes | None) -> Tensor:
        kept, count = self._fixed_residual, plan.num_tokens
        residual = kept[: fixed.num_tokens] if fixed else kept.new_empty(count, kept.shape[1])
        residual[count:] = 0
        self._mesh.receive_from_previous_stage(residual[:count])
        return residual

    def _earlier_routes(self, plan: Plan, fixed: Sizes | None) -> Tensor:
        """Room for a step's routes, holding those of the earlier stages."""
        kept, count = self._fixed_routes, plan.num_tokens
        routes = kept[: fixed.num_tokens] if fixed else kept.new_full((count, *kept.shape[1:]), -1)
        if not self._mesh.is_first_stage:
            self._mesh.receive_from_previous_stage(routes[:count])
        return routes

    def _resolve_tokens_in_flight(self, token_ids: Tensor) -> None:
        sampled = self._last_tokens.index_select(0, (-1 - token_ids).clamp(min=0))
        torch.where(token_ids < 0, sampled, token_ids, out=token_ids)

    def _forward(self, start: Tensor, inputs: Inputs, routes: Tensor | None) -> Tensor:
        chosen: list[Tensor] | None = None if routes is None else []
        adapters = self.model.adapters
        lora = LoraBatch(adapters, inputs.adapter_ids) if adapters else None
        step = Step(
            self.decoder.ops,
            inputs.positions,
            inputs.caches,
            chosen,
            lora,
            token_ids=inputs.token_ids,
            rotation_rows=inputs.rotation_rows,
        )
        hidden = self.decoder(start, step)
        if chosen and routes is not None:
            self.decoder.ops.collective(partial(_keep, routes[:, self._first_mixture :]), *chosen)
        return hidden

    def _forward_and_sample(self, start: Tensor, inputs: Inputs, routes: Tensor | None) -> Tensor:
        return self._sampler.sample_plainly(self._forward(start, inputs, routes), inputs)


def _keep(routes: Tensor, *chosen: Tensor) -> Tensor:
    for layer, experts in enumerate(chosen):
        routes[:, layer, : experts.shape[1]] = experts
    return routes[0, 0]  # an exchange must give something


def _plain_result(tokens: Tensor, num_samples: int) -> PlanResult:
    token_ids = tokens.numpy()
    samples = list(map(SampleResult, token_ids[:num_samples].tolist()))
    return PlanResult(samples, [], decoded=token_ids[num_samples:])


def _with_proposals(collect: _Collect, proposal: list[Tensor]) -> PlanResult:
    result, by_sample = collect(), zip(*(depth.tolist() for depth in proposal), strict=True)
    samples = [
        sampled_token._replace(proposal=own)
        for sampled_token, own in zip(result.samples, by_sample, strict=False)
    ]
    return result._replace(samples=samples)
