"""What to do with each row: everything but the model and the input that decides the output."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from megarun.errors import OptionError, PromptError, summarize
from megarun.jobs.batch import shapes
from megarun.jobs.batch.openai_rows import is_request
from megarun.jobs.batch.rows import (
    DATA_SET_FIELDS,
    PROMPT_FIELDS,
    Fields,
    Row,
    find_field,
    given_values,
    required_field,
    structured,
)
from megarun.jobs.batch.shapes import is_conversation
from megarun.options import CONSTRAINTS, Options

TaskName = Literal["generate", "score", "reward"]

# Nothing is drawn in these tasks, so a seed is harmless; other options would be ignored.
_READING_OPTIONS = {
    "score": ("add_bos", "prompt_logprobs", "full_logprobs", "adapter", "seed"),
    "reward": ("add_bos", "seed"),
}
_SCHEDULING_OPTIONS = ("priority", "cache_salt")  # these change no answer


def row_seed(seed: int, position: int) -> int:
    """The seed of one row, from the seed of its file."""
    from megarun.scheduling.draws import derive_seed  # brings NumPy, which --help need not wait for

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
    reasoning: bool = False
    options_field: str = "options"  # empty if rows have none
    context_field: str | None = None
    marker: str | None = None
    reward_tokens: tuple[str, ...] = ()
    details: bool = False
    max_length: int | None = None  # the engine's, which decides what fits and where answers end
    # A job that began with a record of version 1 reads its remaining rows as it did the first.
    knows_data_sets: bool = True

    def __post_init__(self) -> None:
        self._check_options(self.options)
        if self.task == "reward" and not (self.marker and self.reward_tokens):
            raise OptionError("--task reward needs --marker and --reward-tokens")
        if self.task != "reward" and (self.marker is not None or self.reward_tokens):
            raise OptionError("--marker and --reward-tokens are for --task reward")
        if self.task != "score" and self.context_field is not None:
            raise OptionError("--context-field is for --task score")
        flags = {"details": self.details, "chat": self.chat, "reasoning": self.reasoning}
        for name, is_given in (flags | {"system": self.system is not None}).items():
            if is_given and self.task != "generate":
                raise OptionError(f"--{name} is for --task generate")
        if self.template is not None and self.prompt_field is not None:
            raise OptionError("--template names its own fields, so it does not go with --field")
        if self.template is not None:
            shapes.template_columns(self.template)

    @property
    def prompt_fields(self) -> tuple[str, ...]:
        if self.template is not None:
            return shapes.template_columns(self.template)
        if self.prompt_field is not None:
            return (self.prompt_field,)
        return PROMPT_FIELDS + (DATA_SET_FIELDS if self.knows_data_sets else ())

    def choices(self) -> dict[str, Any]:
        """What differs from the defaults, so that a choice added later changes no old job."""
        defaults = vars(BatchSpec())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        ignored = ("options", "knows_data_sets", *_SCHEDULING_OPTIONS)
        changed |= self.options.changed()
        return {name: value for name, value in changed.items() if name not in ignored}

    def is_request(self, row: Row) -> bool:
        """Whether the row is in OpenAI's batch format."""
        return self._finds_prompts and is_request(row.fields)

    def request_options(self, row: Row) -> Options:
        if unused := self.choices().keys() - self.options.changed().keys() - {"max_length"}:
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
            prompt = shapes.with_system(prompt, self.system)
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
            tools = list(map(shapes.from_sharegpt_tool, tools))
        return question._replace(tools=tools, tool_choice=choice)

    def prompt_of(self, row: Row, has_template: bool = True) -> Any:
        if row.problem:
            raise PromptError(row.problem)
        fields, with_answer = row.fields, self.task != "generate"
        if self.template is not None:
            return shapes.fill_template(self.template, fields)
        name = self._prompt_name(fields)
        value, kind = fields[name], name.strip().casefold()
        if kind == "instruction" and self._finds_prompts:
            messages = shapes.from_alpaca(fields, with_answer)
            return messages if has_template else shapes.as_plain_text(messages)
        is_sharegpt = kind == "conversations" or (is_conversation(value) and "from" in value[0])
        if is_sharegpt and self.knows_data_sets:
            return shapes.from_sharegpt(fields, name, with_answer)
        return structured(fields, name) if kind == "messages" else value

    def unused_fields(self, row: Row) -> Iterator[tuple[str, str]]:
        """Those that look as if they were meant to change the answer, each with advice."""
        chosen = {name.casefold() for name in (*self.prompt_fields, self.context_field or "")}
        for name in row.fields:
            word = name.strip().casefold()
            if word in Options.__dataclass_fields__ and word not in chosen and self.options_field:
                yield name, f"to make it an option, move it into {self.options_field!r}"
            elif word in ("instruction", "system") and self.prompt_field is self.template is None:
                try:
                    source = self._prompt_name(row.fields)
                except PromptError:
                    continue
                if source.strip().casefold() not in DATA_SET_FIELDS:
                    yield name, f"the prompt is {source!r} alone; see --template and --system"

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
        name = find_field(row.fields, [self.options_field]) if self.options_field else None
        own = structured(row.fields, name) if name else None
        if not isinstance(own, dict | None):
            raise OptionError(
                f"{name!r} must be an object of decoding options; if it is data, "
                "pass --options-field ''"
            )
        given = given_values(own or {})
        options = self._seeded(row, given)
        self._check_options(options)
        return options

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
