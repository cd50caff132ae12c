"""A loaded model: text in, text out."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import TYPE_CHECKING, Any, Self, TypeVar

from megarun.errors import OptionError, PromptError
from megarun.frontend.driver import Driver
from megarun.frontend.prompts import Prompt, as_prompts, for_each_prompt
from megarun.frontend.requests import Frontend
from megarun.frontend.rewards import Token
from megarun.frontend.scoring import join_scores
from megarun.frontend.tasks import Task
from megarun.options import Options
from megarun.results import Delta, Result, Score
from megarun.scheduling.messages import Engine, Stats
from megarun.text.tokenizer import Tokenizer
from megarun.util.fields import integer
from megarun.util.progress import progress_bar

if TYPE_CHECKING:
    from torch import Tensor

    from megarun.checkpoint.types import Checkpoint

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Conversation = Sequence[Mapping[str, Any]]
OptionsForEach = Options | Sequence[Options] | None


class LLM:
    """Made by `megarun.load`. Threads may share one, and their requests then share batches.

    `checkpoint`, `frontend` and `driver` are for megarun's own commands, and may change.
    """

    def __init__(self, checkpoint: "Checkpoint", engine: Engine, progress: bool = False) -> None:
        self.checkpoint = checkpoint
        self.frontend = Frontend(
            checkpoint.tokenizer, engine.limits, checkpoint.version, checkpoint.default_options
        )
        self.driver = Driver(engine)
        self._shows_progress = progress

    @property
    def tokenizer(self) -> Tokenizer:
        return self.frontend.tokenizer

    @property
    def version(self) -> str:
        """The save that answers, such as `iter_0000030`."""
        return self.frontend.version

    @property
    def vocab_size(self) -> int:
        """Without padding rows."""
        return self.frontend.limits.vocab_size

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self.frontend.limits.max_length

    @property
    def stats(self) -> Stats:
        return self.driver.engine.stats

    def generate(
        self, prompts: Prompts, options: OptionsForEach = None, **keywords: Any
    ) -> list[Result]:
        """Continue each prompt. Keywords are `Options`, and overrule those in `options`."""
        prompts = as_prompts(prompts)
        each = _options_for_each(len(prompts), options, keywords)
        return self._run(for_each_prompt(self.frontend.generate, prompts, each))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        options: OptionsForEach = None,
        *,
        template_variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **keywords: Any,
    ) -> list[Result]:
        """The assistant's next turn in each conversation, through the chat template.

        `template_variables` are for the template, such as `tools` or `enable_thinking`. With
        `continue_final_message`, the answer goes on from the end of the last message instead.
        """
        if not isinstance(conversations, list | tuple):
            raise PromptError("a conversation is a list of messages, each with a role and content")
        batch = [conversations] if _is_conversation(conversations) else conversations
        each = _options_for_each(len(batch), options, keywords)
        variables = {"continue_final_message": continue_final_message, **(template_variables or {})}
        make_task = partial(self.frontend.chat, **variables)
        return self._run(for_each_prompt(make_task, batch, each))

    def stream(
        self, prompt: Prompt | Conversation, options: Options | None = None, **keywords: Any
    ) -> Generator[Delta]:
        """The answer to a prompt or conversation, as it is made. Leaving it cancels the request."""
        (chosen,) = _options_for_each(1, options, keywords)
        make_task: Any = self.frontend.chat if _is_conversation(prompt) else self.frontend.generate
        return self.driver.stream(make_task(prompt, chosen))

    def score(
        self,
        prompts: Prompts,
        context: Prompts | None = None,
        top_logprobs: int = 0,
        *,
        stride: int | None = None,
        add_bos: bool | None = None,
        full_logprobs: bool = False,
    ) -> list[Score]:
        """The log-prob of each token of each prompt, after one `context` or one for each.

        A text longer than `max_length` needs a `stride`: how far apart its windows begin.
        """
        prompts = as_prompts(prompts)
        contexts: Sequence[Prompt | None] = [None] if context is None else as_prompts(context)
        if len(contexts) == 1:
            contexts = list(contexts) * len(prompts)
        if len(contexts) != len(prompts):
            raise PromptError(f"{len(contexts)} contexts were given for {len(prompts)} prompts")
        num_top = integer(0)("top_logprobs", top_logprobs)
        options = Options(prompt_logprobs=num_top, add_bos=add_bos, full_logprobs=full_logprobs)
        make_windows = partial(self.frontend.score_windows, options=options, stride=stride)
        texts = for_each_prompt(make_windows, prompts, contexts)
        parts = iter(self._run(chain(*texts), sum(map(len, texts))))
        return [join_scores(list(islice(parts, len(windows)))) for windows in texts]

    def step_rewards(
        self,
        prompts: Prompts,
        marker: Token,
        reward_tokens: Sequence[Token],
        *,
        add_bos: bool | None = None,
    ) -> list[list[float]]:
        """For each `marker` in each prompt, the probability of the first of `reward_tokens`.

        It is taken among `reward_tokens` alone, from the logits that predict the marker's slot.
        """
        make_task = partial(
            self.frontend.step_rewards, marker=marker, reward_tokens=reward_tokens, add_bos=add_bos
        )
        return self._run(for_each_prompt(make_task, as_prompts(prompts)))

    def logits(self, token_ids: Prompt) -> "Tensor":
        """float32 [tokens, vocabulary] on the CPU, from the same kernels as everything else."""
        import torch

        return torch.from_numpy(self._run([self.frontend.logits(token_ids)])[0])

    def close(self) -> None:
        self.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, tasks: Iterable[Task[T]], count: int | None = None) -> list[T]:
        """`count` is for tasks that are not in a list."""
        results, count = [], count or length_hint(tasks)
        show = self._shows_progress and count > 1
        with (
            progress_bar("Running", count, show=show) as advance,
            closing(self.driver.run(tasks)) as finished,
        ):
            for task in finished:
                results.append(task.result())
                advance(1)
        return results


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _options_for_each(count: int, options: Any, keywords: dict[str, Any]) -> list[Options]:
    if options is None:
        return [Options(**keywords)] * count
    if isinstance(options, Options):
        return [options.replace(**keywords)] * count
    if not isinstance(options, list | tuple) or not all(isinstance(o, Options) for o in options):
        raise OptionError("options must be an Options, or a list of them")
    if len(options) != count:
        raise OptionError(f"{len(options)} options were given for {count} prompts")
    return [each.replace(**keywords) for each in options]
