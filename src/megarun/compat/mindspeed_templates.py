"""MindSpeed's named prompt types, which turn messages into token ids.

MindSpeed tokenizes each piece of a template by itself, and its models were tuned on those ids.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megarun.errors import OptionError, PromptError


class Token(NamedTuple):
    """Looked up in the vocabulary, since tokenizing its text might not give it."""

    text: str


_BOS, _EOS = Token("BOS"), Token("EOS")
_Pieces = tuple[str | Token, ...]  # in a text, {0} is the content and {1} the number of the round


@dataclass(frozen=True)
class Template:
    user: _Pieces  # ends by opening the answer
    assistant: _Pieces = ("{0}", _EOS)
    system: _Pieces = ("{0}",)
    opening: _Pieces = ()
    separator: str = ""  # between rounds
    default_system: str = ""
    end_token: str = ""  # takes the place of the tokenizer's own
    stops: tuple[str, ...] = ()  # further tokens that end an answer
    system_in_user: bool = False
    thought: tuple[str, str] | None = None  # the marks around a reasoning model's thinking
    any_turn: str = ""  # for messages that do not alternate; {1} is the role

    def encode(self, tokenizer: Any, messages: Sequence[Any], enable_thinking: bool) -> list[int]:
        turns = [(message.get("role"), message.get("content")) for message in messages]
        if not all(isinstance(part, str) for turn in turns for part in turn):
            raise PromptError("a message needs a role, and text as its content")
        pieces = [*self.opening, *self._pieces(turns)]
        if self.thought and not enable_thinking:
            pieces.append("".join(self.thought))
        return [token_id for piece in pieces if piece for token_id in self._ids(tokenizer, piece)]

    def end_ids(self, tokenizer: Any) -> list[int]:
        """Empty if they are the tokenizer's own."""
        if not (self.end_token or self.stops):
            return []
        return self._ids(tokenizer, _EOS) + [_single(tokenizer, stop) for stop in self.stops]

    def _pieces(self, turns: list[tuple[str, str]]) -> Iterator[str | Token]:
        system = turns.pop(0)[1] if turns[0][0] == "system" else self.default_system
        if system and not self.system_in_user:
            yield from _filled(self.system, system)
        if [role for role, _ in turns] != ["user", "assistant"] * (len(turns) // 2) + ["user"]:
            if not self.any_turn:
                raise PromptError("messages must go from user to assistant, and end with the user")
            yield "".join(self.any_turn.format(content, role) for role, content in turns)
            yield self.any_turn.partition("{0}")[0].replace("{1}", "assistant")
            return
        for index, (role, content) in enumerate(turns):
            if role == "assistant":
                yield from _filled(self.assistant, self._without_thought(content))
                yield self.separator
            elif system and self.system_in_user and index == 0:
                yield from _filled(self.user, f"{_filled(self.system, system)[0]}{content}")
            else:
                yield from _filled(self.user, content, index // 2)

    def _without_thought(self, answer: str) -> str:
        if not self.thought:
            return answer
        return re.sub("(?s)" + ".*?".join(map(re.escape, self.thought)), "", answer).lstrip("\n")

    def _ids(self, tokenizer: Any, piece: str | Token) -> list[int]:
        if isinstance(piece, str):
            return list(tokenizer.encode(piece, add_special_tokens=False))
        if piece == _EOS and self.end_token:
            return [_single(tokenizer, self.end_token)]
        if piece in (_BOS, _EOS):
            token_id = tokenizer.bos_token_id if piece == _BOS else tokenizer.eos_token_id
            return [] if token_id is None else [token_id]
        return [_single(tokenizer, piece.text)]


def _filled(pieces: _Pieces, content: str, round_index: int = 0) -> list[str | Token]:
    return [p.format(content, round_index) if isinstance(p, str) else p for p in pieces]


def _single(tokenizer: Any, text: str) -> int:
    token_id = getattr(tokenizer, "convert_tokens_to_ids", lambda text: None)(text)
    if token_id not in (None, getattr(tokenizer, "unk_token_id", None)):
        return int(token_id)
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    if len(token_ids) != 1:
        raise OptionError(f"prompt_type needs a tokenizer that has {text}")
    return int(token_ids[0])


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_AS_IS = ("{0}",)
_HELPFUL = "You are a helpful assistant."
_THINK = ("<think>\n", "\n</think>\n\n")
_CHATML = Template(
    ("<|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\n",),
    system=("<|im_start|>system\n{0}<|im_end|>\n",),
    separator="\n",
    end_token="<|im_end|>",
    any_turn="<|im_start|>{1}\n{0}<|im_end|>\n",
)
_CHATML_IN_ONE = replace(_CHATML, assistant=("{0}<|im_end|>\n",), separator="")
_GLM_OPENING = (Token("[gMASK]"), Token("sop"))
_GLM_STOPS = ("<|user|>", "<|observation|>")
_GLM3 = Template(
    (Token("<|user|>"), "\n", "{0}", Token("<|assistant|>")),
    ("\n", "{0}"),
    (Token("<|system|>"), "\n", "{0}"),
    _GLM_OPENING,
    stops=_GLM_STOPS,
)
_GLM4 = Template(
    ("<|user|>\n{0}<|assistant|>",),
    ("\n{0}",),
    ("<|system|>\n{0}",),
    ("[gMASK]<sop>",),
    stops=_GLM_STOPS,
)
_MISTRAL = Template(("[INST] {0} [/INST]",), opening=(_BOS,))
_DEEPSEEK2 = Template(("User: {0}\n\nAssistant:",), system=("{0}\n\n",), opening=(_BOS,))

TEMPLATES = {
    "alpaca": Template(
        ("### Instruction:\n{0}\n\n### Response:\n",),
        separator="\n\n",
        default_system="Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n",
    ),
    "baichuan2": Template(("<reserved_106>{0}<reserved_107>",), _AS_IS),
    "bailing_mini": Template(
        ("<role>HUMAN</role>{0}<|role_end|><role>ASSISTANT</role>",),
        ("{0}<|role_end|>",),
        ("<role>SYSTEM</role>{0}<|role_end|>",),
        stops=("<|endoftext|>",),
    ),
    "chatglm2": Template(
        ("[Round {1}]\n\n问：{0}\n\n答：",), _AS_IS, opening=_GLM_OPENING, separator="\n\n"
    ),
    "chatglm3": _GLM3,
    "chatglm3_system": replace(
        _GLM3,
        default_system="You are ChatGLM3, a large language model trained by Zhipu.AI. "
        "Follow the user's instructions carefully. Respond using markdown.",
    ),
    "chatml": _CHATML,
    "chatml_de": replace(
        _CHATML, default_system="Du bist ein freundlicher und hilfsbereiter KI-Assistent."
    ),
    "cpm": Template(("<用户>{0}<AI>",), opening=(_BOS,)),
    "deepseek2": _DEEPSEEK2,
    "deepseek2-lite": _DEEPSEEK2,
    "deepseek3": Template(("<｜User｜>{0}<｜Assistant｜>",), opening=(_BOS,)),
    "default": Template(("Human: {0}\nAssistant:",), system=("{0}\n",), separator="\n"),
    "empty": Template(_AS_IS, _AS_IS),
    "gemma": Template(
        ("<start_of_turn>user\n{0}<end_of_turn>\n<start_of_turn>model\n",),
        _AS_IS,
        opening=(_BOS,),
        separator="<end_of_turn>\n",
    ),
    "glm4": _GLM4,
    "glm4_moe": replace(_GLM4, thought=_THINK),
    "gpt_oss": Template(
        ("<|start|>user<|message|>{0}<|end|><|start|>assistant",),
        ("{0}<|end|>",),
        ("<|start|>system<|message|>{0}<|end|>",),
        default_system="You are ChatGPT, a large language model trained by OpenAI.",
        thought=(
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ),
    "hunyuan": Template(_AS_IS, _AS_IS, default_system=_HELPFUL),
    "intern2": replace(_CHATML_IN_ONE, opening=(_BOS,), end_token="", stops=("<|im_end|>",)),
    "llama2": Template(
        (_BOS, "[INST] {0} [/INST]"), system=("<<SYS>>\n{0}\n<</SYS>>\n\n",), system_in_user=True
    ),
    "llama3": Template(
        (_header("user") + "{0}<|eot_id|>" + _header("assistant"),),
        system=(_header("system") + "{0}<|eot_id|>",),
        opening=(_BOS,),
        end_token="<|eot_id|>",
        any_turn=_header("{1}") + "{0}<|eot_id|>",
    ),
    "minicpm3": _DEEPSEEK2,
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "plm": replace(_CHATML_IN_ONE, default_system=_HELPFUL, end_token="<|endoftext|>"),
    "qwen": replace(_CHATML, default_system=_HELPFUL),
    "qwen3": replace(_CHATML_IN_ONE, thought=_THINK),
    "qwen_lf": replace(
        _CHATML_IN_ONE, default_system=f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}"
    ),
    "qwen_math_r1": replace(
        _CHATML,
        default_system="Please reason step by step, and put your final answer within \\boxed{}.",
    ),
    "trl": Template(_AS_IS, _AS_IS, opening=(_BOS,)),
}
