"""NeMo 1's model class, and the functions and server that take one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import torch
from omegaconf import DictConfig, OmegaConf

from megarun.checkpoint.loader import PathLike
from megarun.checkpoint.nemo.files import CONFIG, is_packed, open_packed
from megarun.checkpoint.types import Checkpoint
from megarun.compat.lightning import hardware_of
from megarun.compat.shared import (
    MEGATRON_SEED,
    api_login,
    broadcast_signal,
    from_rank_0,
    is_rank_0,
    job_size,
    load_on,
    preview,
    seed_stream,
)
from megarun.distributed.layout import Layout
from megarun.errors import OptionError, PromptError, refuse_unknown
from megarun.llm import LLM
from megarun.loader import follow
from megarun.options import Options
from megarun.protocols import nemo
from megarun.protocols.translation import named_as
from megarun.results import Result
from megarun.server.settings import ServerSettings
from megarun.text.tokenizer import Tokenizer
from megarun.urls import as_path

_SIZES = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}

logger = logging.getLogger(__name__)

Reply = dict[str, Any]

END_OF_TEXT = "<|endoftext|>"

# These only choose kernels.
_IGNORED = ("use_flash_attention", "compute_attention_mask", "strategy")
_SCORING = {
    "tokens_to_generate": 1,
    "min_tokens_to_generate": 0,
    "all_probs": True,
    "add_BOS": False,
    "greedy": True,
}


def read_config(
    path: PathLike, checkpoint: Checkpoint | None = None, override: PathLike | None = None
) -> DictConfig:
    """A `.nemo` file's own, whole. For any other save, the settings that megarun read."""
    if is_packed(packed := as_path(path)):
        return OmegaConf.create(open_packed(packed).blob(CONFIG).read_settings())
    checkpoint = checkpoint or preview(path, config=override)
    values = {name: origin.value for name, origin in checkpoint.settings.origins.items()}
    sizes = {
        f"{kind}_model_parallel_size": checkpoint.saved_layout.get(axis, 1)
        for axis, kind in _SIZES.items()
    }
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    return OmegaConf.create(plain | sizes)


def layout_in(config: Mapping[Any, Any]) -> Layout:
    sizes = {axis: config.get(f"{kind}_model_parallel_size") for axis, kind in _SIZES.items()}
    return Layout(**{axis: n for axis, n in sizes.items() if isinstance(n, int) and n > 0})


@contextmanager
def as_override(path: PathLike, config: PathLike | Mapping[Any, Any] | None) -> Iterator[Any]:
    """For `load`, which passes over a file's training settings, but refuses a mapping's."""
    if not isinstance(config, Mapping):
        yield config
        return
    values: Any = OmegaConf.to_container(OmegaConf.create(config))  # type: ignore[call-overload]
    if not is_packed(as_path(path)):
        saved: Any = OmegaConf.to_container(read_config(path))
        values = {name: value for name, value in values.items() if saved.get(name) != value}
    with tempfile.TemporaryDirectory(prefix="megarun-") as folder:
        OmegaConf.save(values, file := Path(folder) / "override_config.yaml")
        yield file


@dataclass(frozen=True)
class Answers:
    """The results for some rows. Any run of them makes a reply, padded to its own width."""

    llm: LLM
    request: nemo.NemoRequest
    results: list[Result]
    is_scoring: bool

    def reply(self, rows: slice = slice(None)) -> Reply:
        fields = nemo.reply(self.llm, self.request, self.results[rows])
        full = fields.get("full_logprob")
        reply = {
            "sentences": fields["sentences"],
            "tokens": fields["tokens"],
            "logprob": torch.tensor(fields["logprob"]),
            "full_logprob": None if full is None else torch.from_numpy(full),
            "token_ids": fields["token_ids"],
            "offsets": fields["offsets"],
        }
        return self._scores(reply, rows) if self.is_scoring else reply

    def _scores(self, reply: Reply, rows: slice) -> Reply:
        """Each row is cut to its prompt, which leaves the log-probs of one token more."""
        lengths = [len(result.prompt_token_ids) for result in self.results[rows]]
        cut = {
            name: [row[:length] for row, length in zip(reply[name], lengths, strict=True)]
            for name in ("tokens", "token_ids", "logprob", "full_logprob", "offsets")
        }
        if all(isinstance(given, str) for given in self.request.sentences):
            sentences = self.request.sentences[rows]
        else:
            decode = self.llm.tokenizer.decode
            sentences = [decode(row, skip_special_tokens=True) for row in cut["token_ids"]]
        return {"sentences": sentences, **cut}


def parse_request(inputs: Any, settings: Mapping[str, Any], is_scoring: bool) -> nemo.NemoRequest:
    """`settings` have the names of the server's fields."""
    fields = {name: value for name, value in settings.items() if name not in _IGNORED}
    if _is_list(fields.get("end_strings")):
        fields["end_strings"] = list(fields["end_strings"])
    if isinstance(inputs, tuple) and len(inputs) == 2 and torch.is_tensor(inputs[0]):
        padded, lengths = inputs[0].tolist(), torch.as_tensor(inputs[1]).tolist()
        if len(padded) != len(lengths):
            raise PromptError(f"{len(lengths)} lengths were given for {len(padded)} rows of ids")
        inputs = [row[:length] for row, length in zip(padded, lengths, strict=True)]
        fields["add_BOS"] = False
    elif not _is_list(inputs):
        raise NotImplementedError(
            f"inputs must be a list of strings or a tuple (ids, lengths), not {type(inputs)}"
        )
    fields |= {"sentences": list(inputs), "compute_logprob": True}
    return nemo.NemoRequest.parse(fields | _SCORING if is_scoring else fields)


def answer(llm: LLM, request: nemo.NemoRequest, is_scoring: bool) -> Answers:
    translation = nemo.translate(llm, request)
    rooms = [llm.max_length - len(prompt) for prompt in translation.prompts]
    options = list(map(_shortened, translation.options, rooms))
    if options != translation.options:
        logger.warning(
            "Warning: the context of %d tokens leaves as few as %d of tokens_to_generate=%d.",
            *(llm.max_length, min(rooms), request.tokens_to_generate),
        )
    with named_as(translation.field_names):
        return Answers(llm, request, llm.generate(translation.prompts, options), is_scoring)


def _shortened(options: Options, room: int) -> Options:
    max_tokens = min(options.max_tokens or 0, room)
    return options.replace(max_tokens=max_tokens, min_tokens=min(options.min_tokens, max_tokens))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


class LengthParam(TypedDict, total=False):
    max_length: int  # of the new tokens alone
    min_length: int


class SamplingParam(TypedDict, total=False):
    use_greedy: bool
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float
    add_BOS: bool
    all_probs: bool
    compute_logprob: bool  # scores the prompts, and generates nothing
    end_strings: list[str]


_LENGTH_DEFAULTS = LengthParam(max_length=30, min_length=0)
_SAMPLING_DEFAULTS = SamplingParam(
    use_greedy=True,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    repetition_penalty=1.0,
    all_probs=False,
    compute_logprob=False,
    end_strings=[END_OF_TEXT, "<extra_id_1>"],
)
_FIELD_NAMES = {
    "max_length": "tokens_to_generate",
    "min_length": "min_tokens_to_generate",
    "use_greedy": "greedy",
}


class NemoTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_id, self.eos_id = tokenizer.bos_id, tokenizer.eos_id
        self.vocab_size = tokenizer.vocab_size

    def text_to_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def text_to_tokens(self, text: str) -> list[str]:
        return self.ids_to_tokens(self.text_to_ids(text))

    def ids_to_text(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)

    def ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self._tokenizer.piece(token_id) for token_id in ids]


class MegatronGPTModel:
    """Made by `restore_from` or `load_from_checkpoint`."""

    def __init__(self, llm: LLM, trainer: Any = None) -> None:
        self.llm = llm
        self.trainer = trainer
        self.tokenizer = NemoTokenizer(llm.tokenizer)
        self.seeds = seed_stream(MEGATRON_SEED)
        self._inference_config: dict[str, Any] | None = None

    @classmethod
    def restore_from(
        cls,
        restore_path: PathLike,
        override_config_path: PathLike | Mapping[Any, Any] | None = None,
        map_location: Any = None,
        strict: bool = True,
        return_config: bool = False,
        save_restore_connector: Any = None,
        trainer: Any = None,
    ) -> Self | DictConfig:
        path = getattr(save_restore_connector, "model_extracted_dir", None) or restore_path
        if return_config:
            return read_config(path)
        return cls._load(path, override_config_path, trainer)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: PathLike,
        map_location: Any = None,
        hparams_file: PathLike | None = None,
        strict: bool = True,
        trainer: Any = None,
    ) -> Self:
        return cls._load(checkpoint_path, hparams_file, trainer)

    @classmethod
    def _load(cls, path: PathLike, config: Any, trainer: Any) -> Self:
        hardware, is_edited = hardware_of(trainer), isinstance(config, Mapping)
        if max(hardware.num_devices, job_size()) > 1:
            layout = layout_in(config if is_edited else read_config(path, override=config))
            hardware = replace(hardware, layout=layout)
        with as_override(path, config) as override:
            model = cls(load_on(hardware, path, config=override), trainer)
        if is_edited:
            model.cfg = DictConfig(config)
        return model

    @cached_property
    def cfg(self) -> DictConfig:
        return read_config(self.llm.checkpoint.path, self.llm.checkpoint)

    def freeze(self) -> None:
        """Nothing here is ever trained."""

    def eval(self) -> Self:
        return self

    def cuda(self, device: Any = None) -> Self:
        """The model stays where the trainer put it."""
        return self

    def generate(
        self,
        inputs: Any,
        length_params: LengthParam | None = None,
        sampling_params: SamplingParam | None = None,
    ) -> Reply:
        refuse_unknown("key of length_params", length_params or {}, _LENGTH_DEFAULTS)
        has_bos = self.tokenizer.bos_id is not None
        params = {**_LENGTH_DEFAULTS, **_SAMPLING_DEFAULTS, "add_BOS": has_bos}
        params |= {**(length_params or {}), **(sampling_params or {})}
        return self._answer(inputs, {_FIELD_NAMES.get(n, n): v for n, v in params.items()})

    def set_inference_config(self, inference_config: Mapping[str, Any]) -> None:
        self._inference_config = dict(inference_config)

    def get_inference_config(self) -> dict[str, Any] | None:
        return self._inference_config

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Reply:
        if self._inference_config is None:
            raise OptionError("call set_inference_config before predict")
        return self._answer(batch, self._inference_config)

    def _answer(self, inputs: Any, settings: Mapping[str, Any]) -> Reply:
        reply = generate(self, inputs, **settings, scores=bool(settings.get("compute_logprob")))
        assert reply
        return reply


def generate(
    model: MegatronGPTModel,
    inputs: Any = None,
    tokens_to_generate: int = 0,
    all_probs: bool = False,
    temperature: float = 1.0,
    add_BOS: bool = False,
    top_k: int = 0,
    top_p: float = 0.0,
    greedy: bool = False,
    *,
    repetition_penalty: float = 1.0,
    min_tokens_to_generate: int = 0,
    end_strings: Sequence[str] = (END_OF_TEXT,),
    compute_logprob: bool = False,
    random_seed: int | None = None,
    scores: bool = False,
    **others: Any,
) -> Reply | None:
    """Every rank calls this, and rank 0's arguments count. `scores` is NeMo's log-prob mode.

    While rank 0 runs a `MegatronServer`, the others work for it here, and then get None.
    """
    settings = {
        "tokens_to_generate": tokens_to_generate,
        "min_tokens_to_generate": min_tokens_to_generate,
        "all_probs": all_probs,
        "temperature": temperature,
        "add_BOS": add_BOS,
        "top_k": top_k,
        "top_p": top_p,
        "greedy": greedy,
        "repetition_penalty": repetition_penalty,
        "end_strings": end_strings,
        "random_seed": next(model.seeds) if random_seed is None else random_seed,
    }
    call: tuple[Any, dict[str, Any], bool] | None = from_rank_0((inputs, settings | others, scores))
    if call is None:
        follow(model.llm)
        return None
    return answer(model.llm, parse_request(*call), is_scoring=call[-1]).reply()


class MegatronServer:
    def __init__(self, model: MegatronGPTModel, inference_strategy: None = None) -> None:
        if inference_strategy is not None:
            raise OptionError("inference_strategy is not supported")
        self.model = model

    def run(self, url: str = "127.0.0.1", port: int = 5000, *, host: str | None = None) -> None:
        """Serves until interrupted, at the address that NeMo calls `url` and Flask `host`.

        The other ranks either call this too, or keep NeMo's loop of a broadcast and `generate`.
        """
        from megarun.server.app import Server

        if job_size() > 1:
            broadcast_signal()
            from_rank_0(None)
        if is_rank_0():
            settings = ServerSettings(host=host or url, port=port, login=api_login())
            Server(self.model.llm, settings).serve()
        else:
            follow(self.model.llm)
