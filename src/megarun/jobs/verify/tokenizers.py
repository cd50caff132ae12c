"""Compares two tokenizers, of any kinds."""

from megarun.errors import PromptError
from megarun.jobs.samples import sample_texts
from megarun.text.null import NullTokenizer
from megarun.text.tokenizer import Tokenizer


def compare_tokenizers(a: Tokenizer, b: Tokenizer) -> list[str]:
    """Each way in which they differ, in words."""
    problems = []
    if a.vocab_size != b.vocab_size:
        problems.append(f"A has {a.vocab_size} tokens and B has {b.vocab_size}")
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


def compare_conventions(a: Tokenizer, b: Tokenizer) -> list[str]:
    """These vary between programs for one model: NeMo adds no BOS where transformers does."""
    facts = {
        "answers end at": (sorted(a.end_ids), sorted(b.end_ids)),
        "prompts gain the ids": (a.encode("", True), b.encode("", True)),
    }
    notes = [f"{name} {x} in A and {y} in B" for name, (x, y) in facts.items() if x != y]
    return notes if a.chat_template == b.chat_template else [*notes, "the chat templates differ"]


def _encode(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return tokenizer.encode(text)
    except PromptError:
        return None
