"""megarun as a model of lm-evaluation-harness. It cuts and joins text as the `hf` model does."""

import hashlib
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, Self, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from tqdm import tqdm

from megarun.engine.frontend.tasks import LogprobsTask, Task
from megarun.engine.scheduler.messages import LogprobRow, LogprobsSpec
from megarun.errors import DivergedError, OptionError, PromptError
from megarun.jobs.eval.samples import without_padding
from megarun.llm import LLM
from megarun.loader import load
from megarun.options import Options
from megarun.results import Result
from megarun.text.chat import render_chat

T = TypeVar("T")
_Pair = tuple[list[int], list[int]]  # a context and its continuation
_MAX_NEW_TOKENS = 256


@register_model("megarun")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """`path` is a checkpoint's, or a loaded model. Keywords are those of `megarun.load`.

    `padding_ids` are rows that a loaded model has kept, and that results must not depend on.
    """

    def __init__(
        self,
        path: "str | LLM | None" = None,
        *,
        pretrained: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        adapter: str | None = None,
        padding_ids: range = range(0),
        progress: bool = True,
        batch_size: object = None,  # the engine makes its own batches
        trust_remote_code: object = None,  # no code from a checkpoint is ever run
        **keywords: Any,
    ) -> None:
        super().__init__()
        if (model := path or pretrained) is None:
            raise OptionError("name the checkpoint with --model_args path=MODEL")
        self.llm = model if isinstance(model, LLM) else load(str(model), **keywords)
        if self.llm.frontend.adapters and adapter is None:
            raise OptionError("adapters are loaded, but none is picked with adapter=NAME")
        self.max_length, self._adapter = self.llm.max_length, adapter
        self._tokenizer, self._padding_ids = self.llm.tokenizer, padding_ids
        self._adds_special_tokens = add_bos_token is not False
        self._forces_bos, self._prefix_id = bool(add_bos_token), prefix_token_id
        self._think_end_token, self._shows_progress = think_end_token, progress
        self._variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        """The harness names cuda:0 unless told otherwise, even where there is no GPU."""
        given = {k: v for k, v in (additional_config or {}).items() if v not in (None, "cuda:0")}
        return cls(**given | arg_dict)

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eos_id is None:
            raise OptionError("lm-eval needs a tokenizer that has an end token")
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        known = (i for i in (self._prefix_id, self._tokenizer.bos_id) if i is not None)
        return next(known, self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of rendered prompts."""
        described = ascii((self._tokenizer.source, self._tokenizer.chat_template, self._variables))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise OptionError("templates are not chosen by name; give chat_template=FILE instead")
        return self._tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {} if add_generation_prompt else {"continue_final_message": True}
        return render_chat(self._tokenizer, chat_history, **ending, **self._variables)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_prefix = string.startswith(self._tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = self._adds_special_tokens and not has_prefix
        token_ids, bos = self._tokenizer.encode(string, add_special_tokens), self._tokenizer.bos_id
        if add_special_tokens and self._forces_bos and bos is not None and token_ids[:1] != [bos]:
            token_ids.insert(0, bos)
        return token_ids

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm or not self._shows_progress))

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **unused: Any
    ) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        answers = list(self._score(pairs, num_top=1))
        # Seldom, the likeliest id is a padding row, and the likeliest token lies further down.
        unclear = [i for i, (_, is_greedy) in enumerate(answers) if is_greedy is None]
        again = self._score([pairs[i] for i in unclear], len(self._padding_ids) + 1)
        for index, answer in zip(unclear, again, strict=True):
            answers[index] = answer
        results = [(total, bool(is_greedy)) for total, is_greedy in answers]
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        each_texts_windows = [self._windows(request.args[0]) for request in requests]
        scored = self._score([w for windows in each_texts_windows for w in windows], num_top=0)
        totals = [
            math.fsum(total for total, _ in islice(scored, len(windows)))
            for windows in each_texts_windows
        ]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        tasks = (self._generation(*request.args) for request in requests)
        texts = []
        for request, result in zip(requests, self._run(tasks, len(requests)), strict=True):
            text = self._tokenizer.decode(result.token_ids, skip_special_tokens=True)
            stops = normalize_gen_kwargs(request.args[1])["until"]
            texts.append(postprocess_generated_text(text, stops, self._think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _windows(self, text: str) -> list[_Pair]:
        token_ids = self.tok_encode(text)
        windows = get_rolling_token_windows(token_ids, self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[_Pair], num_top: int) -> Iterator[tuple[float, bool | None]]:
        return self._run((self._scoring(*pair, num_top) for pair in pairs), len(pairs))

    def _scoring(
        self, context: list[int], continuation: list[int], num_top: int
    ) -> Task[tuple[float, bool | None]]:
        if not 0 < len(continuation) <= self.max_length:
            raise PromptError(
                f"a task's answer has {len(continuation)} tokens, "
                f"and must have from 1 to {self.max_length}"
            )
        *inputs, last = ((context or [self.prefix_token_id]) + continuation)[-self.max_length - 1 :]
        rows = range(len(inputs) - len(continuation), len(inputs))
        report = LogprobsSpec(num_top, token_ids=(last, *self._padding_ids))
        request = self.llm.frontend.reading(inputs, rows, report, Options(adapter=self._adapter))
        return LogprobsTask(request, partial(self._summed, continuation))

    def _summed(self, targets: list[int], readings: list[LogprobRow]) -> tuple[float, bool | None]:
        """The log-likelihood, and whether greedy decoding gives the targets, if that is known."""
        terms = [*(reading.logprob for reading in readings[:-1]), readings[-1].picked[0]]
        if self._padding_ids:
            masses = (sum(map(math.exp, reading.picked[1:])) for reading in readings)
            terms += [-math.log1p(-mass) if mass < 1 else math.nan for mass in masses]
        if math.isnan(total := sum(terms)):
            raise DivergedError("the model has diverged: a log-likelihood is not a number")
        best = [next((i for i in r.top if i not in self._padding_ids), None) for r in readings]
        return total, None if None in best else best == targets

    def _generation(self, context: str, arguments: dict[str, Any]) -> Task[Result]:
        given = dict(normalize_gen_kwargs(arguments, _MAX_NEW_TOKENS))
        max_tokens, stops = given.pop("max_gen_toks"), list(filter(None, given.pop("until")))
        if max_tokens >= self.max_length:
            raise OptionError(
                f"a task asks for {max_tokens} new tokens, but the context holds {self.max_length}"
            )
        is_sampled = given.pop("do_sample")
        given["temperature"] = float(given.get("temperature", 1.0)) if is_sampled else 0.0
        # The harness seeds Python's generator, so its --seed decides ours.
        given = {"seed": random.getrandbits(63)} | given
        options = Options(**given, max_tokens=max_tokens, stop=stops, adapter=self._adapter)
        prompt = self.tok_encode(context)[max_tokens - self.max_length :]
        options = without_padding(options, self._padding_ids)
        return self.llm.frontend.generate(prompt or [self.prefix_token_id], options)

    def _run(self, tasks: Iterator[Task[T]], count: int) -> Iterator[T]:
        is_hidden = not (self._shows_progress and count)
        with closing(self.llm.driver.run(tasks)) as finished:
            for task in tqdm(finished, "Running requests", count, disable=is_hidden):
                yield task.result()
