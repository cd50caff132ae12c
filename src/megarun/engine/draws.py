"""How a request's options turn into the draw of its next token."""

import hashlib
import math

from megarun.engine.messages import Request
from megarun.engine.plan import Draw, Edit
from megarun.engine.sequence import Sequence


def derive_seed(*parts: int) -> int:
    """64 bits that depend on `parts` alone, and are never all zero."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") or 1


def needs_history(request: Request) -> bool:
    """Whether a draw depends on the tokens before it, so that the host must see them first."""
    options = request.options
    return bool(
        options.num_beams > 1
        or options.repetition_penalty != 1
        or options.presence_penalty
        or options.frequency_penalty
        or request.never_after
    )


def next_draws(sequence: Sequence, row: int) -> list[Draw]:
    """One draw; or, straight after the prompt, one for each choice."""
    request, position = sequence.request, sequence.num_new_tokens
    options = request.options
    is_beam = options.num_beams > 1
    draw = Draw(row, edits=_edits(sequence) or None, report=request.report)
    if is_beam:
        # Enough that all the next beams can come from this one, even if every stop ranks first.
        draw = draw._replace(num_candidates=options.num_beams + len(request.stop_ids))
    if not options.is_greedy:
        top_p = options.top_p or 1.0
        if position:
            top_p = max(top_p * options.top_p_decay**position, options.top_p_floor)
        top_k = min(options.top_k, 2**31 - 1)
        draw = draw._replace(
            temperature=options.temperature, top_k=top_k, top_p=top_p, min_p=options.min_p
        )
    choices = range(options.n) if position == 0 and not is_beam else [sequence.choice]
    if options.is_greedy or (is_beam and not options.sample_beams):
        return [draw for _ in choices]
    return [draw._replace(noise_key=derive_seed(request.seed, c, position)) for c in choices]


def _edits(sequence: Sequence) -> dict[int, Edit]:
    request, options = sequence.request, sequence.request.options
    edits = _repetition_edits(sequence) if options.repetition_penalty != 1 else {}

    def shift(token_id: int, amount: float) -> None:
        if_positive, if_negative, so_far = edits.get(token_id, Edit())
        edits[token_id] = Edit(if_positive, if_negative, so_far + amount)

    if options.presence_penalty or options.frequency_penalty:
        for token_id, count in sequence.new_token_counts.items():
            shift(token_id, -options.presence_penalty - count * options.frequency_penalty)
    for token_id, bias in (options.logit_bias or {}).items():
        shift(token_id, bias)
    # Beams skip early stops when they are ranked, which leaves their scores as the model's own.
    if sequence.num_new_tokens < options.min_tokens and options.num_beams == 1:
        for token_id in request.stop_ids:
            shift(token_id, -math.inf)
    if request.never_after and sequence.token_ids[-1] == request.never_after[0]:
        shift(request.never_after[1], -math.inf)
    return edits


def _repetition_edits(sequence: Sequence) -> dict[int, Edit]:
    options = sequence.request.options
    penalty = options.repetition_penalty
    if not options.divide_only_penalty:
        return dict.fromkeys(sequence.token_ids, Edit(penalty, 1 / penalty))
    # As in NeMo 1 and Pai: the first new token is exempt, and the row's first is never counted.
    seen = sequence.token_ids[1:] if sequence.num_new_tokens else []
    return dict.fromkeys(seen, Edit(penalty, penalty))
