"""`megarun score`."""

import math
import os
import re
import sys
from typing import Annotated, Any, NamedTuple

import typer

from megarun.cli.flags import Model, ModelFlags, PickedAdapter, with_shared_flags
from megarun.cli.terminal import AsIds, AsJson, inert, note, read_text, to_prompt, write, write_json
from megarun.errors import OptionError, PromptError
from megarun.results import Score
from megarun.text.detokenizer import token_texts
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

_LIKE_A_FILE_NAME = re.compile(r"\S*\w\.[A-Za-z]{1,5}|[\w~.-]*(/[\w.*-]+)+/?")
_LIKE_A_FOLDER_NAME = re.compile(r"\w/|/\w|[_-]\d+$")
_MAX_COLOURED_TOKENS = 4096
# The least probability of each band, its name, and its style.
_BANDS = [
    (0.5, "over 50%", "black on #8fd98f"),
    (0.1, "over 10%", "black on #e6e68c"),
    (0.01, "over 1%", "black on #f5b86e"),
    (0.0, "under 1%", "black on #f08a8a"),
]


class _Source(NamedTuple):
    text: str
    file: str | None = None
    version: str = ""  # of the save that scores it

    def write_json(self, index: int, fields: dict[str, Any]) -> None:
        origin = {"prompt": self.text} if self.file is None else {"file": self.file}
        write_json({"index": index} | origin | fields | {"version": self.version})

    def write_line(self, line: str) -> None:
        write(f"{line}\n" if self.file is None else f"{self.file}: {line}\n")


@with_shared_flags
def score(
    model: Model,
    texts: Annotated[
        list[str] | None,
        typer.Argument(help="Texts, or files that hold them. With none, or -, stdin is one."),
    ] = None,
    *,
    files: Annotated[
        list[str] | None, typer.Option("--file", help="A file to score. May be repeated.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(help="Comes before each text, and is not scored.")
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(help="Tokens between the windows of a long text. Default: half the context."),
    ] = None,
    top_logprobs: Annotated[
        int | None,
        typer.Option(
            "--top-logprobs", "--logprobs", min=0, help="Report this many alternatives a token."
        ),
    ] = None,
    full_logprobs: Annotated[
        bool, typer.Option("--full-logprobs", help="Report whole-vocabulary log-probs.")
    ] = False,
    add_bos: Annotated[
        bool | None,
        typer.Option(help="Start with the BOS token. Default: as the model's own software does."),
    ] = None,
    marker: Annotated[
        str | None, typer.Option(help="Ends each step. Gives step rewards instead of perplexity.")
    ] = None,
    reward_tokens: Annotated[
        list[str] | None,
        typer.Option("--reward-tokens", help="Once for each verdict, the good one first."),
    ] = None,
    as_ids: AsIds = False,
    as_json: AsJson = False,
    adapter: PickedAdapter,
    flags: ModelFlags,
) -> None:
    """Measure how likely a text is, or how a process reward model rates its steps."""
    asks_for_logprobs = full_logprobs or top_logprobs is not None
    if (marker is None) != (reward_tokens is None):
        raise OptionError("--marker and --reward-tokens go together")
    if marker is not None and (asks_for_logprobs or (context, stride, adapter) != (None,) * 3):
        raise OptionError("--marker does not work with --context, --stride, --adapter or log-probs")
    sources = _read_sources(texts or [], files or [])
    flags.require_picked_adapter(adapter)
    with flags.load(model) as llm:
        sources = [source._replace(version=llm.version) for source in sources]
        prompts = [to_prompt(source.text, as_ids, llm.tokenizer) for source in sources]
        if marker is not None and reward_tokens:
            (token,), verdicts = (
                [_to_token(text, as_ids, llm.tokenizer) for text in group]
                for group in ([marker], reward_tokens)
            )
            rewards = llm.step_rewards(prompts, token, verdicts, add_bos=add_bos)
            _show_rewards(sources, rewards, as_json)
            return
        before = None if context is None else [to_prompt(context, as_ids, llm.tokenizer)]
        stride = llm.max_length // 2 if stride is None else stride
        scores = llm.score(
            prompts,
            before,
            top_logprobs or 0,
            stride=stride,
            add_bos=add_bos,
            full_logprobs=full_logprobs,
            adapter=adapter,
        )
        if any(len(each.token_ids) > llm.max_length for each in scores):
            note(f"Scored in windows of {llm.max_length} tokens, {stride} apart.")
        _show_scores(llm.tokenizer, sources, scores, as_json or asks_for_logprobs)


def _read_sources(texts: list[str], files: list[str]) -> list[_Source]:
    sources = list(map(_read_argument, texts if texts or files else ["-"]))
    sources += [_Source(read_text(file), file) for file in files]
    for source in sources:
        if not source.text:
            raise PromptError(f"there is nothing to score: {source.file or 'the text'} is empty")
    return sources


def _read_argument(text: str) -> _Source:
    if text == "-":
        return _Source(read_text(text))
    # Unlike Path's, these tests do not raise on a text that is too long to be a name.
    exists, is_folder = os.path.exists, os.path.isdir
    if exists(text) and not is_folder(text):
        return _Source(read_text(text), text)
    as_text = "To score the name itself, give it on stdin"
    if exists(f"{text}.idx") and exists(f"{text}.bin"):
        raise PromptError(
            f"{text} is the prefix of Megatron's tokenised data; for its loss, run: "
            f"megarun eval MODEL --data {text}. {as_text}"
        )
    # A bare word such as "data" is text, whatever folders happen to be here.
    if is_folder(text) and _LIKE_A_FOLDER_NAME.search(text):
        raise PromptError(
            f"{text} is a folder. score takes one model, then texts or files; to compare a run's "
            f"saves, use megarun eval. {as_text}"
        )
    if _LIKE_A_FILE_NAME.fullmatch(text):
        raise PromptError(f"there is no file {text}. {as_text}")
    return _Source(text)


def _to_token(text: str, as_ids: bool, tokenizer: Tokenizer) -> str | int:
    token = to_prompt(text, as_ids, tokenizer)
    if not isinstance(token, str) and len(token) > 1:
        raise OptionError(f"a marker or reward token is one token id, not {text!r}")
    return token if isinstance(token, str) else token[0]


def _show_rewards(sources: list[_Source], rewards: list[list[float]], as_json: bool) -> None:
    for index, (source, steps) in enumerate(zip(sources, rewards, strict=True)):
        if as_json:
            source.write_json(index, {"rewards": steps})
        else:
            source.write_line("  ".join(f"step {i}: {p:.4f}" for i, p in enumerate(steps, 1)))


def _show_scores(
    tokenizer: Tokenizer, sources: list[_Source], scores: list[Score], as_json: bool
) -> None:
    for index, (source, each) in enumerate(zip(sources, scores, strict=True)):
        if as_json:
            source.write_json(index, each.to_json())
            continue
        if sys.stdout.isatty() and len(each.token_ids) <= _MAX_COLOURED_TOKENS:
            _paint(tokenizer, each)
        num_scored = sum(logprob is not None for logprob in each.logprobs)
        source.write_line(
            f"perplexity {each.perplexity:.4f}, log-likelihood {each.log_likelihood:.4f}, "
            f"over {num_scored} tokens"
            if num_scored
            else "no perplexity: the first token has none; try --add-bos or --context"
        )


def _paint(tokenizer: Tokenizer, scored: Score) -> None:
    from rich.console import Console
    from rich.text import Text

    if isinstance(tokenizer, MissingTokenizer):
        pieces = [f"{token_id} " for token_id in scored.token_ids]
    else:
        pieces = token_texts(tokenizer, scored.token_ids)
    text, pending = Text(), 0.0
    for piece, logprob in zip(pieces, scored.logprobs, strict=True):
        # The bytes of a split character have no text until the last, which shows them all.
        pending += logprob or 0.0
        styles = (style for least, _, style in _BANDS if math.exp(pending) >= least)
        text.append(inert(piece), "" if logprob is None else next(styles, ""))
        pending = 0.0 if piece else pending
    legend = Text(" ").join(Text(f" {name} ", style) for _, name, style in _BANDS)
    Console(soft_wrap=True).print(text, legend, sep="\n\n")
