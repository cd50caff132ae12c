"""What to do with each row: everything but the model and the input that decides the output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from megarun.errors import OptionError, PromptError, summarize
from megarun.jobs.batch.rows import PROMPT_FIELDS, Fields, Row, find_field, parse_json
from megarun.options import Options
from megarun.scheduling.draws import derive_seed

TaskName = Literal["generate", "score", "reward"]

# Nothing is drawn in these tasks, so a seed is harmless; other options would be ignored.
_READING_OPTIONS = {
    "score": ("add_bos", "prompt_logprobs", "full_logprobs", "seed"),
    "reward": ("add_bos", "seed"),
}


def row_seed(seed: int, position: int) -> int:
    """The seed of one row, from the seed of its file."""
    return derive_seed(seed, position)


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


class Question(NamedTuple):
    """What one row asks. The frontend checks each part."""

    prompt: Any  # text, token ids or messages
    options: Options
    context: Any = None  # precedes a prompt that is scored
    tools: Any = None  # for the chat template


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    task: TaskName = "generate"
    options: Options = field(default_factory=Options)  # its seed is the whole file's
    prompt_field: str | None = None
    options_field: str = "options"  # empty if rows have none
    context_field: str | None = None
    marker: str | None = None
    reward_tokens: tuple[str, ...] = ()
    details: bool = False
    max_length: int | None = None  # the engine's, which decides what fits and where answers end

    def __post_init__(self) -> None:
        self._check_options(self.options)
        if self.task == "reward" and not (self.marker and self.reward_tokens):
            raise OptionError("--task reward needs --marker and --reward-tokens")
        if self.task != "reward" and (self.marker is not None or self.reward_tokens):
            raise OptionError("--marker and --reward-tokens are for --task reward")
        if self.task != "score" and self.context_field is not None:
            raise OptionError("--context-field is for --task score")
        if self.task != "generate" and self.details:
            raise OptionError("--details is for --task generate")

    @property
    def prompt_fields(self) -> tuple[str, ...]:
        return PROMPT_FIELDS if self.prompt_field is None else (self.prompt_field,)

    def choices(self) -> dict[str, Any]:
        """What differs from the defaults, so that a choice added later changes no old job."""
        defaults = vars(BatchSpec())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        changed.pop("options", None)
        return changed | self.options.changed()

    def question(self, row: Row) -> Question:
        prompt = self.prompt_of(row)
        has_tools = is_conversation(prompt) and "tools" in row.fields
        tools = _structured(row.fields, "tools") if has_tools else None
        return Question(prompt, self._options_of(row), self._context_of(row), tools)

    def prompt_of(self, row: Row) -> Any:
        if row.problem:
            raise PromptError(row.problem)
        name = _required(row.fields, self.prompt_fields)
        # An export of mixed rows gives each both columns. Any other could be a reference answer.
        if self.prompt_field is None and row.fields[name] in (None, ""):
            other = find_field(row.fields, ["messages"])
            name = other if other and row.fields[other] else name
        is_structured = name.strip().casefold() == "messages"
        return _structured(row.fields, name) if is_structured else row.fields[name]

    def _context_of(self, row: Row) -> Any:
        if self.context_field is None:
            return None
        context = row.fields[_required(row.fields, [self.context_field])]
        return None if context == "" else context

    def _options_of(self, row: Row) -> Options:
        """The row's own options beat the job's, and that includes a seed."""
        name = find_field(row.fields, [self.options_field]) if self.options_field else None
        own = _structured(row.fields, name) if name else None
        if not isinstance(own, dict | None):
            raise OptionError(
                f"{name!r} must be an object of decoding options; if it is data, "
                "pass --options-field ''"
            )
        given = {key: value for key, value in (own or {}).items() if value is not None}
        assert self.options.seed is not None
        options = self.options.replace(
            **{"seed": row_seed(self.options.seed, row.position)} | given
        )
        self._check_options(options)
        return options

    def _check_options(self, options: Options) -> None:
        known = _READING_OPTIONS.get(self.task)
        if known and (unused := [name for name in options.changed() if name not in known]):
            raise OptionError(
                f"--task {self.task} does not use {summarize(unused)}; it takes {', '.join(known)}"
            )


def _required(fields: Fields, wanted: Sequence[str]) -> str:
    name = find_field(fields, wanted)
    if name is None:
        raise PromptError(
            f"the row has no field {' or '.join(wanted)}; it has {summarize(fields) or 'none'}"
        )
    return name


def _structured(fields: Fields, name: str) -> Any:
    """A table's cell holds an object or a list as JSON text."""
    value = fields[name]
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except PromptError as error:
        raise PromptError(f"in the field {name!r}: {error}") from None
