"""How a request's options turn into the draw of a token."""

import hashlib
import math

from megarun.scheduling.plan import Draw, Penalty
from megarun.scheduling.sequence import Sequence


def derive_seed(*parts: int) -> int:
    """64 bits that depend on `parts` alone, and are never all zero."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") or 1


def draws_at(sequence: Sequence, length: int, row: int) -> list[Draw]:
    """For the token after `length` others: one; or, straight after the prompt, one a choice."""
    request, options = sequence.request, sequence.request.options
    position, is_beam = length - len(request.prompt), options.num_beams > 1
    num_drafts, is_greedy = length - sequence.num_tokens, options.is_greedy
    reports_sampled = bool(options.sampled_logprobs and request.report)
    filters: tuple[float, int, float, float]
    if not is_greedy:
        top_p = options.top_p or 1.0
        if position:
            top_p = max(top_p * options.top_p_decay**position, options.top_p_floor)
        filters = options.temperature, min(options.top_k, 2**31 - 1), top_p, options.min_p
    elif reports_sampled and not is_beam:  # which draws from its likeliest token alone
        filters = 1.0, 1, 1.0, 0.0
    else:
        filters = 0.0, 0, 1.0, 0.0
    penalty, report = _penalty(sequence, length), request.report
    # Enough that all the next beams can come from this one, even if every stop ranks first.
    num_candidates = options.num_beams + len(request.stop_ids) if is_beam else 0
    mask = sequence.masks[num_drafts] if num_drafts < len(sequence.masks) else None
    is_noisy = not is_greedy and (options.sample_beams or not is_beam)
    draws, later = [], range(position + 1, position + 1 + sequence.num_guesses * is_noisy)
    for choice in range(options.n) if position == 0 and not is_beam else (sequence.choice,):
        key = derive_seed(request.seed, choice, position) if is_noisy else 0
        keys = tuple(derive_seed(request.seed, choice, at) for at in later) if later else ()
        draws.append(
            Draw(row, *filters, key, penalty, report, num_candidates, mask, reports_sampled, keys)
        )
    return draws


def _penalty(sequence: Sequence, end: int) -> Penalty | None:
    request, options = sequence.request, sequence.request.options
    biases, position = options.logit_bias or {}, end - len(request.prompt)
    # Beams skip early stops when they are ranked, which leaves their scores as the model's own.
    if position < options.min_tokens and options.num_beams == 1:
        biases = {**biases, **dict.fromkeys(request.stop_ids, -math.inf)}
    divisor = options.repetition_penalty
    shifts = options.presence_penalty, options.frequency_penalty
    if divisor == 1 and not (any(shifts) or biases or request.never_after):
        return None
    start, if_negative = end if divisor == 1 else 0, 1 / divisor
    if options.divide_only_penalty:
        # As in NeMo 1 and Pai: the first new token is exempt, and the row's first is never counted.
        start, if_negative = 1 if position else end, divisor
    span, amounts = (start, len(request.prompt), end), (divisor, if_negative, *shifts)
    return Penalty(sequence.table, span, request.never_after or (-1, 0), amounts, biases)
