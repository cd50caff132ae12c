"""What to do with each row: everything but the model and the input that decides the output."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from megarun.errors import MegarunError, OptionError, PromptError, summarize
from megarun.jobs.batch import rows
from megarun.jobs.batch.openai_rows import is_request
from megarun.jobs.batch.record import RECORD_VERSION
from megarun.jobs.batch.rows import (
    DATA_SET_FIELDS,
    PROMPT_FIELDS,
    Fields,
    Row,
    find_field,
    given_values,
    is_conversation,
    required_field,
    structured,
)
from megarun.options import CONSTRAINTS, Options

TaskName = Literal["generate", "score", "reward", "embed", "classify"]
Pooling = Literal["last", "mean", "all"]  # as in the frontend, which is slow to import

WHOLE_ROW = "."  # as `options_field`

# Nothing is drawn in these tasks, so a seed is harmless; other options would be ignored.
_READING_OPTIONS = {
    "score": ("add_bos", "prompt_logprobs", "full_logprobs", "adapter", "seed"),
    "reward": ("add_bos", "seed"),
    "embed": ("add_bos", "adapter", "seed"),
    "classify": ("add_bos", "adapter", "seed"),
}
_SCHEDULING_OPTIONS = ("priority", "cache_salt")  # these change no answer


def row_seed(seed: int, position: int) -> int:
    """The seed of one row, from the seed of its file."""
    from megarun.engine.scheduler.sequence import derive_seed

    return derive_seed(seed, position)


class Question(NamedTuple):
    """What one row asks. The frontend checks each part."""

    prompt: Any  # text, token ids or messages
    options: Options
    context: Any = None  # precedes a prompt that is scored
    tools: Any = None  # for the chat template
    tool_choice: Any = None


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    task: TaskName = "generate"
    options: Options = field(default_factory=Options)  # its seed is the whole file's
    prompt_field: str | None = None
    template: str | None = None  # makes the prompt from several fields
    chat: bool = False
    system: str | None = None
    reasoning: bool | None = None  # None splits it out of any conversation
    options_field: str = "options"  # empty if rows have none
    context_field: str | None = None
    marker: str | None = None
    reward_tokens: tuple[str, ...] = ()
    stride: int | None = None  # between the windows of a text that is longer than the context
    pooling: Pooling = "last"
    normalize: bool = True
    details: bool = False
    max_length: int | None = None  # the engine's, which decides what fits and where answers end
    record_version: int = RECORD_VERSION  # a job reads its remaining rows as it did its first

    def __post_init__(self) -> None:
        self._check_options(self.options)
        if self.task == "reward" and not (self.marker and self.reward_tokens):
            raise OptionError("--task reward needs --marker and --reward-tokens")
        if self.task != "reward" and (self.marker is not None or self.reward_tokens):
            raise OptionError("--marker and --reward-tokens are for --task reward")
        if self.task != "score" and self.context_field is not None:
            raise OptionError("--context-field is for --task score")
        if self.task != "score" and self.stride is not None:
            raise OptionError("--stride is for --task score")
        if self.task not in ("embed", "classify") and self.pooling != "last":
            raise OptionError("--pooling is for --task embed and --task classify")
        if self.task != "embed" and not self.normalize:
            raise OptionError("--no-normalize is for --task embed")
        flags = {"details": self.details, "chat": self.chat, "reasoning": self.reasoning}
        for name, is_given in (flags | {"system": self.system is not None}).items():
            if is_given and self.task != "generate":
                raise OptionError(f"--{name} is for --task generate")
        if self.template is not None and self.prompt_field is not None:
            raise OptionError("--template names its own fields, so it does not go with --field")
        if self.template is not None:
            rows.template_columns(self.template)

    @property
    def knows_data_sets(self) -> bool:
        return self.record_version > 1

    @property
    def prompt_fields(self) -> tuple[str, ...]:
        if self.template is not None:
            return rows.template_columns(self.template)
        if self.prompt_field is not None:
            return (self.prompt_field,)
        return PROMPT_FIELDS + (DATA_SET_FIELDS if self.knows_data_sets else ())

    def choices(self) -> dict[str, Any]:
        """What differs from the defaults, so that a choice added later changes no old job."""
        defaults = vars(BatchSpec())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        ignored = ("options", "record_version", *_SCHEDULING_OPTIONS)
        changed |= self.options.changed()
        return {name: value for name, value in changed.items() if name not in ignored}

    def is_request(self, row: Row) -> bool:
        """Whether the row is in OpenAI's batch format."""
        return self._finds_prompts and is_request(row.fields)

    def request_options(self, row: Row) -> Options:
        if (
            unused := self.choices().keys()
            - self.options.changed().keys()
            - {"max_length", "reasoning"}
        ):
            raise OptionError(
                f"a request in OpenAI's batch format says what it asks for, so it does not go with "
                f"--{min(unused).replace('_', '-')}"
            )
        return self._seeded(row, {})

    def question(self, row: Row, has_template: bool = True) -> Question:
        prompt = self.prompt_of(row, has_template)
        if self.chat or self.system is not None:
            if isinstance(prompt, str) and prompt:
                prompt = [{"role": "user", "content": prompt}]
            if not is_conversation(prompt):
                raise PromptError("with --chat or --system, a prompt is some text, or messages")
            prompt = rows.with_system(prompt, self.system)
        if self.reasoning and not is_conversation(prompt):
            raise PromptError("--reasoning is for conversations; add --chat")
        question = Question(prompt, self._options_of(row), self._context_of(row))
        if not is_conversation(prompt) or "tools" not in row.fields:
            return question
        choice = row.fields.get("tool_choice") or None
        if isinstance(choice, str) and choice.lstrip().startswith("{"):
            choice = structured(row.fields, "tool_choice")
        tools = structured(row.fields, "tools")
        if "conversations" in row.fields and isinstance(tools, list):
            tools = list(map(rows.from_sharegpt_tool, tools))
        return question._replace(tools=tools, tool_choice=choice)

    def prompt_of(self, row: Row, has_template: bool = True) -> Any:
        if row.problem:
            raise PromptError(row.problem)
        fields, with_answer = row.fields, self.task != "generate"
        if self.template is not None:
            return rows.fill_template(self.template, fields)
        name = self._prompt_name(fields)
        value, kind = fields[name], name.strip().casefold()
        if kind == "instruction" and self._finds_prompts:
            messages = rows.from_alpaca(fields, with_answer)
            return messages if has_template else rows.as_plain_text(messages)
        is_sharegpt = kind == "conversations" or (is_conversation(value) and "from" in value[0])
        if is_sharegpt and self.knows_data_sets:
            return rows.from_sharegpt(fields, name, with_answer)
        return structured(fields, name) if kind == "messages" else value

    def unused_fields(self, row: Row) -> Iterator[str]:
        """For each that looks as if it were meant to change the answer, what would settle it."""
        if self.record_version < 3 or self.is_request(row):
            return
        if self.options_field not in ("", WHOLE_ROW):
            for name in self.loose_options(row):
                yield (
                    f"the field {name!r} is named like an option. Add one of:\n"
                    f"  --options-field {WHOLE_ROW}  to take options from the row itself\n"
                    "  --options-field ''  if it is data\n"
                    f"Or move it into {self.options_field!r}"
                )
        if self.prompt_field is not None or self.template is not None:
            return
        for name in filter(
            None, (find_field(row.fields, [it]) for it in ("instruction", "system"))
        ):
            with suppress(PromptError):
                source = self._prompt_name(row.fields)
                if row.fields[name] and source.strip().casefold() not in DATA_SET_FIELDS:
                    yield (
                        f"the field {name!r} would play no part in the prompt. Add one of:\n"
                        f"  --template '{{{name}}} {{{source}}}'  to put both in it\n"
                        f"  --field {shlex.quote(source)}  if it is data"
                    )

    def names_adapter(self, row: Row) -> bool:
        with suppress(MegarunError):
            if self.is_request(row):
                body = structured(row.fields, "body")
                return isinstance(body, dict) and "model" in body
            return bool(self._own_options(row).get("adapter"))
        return False

    def loose_options(self, row: Row) -> Fields:
        """The row's own fields that this task would accept as options."""
        chosen = {name.casefold() for name in (*self.prompt_fields, self.context_field or "")}
        known = _READING_OPTIONS.get(self.task, Options.__dataclass_fields__)
        idle = (*chosen, *_SCHEDULING_OPTIONS, *(() if self.task == "generate" else ["seed"]))
        found = {}
        for name, value in given_values(row.fields).items():
            word = name.strip().casefold()
            if word not in known or word in idle or value == "":
                continue
            candidates = [value]
            with suppress(PromptError):  # a table's cell is always text
                candidates += [structured(row.fields, name)]
            for candidate in reversed(candidates):
                with suppress(OptionError):
                    Options.__dataclass_fields__[word].metadata["check"](word, candidate)
                    found[word] = candidate
                    break
            else:
                # Text or a list may well be data, such as an earlier job's log-probs.
                if self.options_field == WHOLE_ROW or isinstance(value, int | float):
                    found[word] = value
        return found

    @property
    def _finds_prompts(self) -> bool:
        return self.knows_data_sets and self.prompt_field is None and self.template is None

    def _prompt_name(self, fields: Fields) -> str:
        name = required_field(fields, self.prompt_fields)
        if self._finds_prompts and name.strip().casefold() == "input":
            name = find_field(fields, ["instruction"]) or name
        # An export of mixed rows gives each both columns. Any other could be a reference answer.
        if self.prompt_field is None and fields[name] in (None, ""):
            other = find_field(fields, ["messages"])
            name = other if other and fields[other] else name
        return name

    def _context_of(self, row: Row) -> Any:
        if self.context_field is None:
            return None
        context = row.fields[required_field(row.fields, [self.context_field])]
        return None if context == "" else context

    def _options_of(self, row: Row) -> Options:
        """The row's own options beat the job's, and that includes a seed."""
        options = self._seeded(row, self._own_options(row))
        self._check_options(options)
        return options

    def _own_options(self, row: Row) -> Fields:
        loose = self.loose_options(row) if self.options_field == WHOLE_ROW else {}
        wanted = "options" if self.options_field == WHOLE_ROW else self.options_field
        name = find_field(row.fields, [wanted]) if wanted else None
        own = structured(row.fields, name) if name else None
        if not isinstance(own, dict | None):
            raise OptionError(
                f"{name!r} must be an object of decoding options; if it is data, "
                "pass --options-field ''"
            )
        return loose | given_values(own or {})

    def _seeded(self, row: Row, own: Fields) -> Options:
        assert self.options.seed is not None
        # An answer has one constraint, so the row's takes the place of the job's.
        dropped = dict.fromkeys(CONSTRAINTS if own.keys() & CONSTRAINTS else ())
        seed = {"seed": row_seed(self.options.seed, row.position)}
        return self.options.replace(**seed | dropped | own)

    def _check_options(self, options: Options) -> None:
        known = _READING_OPTIONS.get(self.task)
        if known and (unused := [name for name in options.changed() if name not in known]):
            raise OptionError(
                f"--task {self.task} does not use {summarize(unused)}; it takes {', '.join(known)}"
            )
