"""The GPU's operations that choose: a token's experts, and the next token."""

from functools import partial

import torch
from torch import Tensor
from triton import cdiv

from megarun.ops.cuda import experts, sampling, tiles
from megarun.ops.cuda.launcher import CudaLauncher
from megarun.ops.types import (
    Filters,
    History,
    Penalties,
    Routing,
)

_Sorted = tuple[Tensor, Tensor, Tensor]


class CudaChoosing(CudaLauncher):
    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        return self._route(logits, choice_bias, routing, (None,) * 3, range(0))

    def sort_by_expert(self, chosen: Tensor, own: range) -> _Sorted:
        return self._sort(_room_to_sort(chosen, chosen.shape[1], own), chosen, own)

    def route_and_sort(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing, own: range
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        room = _room_to_sort(logits, routing.top_k, own)
        chosen, weights = self._route(logits, choice_bias, routing, room, own)
        return chosen, weights, *(room if len(logits) == 1 else self._sort(room, chosen, own))

    def _route(
        self,
        logits: Tensor,
        choice_bias: Tensor | None,
        routing: Routing,
        room: tuple[Tensor | None, ...],
        own: range,
    ) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), routing.top_k)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        self.launch(
            experts.route,
            (len(logits),),
            *(chosen, weights, logits, choice_bias, *room, own.start, len(own)),
            *(logits.shape[1], routing.top_k),
            *(routing.sigmoid, routing.groups_by_logits, routing.renormalize, routing.scale),
            *(routing.num_groups, routing.top_groups, routing.group_score_size),
            num_warps=1,
        )
        return chosen, weights

    def _sort(self, room: _Sorted, chosen: Tensor, own: range) -> _Sorted:
        sizes = chosen.numel(), own.start, len(own), chosen.shape[1]
        self.launch(experts.sort_by_expert, (len(own) + 1,), *room, chosen, *sizes)
        return room

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        (num_tokens, top_k), size = rows.shape, outputs.shape[1]
        out = outputs.new_empty(num_tokens, size)
        grid = num_tokens, cdiv(size, experts.COMBINE_WIDTH.value)
        self.launch(experts.combine, grid, out, outputs, rows, weights, size, top_k)
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.launch(
            sampling.log_sum_exp, (len(logits),), out, logits, **tiles.for_logits(logits.shape[1])
        )
        return out

    def penalize(self, logits: Tensor, history: History, penalties: Penalties) -> None:
        num_rows, size = len(penalties.integers), logits.shape[1]
        counts = logits.new_zeros(num_rows, size, dtype=torch.int32)
        self.launch(
            sampling.penalize,
            (num_rows,),
            *(logits, counts, *history, *penalties),
            *(history.token_ids.shape[1], history.tables.shape[1], size),
            num_warps=8,
        )

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        tile = tiles.for_logits(logits.shape[1])
        grid = len(rows), cdiv(tile["size"], tile["width"])
        self.launch(sampling.mask_logits, grid, logits, rows, bits, **tile)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        self.launch(
            sampling.filter_logits,
            (len(logits),),
            *(logits, torch.empty_like(logits), *filters),
            **tiles.for_logits(logits.shape[1]),
        )

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        tile = tiles.for_logits(logits.shape[1])
        grid = len(logits), cdiv(tile["size"], tile["width"])
        self.launch(sampling.add_noise, grid, logits, keys, **tile)

    def pick(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits), dtype=torch.int32)
        self.launch(sampling.pick, (len(logits),), out, logits, **tiles.for_logits(logits.shape[1]))
        return out


def _room_to_sort(tokens: Tensor, top_k: int, own: range) -> _Sorted:
    empty = partial(tokens.new_empty, dtype=torch.int32)
    return empty(len(tokens) * top_k), empty(len(own) + 1), empty(len(tokens), top_k)
