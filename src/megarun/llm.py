"""A loaded model: text in, text out."""

import os
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import closing, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain, islice
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from megarun.engine.frontend.driver import Driver
from megarun.engine.frontend.pooling import Pooling, PoolingTask, classify, embed
from megarun.engine.frontend.prompts import Prompt, as_prompts, for_each_prompt
from megarun.engine.frontend.requests import Frontend
from megarun.engine.frontend.rewards import Token
from megarun.engine.frontend.tasks import Generation, Task, Windows, join_scores
from megarun.engine.scheduler.messages import Engine, Stats
from megarun.errors import DivergedError, OptionError, PromptError
from megarun.fields import flag, integer, invalid
from megarun.options import Options
from megarun.results import Delta, Result, Score
from megarun.settings import Settings
from megarun.text.tokenizer import Tokenizer
from megarun.util import progress_bar

if TYPE_CHECKING:
    from torch import Tensor

    from megarun.adapter_updates import AdapterLoader
    from megarun.checkpoint.types import Checkpoint
    from megarun.engine.frontend.async_engine import OnDemand
    from megarun.weight_updates import FileCheck, Source, Updater

T = TypeVar("T")
Prompts = Prompt | Iterable[Prompt]
Conversation = Sequence[Mapping[str, Any]]
Conversations = Conversation | Sequence[Conversation]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any]
OptionsForEach = Options | Sequence[Options] | None

_CHAT_KEYWORDS = ("tools", "tool_choice", "parallel_tool_calls", "continue_final_message")


class LLM:
    """Made by `megarun.load`. Threads may share one, and their requests then share batches.

    `checkpoint`, `settings`, `frontend` and `driver` are for megarun's commands, and may change.
    """

    def __init__(
        self,
        checkpoint: "Checkpoint",
        engine: Engine,
        progress: bool = False,
        settings: Settings | None = None,
    ) -> None:
        self.checkpoint, self.settings = checkpoint, settings or Settings()
        self.frontend = Frontend(checkpoint.tokenizer, engine.limits, checkpoint.default_options)
        self.driver = Driver(engine, checkpoint.version)
        self._shows_progress = progress

    @property
    def tokenizer(self) -> Tokenizer:
        return self.frontend.tokenizer

    @property
    def version(self) -> str:
        """The save that answers, such as `iter_0000030`."""
        return self.driver.version

    @property
    def path(self) -> Path:
        """Of the last save that it loaded, at first or in an update."""
        return self._updater.path

    @property
    def name(self) -> str:
        """The run and the save, for a person."""
        from megarun.checkpoint.types import full_name, run_name

        return full_name(run_name(self.path), self.version)

    def __repr__(self) -> str:
        size = f"{self.checkpoint.num_parameters:,} parameters"
        return f"<LLM {self.name}: {size}, a context of {self.max_length:,} tokens>"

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
        return self._run(self._generations(prompts, options, keywords))

    def chat(
        self,
        conversations: Conversations,
        options: OptionsForEach = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **keywords: Any,
    ) -> list[Result]:
        """The assistant's next turn in each conversation, through the chat template.

        `tools` are functions in OpenAI's form. `tool_choice` is `auto`, `none`, `required` or a
        tool's name. `template_variables` are for the template, such as `enable_thinking`. With
        `continue_final_message`, the answer goes on from the end of the last message instead.
        """
        keywords |= {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "template_variables": template_variables,
            "continue_final_message": continue_final_message,
        }
        return self._run(self._chats(conversations, options, **keywords))

    def stream(
        self, prompt: Prompt | Conversation, options: Options | None = None, **keywords: Any
    ) -> Generator[Delta]:
        """The answer to a prompt or conversation, as it is made. Leaving it cancels the request.

        A conversation takes the keywords of `chat`.
        """
        return self._deltas(self.driver.stream(self._one_task(prompt, options, keywords)))

    async def agenerate(
        self, prompts: Prompts, options: OptionsForEach = None, **keywords: Any
    ) -> list[Result]:
        """`generate` for an event loop. Cancelling it cancels its requests."""
        return await self._async_engine.results(
            partial(self._generations, prompts, options, keywords)
        )

    async def achat(
        self, conversations: Conversations, options: OptionsForEach = None, **keywords: Any
    ) -> list[Result]:
        """`chat` for an event loop, with the same keywords."""
        return await self._async_engine.results(
            partial(self._chats, conversations, options, **keywords)
        )

    def astream(
        self, prompt: Prompt | Conversation, options: Options | None = None, **keywords: Any
    ) -> AsyncGenerator[Delta]:
        """`stream` for an event loop."""
        return self._async_engine.deltas(partial(self._one_task, prompt, options, keywords))

    def score(
        self,
        prompts: Prompts | Conversations,
        context: Prompts | None = None,
        top_logprobs: int = 0,
        *,
        stride: int | None = None,
        add_bos: bool | None = None,
        full_logprobs: bool = False,
        adapter: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[Score]:
        """The log-prob of each token of each prompt, after one `context` or one for each.

        A text longer than `max_length` needs a `stride`: how far apart its windows begin. Of a
        conversation, only the assistant's turns are scored.
        """
        texts: list[Any] = [prompts] if _is_conversation(prompts) else as_prompts(prompts)
        contexts: Sequence[Prompt | None] = [None] if context is None else as_prompts(context)
        if len(contexts) == 1:
            contexts = list(contexts) * len(texts)
        if len(contexts) != len(texts):
            raise PromptError(f"{len(contexts)} contexts were given for {len(texts)} prompts")
        num_top = integer(0)("top_logprobs", top_logprobs)
        options = Options(
            prompt_logprobs=num_top, add_bos=add_bos, full_logprobs=full_logprobs, adapter=adapter
        )

        def make_tasks(prompt: Any, context: Prompt | None) -> Windows | list[Task[Score]]:
            if not _is_conversation(prompt):
                return self.frontend.score_windows(prompt, context, options, stride)
            if context is not None or stride is not None:
                raise OptionError("context and stride do not work with a conversation")
            return [self.frontend.score_chat(prompt, options, **template_variables or {})]

        each = for_each_prompt(make_tasks, texts, contexts)
        num_tasks = sum(map(len, each))
        with self.driver.same_weights() if num_tasks > len(each) else nullcontext():
            parts = iter(self._run(chain(*each), num_tasks))
        return [join_scores(list(islice(parts, len(tasks)))) for tasks in each]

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

    def embed(
        self,
        prompts: Prompts | Conversations,
        pooling: Pooling = "last",
        normalize: bool = True,
        *,
        add_bos: bool | None = None,
        adapter: str | None = None,
    ) -> list["Tensor"]:
        """Final hidden states in float32: [hidden], or with the pooling `all`, [tokens, hidden]."""
        options = Options(add_bos=add_bos, adapter=adapter)
        return self._pool(prompts, lambda it: embed(self.frontend, it, pooling, normalize, options))

    def classify(
        self,
        prompts: Prompts | Conversations,
        pooling: Pooling = "last",
        *,
        add_bos: bool | None = None,
        adapter: str | None = None,
    ) -> list["Tensor"]:
        """The raw outputs of a reward, value or classifier head: [labels], or [tokens, labels]."""
        options = Options(add_bos=add_bos, adapter=adapter)
        return self._pool(prompts, lambda it: classify(self.frontend, it, pooling, options))

    def logits(self, token_ids: Prompt) -> "Tensor":
        """float32 [tokens, vocabulary] on the CPU, from the same kernels as everything else."""
        import torch

        return torch.from_numpy(self._run([self.frontend.logits(token_ids)])[0])

    def update(
        self,
        source: "Source",
        version: str | None = None,
        *,
        in_flight: Literal["wait", "continue"] = "wait",
        keep_cache: bool = False,
    ) -> None:
        """New weights in place: a path, or a mapping or iterable of (name, tensor). All or none.

        Running requests finish first, on the old weights. If they are paused, or `in_flight` is
        `continue`, they go on with the new ones, on a cache that is recomputed unless `keep_cache`.
        """
        if in_flight not in ("wait", "continue"):
            raise invalid("in_flight", in_flight, "'wait' or 'continue'")
        with self.driver.exclusive(in_flight == "wait", flag("keep_cache", keep_cache)):
            self._updater.update(source, version, None)

    def pause(self) -> None:
        """Running requests hold their place, and new ones wait, until `resume`."""
        self.driver.pause_all()

    def resume(self) -> None:
        self.driver.pause_all(False)

    def abort_all(self) -> None:
        """Every request so far ends with the tokens that it has, and `finish_reason` "abort"."""
        self.driver.abort()

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Adds or replaces a LoRA adapter. Running requests keep the one that they began with."""
        self._adapter_loader.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Running requests keep it until they end."""
        self._adapter_loader.unload(name)

    def sleep(self, weights: bool = False) -> None:
        """Give up the cache's memory, and perhaps the weights', until `wake`."""
        with self.driver.exclusive():
            self._updater.sleep(weights)

    def wake(self) -> None:
        with self.driver.exclusive():
            self._updater.wake()

    def close(self) -> None:
        self.driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _update(self, source: "Source", version: str | None, check: "FileCheck | None") -> None:
        with self.driver.exclusive():
            self._updater.update(source, version, check)

    @cached_property
    def _updater(self) -> "Updater":
        from megarun.weight_updates import Updater

        return Updater(self.checkpoint, self.driver)

    @cached_property
    def _adapter_loader(self) -> "AdapterLoader":
        from megarun.adapter_updates import AdapterLoader

        return AdapterLoader(self.checkpoint, self.frontend, self.driver)

    @cached_property
    def _async_engine(self) -> "OnDemand":
        from megarun.engine.frontend.async_engine import OnDemand

        return OnDemand(self.driver)

    def _pool(self, prompts: Any, make_task: Callable[[Any], PoolingTask]) -> list["Tensor"]:
        import torch

        each = [prompts] if _is_conversation(prompts) else as_prompts(prompts)
        return list(map(torch.from_numpy, self._run(for_each_prompt(make_task, each))))

    def _generations(
        self, prompts: Any, options: Any, keywords: dict[str, Any]
    ) -> list[Generation]:
        prompts = as_prompts(prompts)
        each = _options_for_each(len(prompts), options, keywords)
        return for_each_prompt(self.frontend.generate, prompts, each)

    def _chats(self, conversations: Any, options: Any, /, **keywords: Any) -> list[Generation]:
        if not isinstance(conversations, list | tuple):
            raise PromptError("a conversation is a list of messages, each with a role and content")
        batch = [conversations] if _is_conversation(conversations) else conversations
        own = {name: keywords.pop(name) for name in _CHAT_KEYWORDS if name in keywords}
        variables = dict(keywords.pop("template_variables", None) or {})
        if "tools" in variables:
            raise OptionError("tools is a keyword of its own, and not among template_variables")
        each = _options_for_each(len(batch), options, keywords)
        return for_each_prompt(partial(self.frontend.chat, **own | variables), batch, each)

    def _one_task(self, prompt: Any, options: Any, keywords: dict[str, Any]) -> Generation:
        if _is_conversation(prompt):
            return self._chats(prompt, options, **keywords)[0]
        return self._generations([prompt], options, keywords)[0]

    def _deltas(self, deltas: Generator[Delta]) -> Generator[Delta]:
        with self._naming_fault():
            yield from deltas

    @contextmanager
    def _naming_fault(self) -> Iterator[None]:
        try:
            yield
        except DivergedError as error:
            from megarun.checkpoint.divergence import name_fault

            if self.version == self.checkpoint.version:  # else these are no longer its weights
                name_fault(error, self.checkpoint)
            raise

    def _run(self, tasks: Iterable[Task[T]], count: int | None = None) -> list[T]:
        """`count` is for tasks that are not in a list."""
        results, count = [], count or length_hint(tasks)
        show = self._shows_progress and count > 1
        with (
            self._naming_fault(),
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
