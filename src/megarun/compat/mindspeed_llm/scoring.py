"""The tokens of MindSpeed's `score`, where a string stands for its first id."""

import logging
from collections.abc import Sequence
from typing import Any

from megarun.errors import OptionError

logger = logging.getLogger(__name__)


def first_id(tokenizer: Any, token: str | int) -> int:
    if not isinstance(token, str):
        return token
    token_ids = tokenizer.encode(token, add_special_tokens=False)
    if not token_ids:
        raise OptionError(f"{token!r} encodes to no token")
    # SentencePiece may start any text with a lone space, which would tell no two strings apart.
    if len(token_ids) > 1 and not tokenizer.decode(token_ids[:1]):
        token_ids = token_ids[1:]
    if len(token_ids) > 1:
        logger.warning(
            "Warning: %r is %d tokens, and only its first counts.", token, len(token_ids)
        )
    return int(token_ids[0])


def marker_in(tokenizer: Any, rows: Sequence[Any], marker: str | int) -> str | int:
    """Its text, which is found however it is tokenized, unless the rows hold only its first id."""
    if not isinstance(marker, str) or any(marker in tokenizer.decode(row) for row in rows):
        return marker
    token_id = first_id(tokenizer, marker)
    return token_id if any(token_id in row for row in rows) else marker
