"""Tokens and their log-probs, as replies spell them."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from megarun.results import Alternatives
from megarun.text.detokenizer import Detokenizer
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

# JSON has no infinity. This is the figure that OpenAI sends in its place.
LEAST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    return max(logprob, LEAST_LOGPROB)


def finite_values(logprobs: Iterable[float | None] | None) -> list[float]:
    """Without the first token's None."""
    return [finite(value) for value in logprobs or () if value is not None]


class Speller:
    """The text that each token adds. One that ends inside a character adds none yet."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = (), special: bool = True):
        has_text = not isinstance(tokenizer, MissingTokenizer)
        self._detokenizer = Detokenizer(tokenizer, after, special) if has_text else None

    def spell(self, token_ids: Sequence[int], is_last: bool = True) -> list[str]:
        if self._detokenizer is None:
            return [""] * len(token_ids)
        texts = [self._detokenizer.add(token_id) for token_id in token_ids]
        if is_last and texts:
            texts[-1] += self._detokenizer.finish()
        return texts


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    return b"" if isinstance(tokenizer, MissingTokenizer) else tokenizer.token_bytes(token_id)


def label(tokenizer: Tokenizer, token_id: int, taken: Collection[str] = ()) -> str:
    """A token by itself: its text, else its bytes as OpenAI writes them, else its id."""
    data = token_bytes(tokenizer, token_id)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    return text if text and text not in taken else f"token_id:{token_id}"


def by_label(
    tokenizer: Tokenizer, alternatives: Alternatives, known: Mapping[int, str] = {}
) -> dict[str, float]:
    """No two tokens share a label, so none hides another. `known` fixes some labels."""
    labelled: dict[str, float] = {}
    taken = set(known.values())
    for token_id, logprob in alternatives.items():
        text = known[token_id] if token_id in known else label(tokenizer, token_id, taken)
        labelled[text] = finite(logprob)
        taken.add(text)
    return labelled
