"""Compares two tokenizers, of any kinds."""

from megarun.errors import PromptError
from megarun.jobs.samples import sample_texts
from megarun.text.null import NullTokenizer
from megarun.text.tokenizer import Tokenizer


def compare_tokenizers(a: Tokenizer, b: Tokenizer) -> list[str]:
    """Each way in which they differ, in words."""
    facts = {
        "the size": (a.vocab_size, b.vocab_size),
        "the list of end tokens": (sorted(a.end_ids), sorted(b.end_ids)),
        "what is added to a prompt": (a.encode("", True), b.encode("", True)),
    }
    problems = [f"{name} is {x} in A and {y} in B" for name, (x, y) in facts.items() if x != y]
    if a.chat_template and b.chat_template and a.chat_template != b.chat_template:
        problems.append("the chat templates differ")
    for token_id in range(min(a.vocab_size, b.vocab_size)):
        x, y = a.piece(token_id), b.piece(token_id)
        if x != y and a.token_bytes(token_id) != b.token_bytes(token_id):
            problems.append(f"token {token_id} is {x!r} in A and {y!r} in B")
            break
    for text in sample_texts(b if isinstance(b, NullTokenizer) else a):
        if _encode(a, text) != _encode(b, text):
            problems.append(f"they give different ids for {text!r}")
            break
    return problems


def _encode(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return tokenizer.encode(text)
    except PromptError:
        return None
