"""Chats: how an answer is constrained and parsed, and which tokens are the assistant's."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from os.path import commonprefix
from typing import Any

from megarun.engine.scheduler.messages import ConstraintRecipe
from megarun.errors import CheckpointError, OptionError, PromptError
from megarun.options import MAX_CONSTRAINT_CHARACTERS, Options
from megarun.text import markup
from megarun.text.call_grammar import CallGrammar
from megarun.text.calls import call_region, reasoning_region
from megarun.text.chat import render_chat
from megarun.text.derive import derive_markup, derive_reasoning
from megarun.text.grammars import GrammarWriter
from megarun.text.markup import MARKER, Markup, Reasoning
from megarun.text.masks import Grammar, MaskRecipe, ThinkingBudget, Vocabulary
from megarun.text.parser import Region, ReplyParser
from megarun.text.probes import tokens_of
from megarun.text.response_template import ResponseTemplate
from megarun.text.tokenizer import MissingTokenizer, SpecialTokens, Tokenizer
from megarun.text.tools import Tool, read_choice, read_tools

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Turn:
    """The assistant's turn that a chat asks for."""

    template: str
    prompt: str
    is_continued: bool  # the prompt ends inside a message
    tools: Any
    tool_choice: Any
    allows_several_calls: bool
    splits_reasoning: bool


@dataclass(frozen=True)
class Reply:
    """The form of an answer."""

    grammar: Grammar | None = None
    regions: Sequence[Region] = ()
    prefill: str = ""
    markers: Mapping[int, str] = field(default_factory=dict)  # the special tokens of the regions
    reasoning: Reasoning | None = None  # in a chat, how it is marked
    is_reasoning: bool = False  # the prompt ends inside the reasoning

    def parser(self) -> ReplyParser | None:
        return ReplyParser(self.regions, self.prefill) if self.regions else None


class Replies:
    """For one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._warnings: set[str] = set()

    def of_text(self, options: Options) -> Reply:
        if not (name := options.constraint_name):
            return Reply()
        self._need_text(name)
        writer = GrammarWriter(self._special)
        return Reply(self._grammar(name, writer, writer.answer(options)))

    def of_turn(self, turn: Turn, options: Options) -> Reply:
        tools, choice = _offered_tools(turn)
        has_budget = options.thinking_token_budget is not None
        if not (tools or options.constraint_name or turn.splits_reasoning or has_budget):
            return Reply()
        declared, tokens = self._response_template, tokens_of(self._tokenizer)
        form = derive_markup(turn.template, tokens, self._end_tokens)
        reasoning = derive_reasoning(turn.template, tokens)
        if declared and not reasoning:
            reasoning = declared.reasoning
        prefill = self._open_reasoning(turn, reasoning or markup.THINK)
        must_call = bool(tools) and choice != "auto"
        is_limited = not turn.allows_several_calls or any(t.is_strict for t in tools.values())
        are_calls_enforced = bool(tools) and (must_call or is_limited or options.constraint_name)
        if tools and not must_call:
            self._check_markup(turn, form, bool(are_calls_enforced))
        if must_call:
            form = form or markup.PLAIN_JSON

        grammar = None
        enforced = list(tools.values()) if form and are_calls_enforced else []
        if enforced or options.constraint_name:
            grammar = self._turn_grammar(turn, options, form, enforced, choice, reasoning, prefill)
        is_reasoning = bool(prefill)
        if declared and not grammar and (declared.calls or not tools):
            regions = list(declared.text_regions)
            if tools:  # it says how to read a whole call, and nothing of one that is growing
                growing: dict[str, Any] = (
                    {"preview": call_region(form, tools).preview} if form else {}
                )
                regions.append(replace(declared.call_region(tools), **growing))
            prefill = declared.prefill(turn.prompt)
        else:
            if not grammar or prefill:
                reasoning = reasoning or markup.THINK
            regions = [reasoning_region(reasoning)] if reasoning else []
            regions += [Region("content", form.ignored, "")] if form and form.ignored else []
            regions += [call_region(form, tools)] if form and tools else []
        patterns = " ".join(f"{each.open} {each.close}" for each in regions)
        if tools:  # the markup of arguments is in no region's pattern
            patterns += f" {form and form.tags} {declared and declared.calls}"
        markers = self._special.within(patterns.replace("\\", ""))
        return Reply(grammar, regions, prefill, markers, reasoning or markup.THINK, is_reasoning)

    def constraint(
        self, reply: Reply, options: Options, stop_ids: frozenset[int], max_tokens: int
    ) -> ConstraintRecipe | None:
        lists = [name for name in ("allowed_token_ids", "bad_words") if getattr(options, name)]
        thinking = self._thinking_budget(reply, options.thinking_token_budget, max_tokens)
        lists += ["thinking_token_budget"] if thinking else []
        if not (names := [reply.grammar.name] if reply.grammar else lists):
            return None
        if options.num_beams > 1:
            raise OptionError(f"{names[0]} does not work with num_beams")
        banned_after: dict[tuple[int, ...], set[int]] = {}
        for word in options.bad_words:
            self._need_text("bad_words")
            for spelling in (word, word.lstrip(), " " + word.lstrip()):
                token_ids = self._tokenizer.encode(spelling)
                if token_ids and token_ids[-1] < self._vocab_size:
                    banned_after.setdefault(tuple(token_ids[:-1]), set()).add(token_ids[-1])
        allowed = options.allowed_token_ids
        return MaskRecipe(
            self._vocab_size, stop_ids, reply.grammar, allowed, banned_after, thinking
        )

    def _thinking_budget(
        self, reply: Reply, budget: int | None, max_tokens: int
    ) -> ThinkingBudget | None:
        if budget is None or budget >= max_tokens or not (marks := reply.reasoning):
            return None
        opening, closing = marks.open.encode(), marks.close.encode()
        # SentencePiece may start any text with a lone space.
        closing_ids = dropwhile(
            lambda token_id: self._tokenizer.token_bytes(token_id).isspace(),
            self._tokenizer.encode(marks.close),
        )
        return ThinkingBudget(
            budget, opening, closing, tuple(closing_ids), reply.is_reasoning, self._vocabulary
        )

    def _turn_grammar(
        self,
        turn: Turn,
        options: Options,
        form: Markup | None,
        tools: Sequence[Tool],
        choice: str,
        reasoning: Reasoning | None,
        prefill: str,
    ) -> Grammar:
        writer, name, calls = GrammarWriter(self._special), options.constraint_name, None
        if form and tools:
            is_single = choice == "named" or not turn.allows_several_calls
            calls = CallGrammar(writer, form, tools, is_single)
        space = r"/\n{0,2}/"
        lead = r"/[ \n]{1,4}/?"  # one lexeme wherever it stands, since the lexer never goes back
        is_free = False
        if calls and choice != "auto":
            name, body = "tools", f"{lead} {calls.calls()}"
        elif name:
            body = writer.answer(options)
            if form and (prefill or not turn.is_continued):
                body = writer.answer_in(form, body)
            if calls:
                name, body = f"{name} or tools", f"({body} | {lead} {calls.calls()})"
        else:
            assert calls
            name, body, is_free = "tools", calls.text_or_calls(), True

        has_channels = reasoning is markup.CHANNELS
        gap = "" if has_channels else space
        # What closes a channel also ends every prompt.
        is_closed = (
            reasoning and not has_channels and turn.prompt.rstrip().endswith(reasoning.close)
        )
        if prefill:
            body = f"{writer.up_to((reasoning or markup.THINK).close)} {gap} {body}"
        elif reasoning and not (turn.is_continued or is_closed):
            opening = f"{'' if has_channels else lead} {writer.literal(reasoning.open)}"
            if is_free:  # any text would swallow a marker that is not lazy
                opening = writer.up_to(reasoning.open, text=gap or '""')
            body = f"({opening} {writer.up_to(reasoning.close)} {gap})? {body}"
        return self._grammar(name, writer, body)

    def _grammar(self, name: str, writer: GrammarWriter, start: str) -> Grammar:
        """Compiled here too, so that a bad one fails before anything runs."""
        grammar = Grammar(name, writer.source(start), self._vocabulary)
        grammar.matcher()
        return grammar

    def _open_reasoning(self, turn: Turn, reasoning: Reasoning) -> str:
        """The end of the prompt, from where it opened reasoning that it has not closed."""
        _, opening, rest = turn.prompt.rpartition(reasoning.open)
        is_in_message = turn.is_continued and not self._special.pattern.search(rest)
        is_open = not rest.strip() or (is_in_message and reasoning.close not in rest)
        return opening + rest if opening and is_open else ""

    def _check_markup(self, turn: Turn, form: Markup | None, is_enforced: bool) -> None:
        if form and "tools" not in turn.template:  # as DeepSeek's own
            self._warn("The chat template does not show tools; describe them in a system message.")
        elif "tools" not in turn.template:
            raise OptionError(
                "the chat template takes no tools, so the model would never see them; give "
                "another chat_template, or require a call with tool_choice"
            )
        if form is None and is_enforced:
            raise OptionError(
                "strict tools, parallel_tool_calls=False and a constraint beside tools need to "
                "know how the model marks a call, and that cannot be read off its chat template"
            )
        if form is None and not (self._response_template and self._response_template.calls):
            self._warn(
                "Tool calls will come back as content: their markup cannot be read off the chat "
                "template, and the tokenizer has no response_template for them."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)

    def _need_text(self, name: str) -> None:
        if isinstance(self._tokenizer, MissingTokenizer):
            raise OptionError(f"{name} needs text, but there is {self._tokenizer.problem}")

    @cached_property
    def _response_template(self) -> ResponseTemplate | None:
        try:
            spec = self._tokenizer.response_template
            return None if spec is None else ResponseTemplate.read(spec)
        except CheckpointError as error:
            self._warn(f"Going by the chat template alone, since {error}.")
            return None

    @cached_property
    def _end_tokens(self) -> frozenset[str]:
        tokenizer = self._tokenizer
        pieces = (tokenizer.piece(i) for i in tokenizer.end_ids if i < tokenizer.vocab_size)
        return frozenset(filter(MARKER.fullmatch, pieces))

    @cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens(self._tokenizer)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self._tokenizer, self._vocab_size)


def _offered_tools(turn: Turn) -> tuple[dict[str, Tool], str]:
    """Those that may be called, and `auto`, `required` or `named`."""
    tools = read_tools([] if turn.tools is None else turn.tools)
    try:
        size = len(json.dumps([tool.parameters for tool in tools.values()], allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"the parameters of tools are not valid JSON: {error}") from None
    if size > MAX_CONSTRAINT_CHARACTERS:
        raise OptionError(
            f"tools has {size:,} characters; the most is {MAX_CONSTRAINT_CHARACTERS:,}"
        )
    choice = read_choice(turn.tool_choice, tools)
    if isinstance(choice, Tool):
        return {choice.name: replace(choice, is_strict=True)}, "named"
    if choice == "required":
        return {name: replace(tool, is_strict=True) for name, tool in tools.items()}, choice
    return (tools if choice == "auto" else {}), "auto"


def assistant_positions(
    tokenizer: Tokenizer,
    conversation: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    text: str,
    token_ids: list[int],
) -> list[int]:
    """`text` and `token_ids` are the whole conversation's. A turn runs from the end of the
    template's prompt for it through whatever closes it."""

    def render(count: int, prompts: bool = False) -> str:
        given = {**variables, "add_generation_prompt": prompts}
        return render_chat(tokenizer, conversation[:count], **given) if count else ""

    def tokens_before(offset: int) -> int:
        return len(commonprefix([tokenizer.encode(text[:offset]), token_ids]))

    positions: list[int] = []
    end = 0
    for index, message in enumerate(conversation):
        if message["role"] != "assistant":
            continue
        content = message.get("content")
        said = content.rpartition("</think>")[2].strip() if isinstance(content, str) else ""
        before, prompt, through = render(index), render(index, True), render(index + 1)
        # Some templates rewrite a turn once others follow it, as by dropping its reasoning.
        if index and text.startswith(before):
            start = len(commonprefix([prompt, text]))
        else:
            header = prompt[len(commonprefix([before, prompt])) :]
            start = _find(text, header.partition("<think>")[0] if index else said, end, index)
            start += len(commonprefix([header, text[start : start + len(header)]]))
        if text.startswith(through):
            end = len(through)
        else:
            end = _end_of_turn(
                tokenizer, text, _find(text, said, start, index) + len(said), through
            )
        positions += range(max(1, tokens_before(start)), tokens_before(end))
    if not positions:
        raise PromptError("the conversation has no turn of the assistant's to score")
    return positions


def _find(text: str, part: str, start: int, index: int) -> int:
    if (found := text.find(part, start)) < 0:
        raise PromptError(f"the chat template rewrites message {index}, so it cannot be found")
    return found


def _end_of_turn(tokenizer: Tokenizer, text: str, after: int, alone: str) -> int:
    """Where a turn ends in `text`, given how it ends when it is `alone` at the end."""
    pattern, trimmed = SpecialTokens(tokenizer).pattern, alone.rstrip()
    if not (following := pattern.search(text, after)):
        raise PromptError("the chat template rewrites earlier turns, and no special token ends one")
    *_, closing, rest = ["", *pattern.split(trimmed)]
    if rest:  # as in GLM, nothing closes a turn but the next one's header
        return following.start()
    # gpt-oss closes the last turn with a token of its own.
    found = text.find(closing, after) if text.count(closing) > 1 else -1
    end, space = following.end() if found < 0 else found + len(closing), alone[len(trimmed) :]
    return end + len(space) * text.startswith(space, end)
