"""Small chat templates that write tool calls as each family's own does, and a scripted engine."""

from collections import deque

from megarun.engine.scheduler.messages import Limits, Stats, Update
from megarun.llm import LLM
from megarun.text.tokenizer import Tokenizer
from support.models import random_checkpoint

_JSON = "{{ f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
_VALUE = "{{ v if v is string else v | tojson }}"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_DEEP = "<\uff5ctool▁{}\uff5c>".format


def _template(call, first="", between="", last="", think=_THINK, answer="{{ m.content }}"):
    source = (
        "{{ tools | tojson }}{% for m in messages %}<turn>{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{think}{{% endif %}}"
        f"{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{% if loop.first %}}{first}{{% else %}}{between}{{% endif %}}{call}"
        f"{{% if loop.last %}}{last}{{% endif %}}{{% endfor %}}<end>{{% endfor %}}"
        "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")


def _each_argument(layout):
    return "{% for k, v in f.arguments.items() %}" + layout + "{% endfor %}"


# The template, and the tokens that the family's tokenizer marks as special.
TEMPLATES = {
    "hermes": (_template(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", "\n"), []),
    "qwen-coder": (
        _template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each_argument("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n\n",
            "\n",
        ),
        ["<think>", "</think>"],
    ),
    "glm": (
        _template(
            "\n<tool_call>{{ f.name }}\n"
            + _each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
            + "</tool_call>"
        ),
        ["<tool_call>", "</tool_call>"],
    ),
    "nemotron-2": (_template(_OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"), []),
    "llama-3": (
        _template(
            _OBJECT.replace('"arguments"', '"parameters"'), between="{{ raise_exception('one') }}"
        ),
        ["<|python_tag|>"],
    ),
    "mistral": (
        _template(_OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]"),
        ["[TOOL_CALLS]"],
    ),
    "mistral-args": (
        _template(
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON,
            think="[THINK]{{ m.reasoning_content }}[/THINK]",
        ),
        ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    ),
    "deepseek-3": (
        _template(
            f"{_DEEP('call▁begin')}function{_DEEP('sep')}{{{{ f.name }}}}\n```json\n{_JSON}\n```"
            + _DEEP("call▁end"),
            _DEEP("calls▁begin"),
            "\n",
            _DEEP("calls▁end"),
        ),
        [],
    ),
    "deepseek-3.1": (
        _template(
            f"{_DEEP('call▁begin')}{{{{ f.name }}}}{_DEEP('sep')}{_JSON}{_DEEP('call▁end')}",
            first=_DEEP("calls▁begin"),
            last=_DEEP("calls▁end"),
        ),
        list(map(_DEEP, ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"])),
    ),
    "kimi": (
        _template(
            "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}"
            f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
            first="<|tool_calls_section_begin|>",
            last="<|tool_calls_section_end|>",
        ),
        ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    ),
    "kimi-by-id": (
        _template(
            f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>"
        ),
        [],
    ),
    "glm-4.7": (
        _template(
            "<tool_call>{{ f.name }}"
            + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        ["</arg_value>"],
    ),
    "python-values": (
        _template(
            '<invoke name="{{ f.name }}">\n'
            + _each_argument('<parameter name="{{ k }}">{{ v }}</parameter>\n')
            + "</invoke>\n",
            first="<m:tool_call>\n",
            last="</m:tool_call>",
        ),
        ["</parameter>"],
    ),
    "typed-tags": (
        _template(
            '<|D|invoke name="{{ f.name }}">\n'
            + _each_argument(
                '<|D|p name="{{ k }}" string="{{ (v is string) | tojson }}">' + _VALUE + "</|D|p>\n"
            )
            + "</|D|invoke>\n",
            first="\n\n<|D|calls>\n",
            last="</|D|calls>",
        ),
        ["|D|"],
    ),
    "pythonic": (
        _template(
            "{{ f.name }}("
            + _each_argument("{{ k }}={{ '%r' | format(v) }}{{ ', ' if not loop.last }}")
            + ")",
            "<|calls|>[",
            ", ",
            "]<|done|>",
        ),
        ["<|calls|>", "<|done|>"],
    ),
    "marked-strings": (
        _template(
            "<|call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | dictsort %}{{ k }}:"
            "{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson | replace('\"', '<|q|>') }}"
            "{{ ',' if not loop.last }}{% endfor %}}<call|>"
        ),
        ["<|call>", "<call|>", "<|q|>"],
    ),
    "name-as-key": (
        _template('{"{{ f.name }}": ' + _JSON + "}", "<|tools|>[", ", ", "]<|done|>"),
        [],
    ),
    "numbered-objects": (
        _template(
            '\n  {"n": "{{ loop.index0 }}", "tool": "{{ f.name }}", "input": ' + _JSON + "}",
            "<|act|>[",
            ",",
            "\n]<|acted|>",
            answer="<|say|>{{ m.content }}<|said|>",
        ),
        ["<|act|>", "<|acted|>", "<|say|>", "<|said|>"],
    ),
    "gpt-oss": (
        _template(
            " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + _JSON + "<|call|>",
            think="<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
            answer="<|channel|>final<|message|>{{ m.content }}",
        ),
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|call|>", "<|constrain|>"],
    ),
}


class ByteTokenizer(Tokenizer):
    """A token for each byte, and then the special ones."""

    kind = source = "bytes"

    def __init__(self, chat_template=None, special=(), end="<end>"):
        self._special = list(dict.fromkeys([end, "<turn>", *special]))
        self.chat_template, self.vocab_size = chat_template, 256 + len(self._special)
        self.special_ids = frozenset(range(256, self.vocab_size))
        self._assign_roles({"eos_token": 256})

    def _encode(self, text, add_special_tokens):
        for token_id, piece in enumerate(self._special, 256):
            if piece in text:
                runs = [[token_id, *self._encode(run, False)] for run in text.split(piece)]
                return [token for run in runs for token in run][1:]
        return list(text.encode())

    def _decode(self, token_ids):
        return b"".join(map(self._bytes, token_ids)).decode(errors="replace")

    def _bytes(self, token_id):
        return bytes([token_id]) if token_id < 256 else self._special[token_id - 256].encode()

    def _piece(self, token_id):
        return self._decode([token_id])


class ScriptedEngine:
    """Answers every request with `answer`, so many tokens a step. A constraint must allow it."""

    stats = Stats()

    def __init__(self, vocab_size):
        self.limits = Limits(vocab_size, 100_000, 8)
        self.answer, self.tokens_a_step, self._updates = [], 1, deque()

    def submit(self, request):
        token_ids = self.answer[: request.max_tokens]
        if request.constraint:
            constraint = request.constraint.start()
            for count, token_id in enumerate(token_ids):
                if not int.from_bytes(constraint.mask(), "little") >> token_id & 1:
                    raise LookupError(f"the constraint bans token {count} of the answer")
                if token_id not in request.stop_ids:
                    constraint.accept(token_id)
        for start in range(0, len(token_ids), self.tokens_a_step):
            self._updates.append(Update(request.id, 0, token_ids[start:][: self.tokens_a_step]))
        self._updates[-1].finish_reason = "stop" if token_ids[-1] in request.stop_ids else "length"

    def step(self):
        return [self._updates.popleft()]

    def cancel(self, request_id, choice=None):
        self._updates.clear()


def scripted_model(tokenizer, answer):
    """It says `answer`, and then its end token."""
    engine = ScriptedEngine(tokenizer.vocab_size)
    engine.answer = [*tokenizer.encode(answer), tokenizer.eos_id]
    return LLM(random_checkpoint(tokenizer=tokenizer), engine)
