"""A loaded model: text in, text out."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self, TypeVar

from megarun.engine.messages import Engine, Stats
from megarun.errors import OptionError, PromptError
from megarun.frontend.driver import Driver
from megarun.frontend.prompts import Prompt, as_prompts
from megarun.frontend.requests import Frontend
from megarun.frontend.rewards import Token
from megarun.frontend.tasks import Task
from megarun.options import Options
from megarun.progress import progress_bar
from megarun.results import Delta, Result, Score
from megarun.text.tokenizer import Tokenizer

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
        self.frontend = Frontend(checkpoint.tokenizer, engine.limits)
        self.driver = Driver(engine)
        self._shows_progress = progress

    @property
    def tokenizer(self) -> Tokenizer:
        return self.frontend.tokenizer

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
        return self._run(list(map(self.frontend.generate, prompts, each)))

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        options: OptionsForEach = None,
        **keywords: Any,
    ) -> list[Result]:
        """The assistant's next turn in each conversation, through the chat template."""
        if not isinstance(conversations, list | tuple):
            raise PromptError("a conversation is a list of messages, each with a role and content")
        is_bare = bool(conversations) and isinstance(conversations[0], Mapping)
        batch = [conversations] if is_bare else conversations
        each = _options_for_each(len(batch), options, keywords)
        return self._run(list(map(self.frontend.chat, batch, each)))

    def stream(
        self, prompt: Prompt, options: Options | None = None, **keywords: Any
    ) -> Generator[Delta]:
        """One prompt's answer, as it is made. Leaving the iterator cancels the request."""
        (chosen,) = _options_for_each(1, options, keywords)
        return self.driver.stream(self.frontend.generate(prompt, chosen))

    def score(
        self,
        prompts: Prompts,
        context: Prompts | None = None,
        top_logprobs: int = 0,
        *,
        add_bos: bool | None = None,
        full_logprobs: bool = False,
    ) -> list[Score]:
        """The log-prob of each token of each prompt, after one `context` or one for each."""
        prompts = as_prompts(prompts)
        contexts: Sequence[Prompt | None] = [None] if context is None else as_prompts(context)
        if len(contexts) == 1:
            contexts = list(contexts) * len(prompts)
        if len(contexts) != len(prompts):
            raise PromptError(f"{len(contexts)} contexts were given for {len(prompts)} prompts")
        options = Options(
            prompt_logprobs=top_logprobs, add_bos=add_bos, full_logprobs=full_logprobs
        )
        return self._run(
            list(map(self.frontend.score, prompts, contexts, [options] * len(prompts)))
        )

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
        make_task = self.frontend.step_rewards
        return self._run(
            [make_task(prompt, marker, reward_tokens, add_bos) for prompt in as_prompts(prompts)]
        )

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

    def _run(self, tasks: Sequence[Task[T]]) -> list[T]:
        results = []
        show = self._shows_progress and len(tasks) > 1
        with (
            progress_bar("Running", len(tasks), show=show) as advance,
            closing(self.driver.run(tasks)) as finished,
        ):
            for task in finished:
                results.append(task.result())
                advance(1)
        return results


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
