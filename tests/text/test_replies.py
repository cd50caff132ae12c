"""Tool calls and reasoning: a message is rendered by a template, and parsed back."""

import json
import random
import re

import jsonschema
import pytest
from transformers.utils.chat_parsing import parse_response

from megarun import OptionError, Options, ToolCall
from megarun.text.chat import render_chat
from support.markup import TEMPLATES, ByteTokenizer, scripted_model

ASK = [{"role": "user", "content": "Weather?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "near": {"$ref": "#/$defs/place"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["city", "days"],
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALLS = [
    ToolCall("get_weather", {"city": ' "Köln" </tool_call> ]}\n', "days": 3, "near": [True]}),
    ToolCall("get", {}),
    ToolCall("get_weather", {"city": "75001", "unit": "C", "days": 1}),
]
ONE_CALL_A_TURN = ("llama-3", "gpt-oss")
HERMES = ByteTokenizer(*TEMPLATES["hermes"])
LONG = Options(max_tokens=50_000)


def answer_of(tokenizer, content="", reasoning=None, calls=()):
    listed = [{"id": "abcdefghi", "function": vars(call)} for call in calls]
    message = {"role": "assistant", "content": content, "reasoning": reasoning}
    conversation = [*ASK, message | {"tool_calls": listed}]
    text = render_chat(tokenizer, conversation, tools=TOOLS, add_generation_prompt=False)
    return text.removeprefix(render_chat(tokenizer, ASK, tools=TOOLS)).removesuffix("<end>")


def parts_of(tokenizer, answer, conversation=ASK, **keywords):
    """The same whether it comes by the token, in runs or whole, and streamed or not."""
    llm, found = scripted_model(tokenizer, answer), []
    for llm.driver.engine.tokens_a_step in (1, 7, 10**6):
        (result,) = llm.chat(conversation, LONG, **keywords)
        deltas = list(llm.stream(conversation, LONG, **keywords))
        found.append((result.content, result.reasoning, result.tool_calls))
        assert found[-1] == (
            "".join(delta.content for delta in deltas),
            "".join(delta.reasoning for delta in deltas) or None,
            [call for delta in deltas for call in delta.tool_calls],
        )
        pieces = [piece for delta in deltas for piece in delta.call_pieces]
        streamed = [
            (last.name, "".join(piece.text for piece in pieces if piece.index == last.index))
            for last in pieces
            if last.is_last
        ]
        whole = [(c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in result.tool_calls]
        assert [call for call in streamed if call in whole] == whole
    assert found[0] == found[1] == found[2]
    return found[0]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_rendered_message_parses_back(family):
    tokenizer = ByteTokenizer(*TEMPLATES[family])
    calls = CALLS[:1] if family in ONE_CALL_A_TURN else CALLS
    preface = "" if family in ONE_CALL_A_TURN else "Let me look."
    for message in [("a < b {", None, []), ("Sun.", "Hm,\n\nso", []), (preface, "Hm", calls)]:
        assert parts_of(tokenizer, answer_of(tokenizer, *message), tools=TOOLS) == message


@pytest.mark.parametrize("family", TEMPLATES)
def test_damaged_markup_is_the_same_streamed_and_whole(family):
    tokenizer, rng = ByteTokenizer(*TEMPLATES[family]), random.Random(0)
    answer = answer_of(tokenizer, "Hi", "Hm", CALLS[1:])
    for _ in range(2):
        cuts = [sorted(rng.sample(range(len(answer)), 2)) for _ in range(2)]
        damaged = answer[: cuts[0][1]] + answer[slice(*cuts[1])]
        assert any(parts_of(tokenizer, damaged, tools=TOOLS))


@pytest.mark.parametrize(
    "answer",
    [
        '<tool_call>\n{"name": "get", "arguments": {]}\n</tool_call>',
        'So <tool_call>\n{"name": "get", "argum',
        '<tool_call>{"name": "get", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "get", "arguments": {"a": "\\ud800"}}</tool_call>',
        "<tool_call>[1]</tool_call>" * 40,
        "  a <think>b</think> <tool_ \n",
    ],
)
def test_markup_that_does_not_parse_is_content(answer):
    assert parts_of(HERMES, answer, tools=TOOLS) == (answer, None, [])


def test_a_bad_call_does_not_spoil_the_next():
    bad = "<tool_call>oops</tool_call>"
    answer = bad + answer_of(HERMES, calls=CALLS[1:2])
    assert parts_of(HERMES, answer, tools=TOOLS) == (bad, None, CALLS[1:2])


def test_a_call_that_is_cut_short_between_arguments_is_no_call():
    tokenizer = ByteTokenizer(*TEMPLATES["qwen-coder"])
    answer = answer_of(tokenizer, calls=CALLS[2:]).partition("<parameter=days>")[0]
    assert parts_of(tokenizer, answer, tools=TOOLS) == (answer, None, [])


def test_llamas_json_is_a_call_only_if_it_looks_like_one():
    tokenizer = ByteTokenizer(*TEMPLATES["llama-3"])
    call, other = '{"name": "get", "parameters": {}}', '{"name": "Ann", "age": 3}'
    assert parts_of(tokenizer, f"<|python_tag|>{call}; {call}", tools=TOOLS)[2] == [CALLS[1]] * 2
    for text in (other, '{"name": "Ann"}', '{"name": "Ann", "parameters": {"age": 3}}'):
        assert parts_of(tokenizer, text, tools=TOOLS) == (text, None, [])
    assert parts_of(tokenizer, f"Like {call}", tools=TOOLS) == (f"Like {call}", None, [])


def test_calls_are_text_without_tools_and_inside_reasoning():
    call = answer_of(HERMES, calls=CALLS[1:2]).strip()
    assert parts_of(HERMES, call) == (call, None, [])
    assert parts_of(HERMES, call, tools=TOOLS, tool_choice="none") == (call, None, [])
    assert parts_of(HERMES, f"<think>{call}</think>No", tools=TOOLS) == ("No", call, [])


def test_reasoning_that_the_prompt_opens():
    tokenizer = ByteTokenizer(TEMPLATES["hermes"][0] + "<think>{{ '\\n' }}")
    assert parts_of(tokenizer, "Hm\n</think>\n\nSun") == ("Sun", "Hm", [])
    assert parts_of(tokenizer, "Hm</think>Sun", one_of=["Sun"]) == ("Sun", "Hm", [])
    begun = [*ASK, {"role": "assistant", "content": "<think>So"}]
    parts = parts_of(HERMES, " hm</think>Sun", begun, continue_final_message=True)
    assert parts == ("Sun", " hm", [])
    assert parts_of(HERMES, "Sun", [{"role": "user", "content": "<think>"}]) == ("Sun", None, [])


def test_text_stays_whole_and_a_stop_string_cuts_every_part():
    tokenizer = ByteTokenizer(*TEMPLATES["mistral-args"])
    llm = scripted_model(tokenizer, "[THINK]H.m[/THINK]Sun.. [TOOL_CALLS]get[ARGS]{}")
    (result,) = llm.chat(ASK, tools=TOOLS, stop="..")
    assert (result.text, result.reasoning, result.content) == ("H.mSun", "H.m", "Sun")
    assert (result.tool_calls, result.stop_reason) == ([], "..")


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_constraint_starts_after_the_reasoning(family):
    tokenizer = ByteTokenizer(*TEMPLATES[family])
    for reasoning in ("Hm {", None):
        answer = answer_of(tokenizer, "[1]", reasoning)
        assert parts_of(tokenizer, answer, json_schema={"type": "array"}) == ("[1]", reasoning, [])
    with pytest.raises(LookupError):
        parts_of(tokenizer, answer_of(tokenizer, "Sun", "Hm"), json_schema={"type": "array"})


def wander(tokenizer, request, rng):
    """Any allowed token, with a taste for those that close things."""
    constraint, token_ids, text = request.constraint.start(), [], ""
    while not constraint.is_complete:
        mask = int.from_bytes(constraint.mask(), "little")
        allowed = [i for i in range(tokenizer.vocab_size) if mask >> i & 1]
        if tokenizer.eos_id in allowed and rng.random() < 0.5:
            break
        is_free = len(allowed) > 150 and ord("\n") in allowed  # until a marker that is text
        closing = '"'
        if is_free:
            opened = max(("<think>", "<parameter=", "<arg_value>"), key=text.rfind)
            closing = f"</{opened[1:-1]}>"
        special = [i for i in allowed if i > 256]
        chosen = [rng.choice([i for i in allowed if i != tokenizer.eos_id])]
        if len(allowed) > 150 and rng.random() < 0.4 and text[-1] != "\ufffd":
            chosen = special[:1] or tokenizer.encode(closing)
        for token_id in chosen:
            constraint.accept(token_id)
        token_ids += chosen
        text = tokenizer.decode(token_ids)
    return text


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [*(name for name in TEMPLATES if name != "typed-tags"), "unknown"]
)
@pytest.mark.parametrize("choice", ["required", "get_weather"])
def test_whatever_the_grammar_allows_is_a_valid_call(family, choice):
    tokenizer = ByteTokenizer(*TEMPLATES.get(family, ("{{ messages[0].content }}", [])))
    frontend, rng = scripted_model(tokenizer, "").frontend, random.Random(1)
    for _ in range(2):
        request = frontend.chat(ASK, LONG, tools=TOOLS, tool_choice=choice).request
        llm = scripted_model(tokenizer, wander(tokenizer, request, rng))
        (result,) = llm.chat(ASK, LONG, tools=TOOLS, tool_choice=choice)
        assert result.tool_calls
        assert result.content == ""
        if choice != "required":
            assert [call.name for call in result.tool_calls] == [choice]
        for call in result.tool_calls:
            schema = {"get_weather": WEATHER, "get": {"maxProperties": 0}}[call.name]
            jsonschema.validate(call.arguments, schema)


@pytest.mark.parametrize("family", [name for name in TEMPLATES if name not in ("gpt-oss", "glm")])
def test_strict_tools_allow_text_and_valid_calls_alone(family):
    tokenizer = ByteTokenizer(*TEMPLATES[family])
    for message in [("Sun", None, []), ("Sun", "<tool_call> {", []), ("", "Hm", CALLS[2:])]:
        assert parts_of(tokenizer, answer_of(tokenizer, *message), tools=STRICT) == message
    wrong = answer_of(tokenizer, calls=[ToolCall("get_weather", {"city": "Rome", "days": 10})])
    assert parts_of(tokenizer, wrong, tools=TOOLS, parallel_tool_calls=False)[2]
    with pytest.raises(LookupError):
        parts_of(tokenizer, wrong, tools=STRICT)
    with pytest.raises(LookupError):
        two = answer_of(tokenizer, calls=CALLS[1:])
        parts_of(tokenizer, two, tools=TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_required_call_may_be_what_the_template_renders(family):
    tokenizer = ByteTokenizer(*TEMPLATES[family])
    call = ToolCall("get_weather", {"city": "7 b", "days": 3, "near": [True], "code": "12"})
    if family == "marked-strings":
        call = ToolCall(call.name, dict(sorted(call.arguments.items())))
    calls = [call] if family in ONE_CALL_A_TURN else [call, CALLS[1]]
    for reasoning in ("Hm", None):
        answer = answer_of(tokenizer, "", reasoning, calls)
        parts = parts_of(tokenizer, answer, tools=TOOLS, tool_choice="required")
        assert parts == ("", reasoning, calls)


def test_each_call_of_a_list_is_streamed_once():
    tokenizer, calls = ByteTokenizer(*TEMPLATES["nemotron-2"]), [CALLS[1], *CALLS]
    llm = scripted_model(tokenizer, answer_of(tokenizer, calls=calls))
    pieces = [piece for delta in llm.stream(ASK, LONG, tools=TOOLS) for piece in delta.call_pieces]
    assert [(p.index, p.name) for p in pieces if p.is_last] == [*enumerate(c.name for c in calls)]


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_long_argument_streams_as_it_is_written(family):
    tokenizer, text = ByteTokenizer(*TEMPLATES[family]), 'A "line", é 12\n' * 20 + "."
    answer = answer_of(tokenizer, calls=[ToolCall("get_weather", {"days": 1, "city": text})])
    deltas = list(scripted_model(tokenizer, answer).stream(ASK, LONG, tools=TOOLS))
    pieces = [piece.text for delta in deltas for piece in delta.call_pieces]
    assert json.loads("".join(pieces)) == {"days": 1, "city": text}
    assert max(map(len, pieces)) < 50


@pytest.mark.parametrize(
    ("schema", "written", "unfit"),
    [
        ({"type": "string", "minLength": 3}, '"exact phrase"', "ab"),
        ({"type": "string", "maxLength": 99_999}, "    '<a></p>'  # code", "a</parameter>b"),
        ({"type": "string", "maxLength": 2}, "10", "100"),
        ({"$ref": "#/$defs/size"}, "10", "11"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "10", None),
        ({"type": ["string", "integer"]}, "1.5", None),
        ({"enum": ["a.b", None]}, "a.b", "a-b"),
        ({"type": "string", "pattern": r"^/\d"}, "/1 a", "a/1"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "string", "format": "uri"}, "https://a.b/c?d=1#e", "a b"),
        ({"type": "string", "format": "email"}, "a.b@c.de", "a@"),
        ({"type": "string", "format": "path"}, "[1]", None),
    ],
)
def test_a_string_in_tags_stands_bare_and_comes_back_as_written(schema, written, unfit):
    tokenizer = ByteTokenizer(*TEMPLATES["qwen-coder"])
    size = {"type": "string", "enum": ["10", "12"]}
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}, "$defs": {"size": size}}}]

    def calls(value, choice):
        answer = answer_of(tokenizer, calls=[ToolCall("f", {"x": value})])
        return parts_of(tokenizer, answer, tools=tools, tool_choice=choice)[2]

    assert calls(written, "auto") == calls(written, "f") == [ToolCall("f", {"x": written})]
    if unfit:
        with pytest.raises(LookupError):
            calls(unfit, "f")


def test_a_constraint_leaves_the_analysis_channel_open():
    template, special = TEMPLATES["gpt-oss"]
    tokenizer = ByteTokenizer(template + "<|end|><|start|>assistant", special)
    answer = answer_of(ByteTokenizer(template, special), "7", "Hm")
    assert parts_of(tokenizer, answer, json_schema={"type": "integer"}) == ("7", "Hm", [])


def test_markers_of_reasoning_are_read_off_the_template():
    tokenizer = ByteTokenizer(TEMPLATES["hermes"][0].replace("think>", "x:think>"))
    assert parts_of(tokenizer, "<x:think>Hm</x:think>Sun") == ("Sun", "Hm", [])


def test_markup_that_does_not_parse_back_is_unknown():
    template = TEMPLATES["hermes"][0].replace("f.arguments | tojson", "f.arguments | length")
    with pytest.raises(OptionError, match="cannot be read off"):
        scripted_model(ByteTokenizer(template), "").chat(ASK, tools=STRICT)


def test_a_template_that_only_asks_for_calls_is_taken_at_its_word():
    asks = '<tool_call> {"name": <name>, "arguments": <object>} </tool_call>'
    tokenizer = ByteTokenizer("{{ tools }}" + asks + "{{ messages[-1].content }}")
    assert parts_of(tokenizer, answer_of(HERMES, calls=CALLS), tools=TOOLS)[2] == CALLS


def test_a_schema_beside_tools_allows_either():
    keywords = {"tools": TOOLS, "json_schema": {"type": "integer"}}
    assert parts_of(HERMES, "12", **keywords) == ("12", None, [])
    assert parts_of(HERMES, answer_of(HERMES, calls=CALLS[1:]).strip(), **keywords)[2] == CALLS[1:]


def test_kimi_reads_a_calls_name_from_its_id():
    template, special = TEMPLATES["kimi-by-id"]
    tokenizer = ByteTokenizer(template.replace(":{%", ":{{ m.tool_call_id }}{%", 1), special)
    call = {"role": "assistant", "tool_calls": [{"id": "x", "function": vars(CALLS[1])}]}
    reply = {"role": "tool", "tool_call_id": "x", "content": ""}
    (result,) = scripted_model(tokenizer, "").chat([call, reply] * 2, tools=TOOLS)
    ids = re.findall(r"functions\.get:\d", tokenizer.decode(result.prompt_token_ids))
    assert ids == ["functions.get:0"] * 2 + ["functions.get:1"] * 2


def test_a_template_that_writes_calls_but_lists_no_tools_is_warned_of(caplog):
    template, special = TEMPLATES["deepseek-3"]
    tokenizer = ByteTokenizer(template.replace("{{ tools | tojson }}", ""), special)
    assert parts_of(tokenizer, answer_of(tokenizer, calls=CALLS), tools=TOOLS)[2] == CALLS
    assert caplog.text.count("describe them in a system message") == 1


def test_a_choice_goes_back_into_the_conversation():
    answer = answer_of(HERMES, "Wait.", "Hm", CALLS)
    (result,) = scripted_model(HERMES, answer).chat(ASK, LONG, tools=TOOLS)
    assert answer in render_chat(HERMES, [*ASK, result.choices[0].to_message()])
    assert result.to_json()["tool_calls"][1] == {"name": "get", "arguments": {}}


@pytest.mark.parametrize(
    ("template", "keywords", "words"),
    [
        ("{{ messages }}", {"tools": TOOLS}, "takes no tools"),
        ("{{ tools }}", {"tools": STRICT}, "strict"),
        ("{{ tools }}", {"tools": TOOLS, "tool_choice": "get_wether"}, "mean 'get_weather'"),
        ("{{ tools }}", {"tool_choice": "required"}, "no tools"),
        ("{{ tools }}", {"tools": [{"type": "web_search"}]}, "a function with a name"),
        ("{{ tools }}", {"tools": TOOLS * 2}, "two functions"),
        (
            TEMPLATES["glm"][0],
            {"tools": [{"name": "f", "strict": True, "parameters": {"minProperties": 1}}]},
            "minProperties",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(template, keywords, words):
    with pytest.raises(OptionError, match=words):
        scripted_model(ByteTokenizer(template), "").chat(ASK, **keywords)


_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_DECLARED = [
    (
        {"open_pattern": r"<call:(?P<name>\w+)", "content": "json", "transform": _NAMED}
        | {"content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        '<call:get_weather{city:«a, b: "c"»,days:2}</call><call:get{}</call>',
    ),
    (
        {"open_pattern": r"<call (?P<name>\w+)>", "content": "xml-inline", "transform": _NAMED}
        | {"content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\1>"}},
        "<call get_weather><city>12</city><days>2</days></call>",
    ),
    (
        {"open_pattern": r"<call (?P<name>\w+)>", "content": "kv-lines", "transform": _NAMED},
        "<call get_weather>\ncity: a:b\ndays: 2\n</call>",
    ),
    (
        {"open": ["<call>", "<calls>"], "content": "python-call-list", "transform_each": True}
        | {"repeats": False}
        | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
        "<calls>[get_weather(city='a', near=[true, False]), get()]</call>",
    ),
]


@pytest.mark.parametrize(("calls", "markup"), _DECLARED)
def test_a_response_template_is_read_as_transformers_reads_it(calls, markup):
    tokenizer = ByteTokenizer("{{ tools }}<turn>bot<mind>", ["<mind>", "</mind>", "</call>"])
    tokenizer.response_template = {
        "start_anchor": "<turn>bot",
        "fields": {
            "thinking": {"open": "<mind>", "close": "</mind>"},
            "tool_calls": {"close": "</call>", "repeats": True, **calls},
            "content": {"close": "<end>"},
        },
    }
    answer = f"Hm </mind>\nWait. {markup}"
    theirs = parse_response(
        answer + "<end>", tokenizer.response_template, prefix="<turn>bot<mind>", tools=TOOLS
    )
    expected = [ToolCall(**call["function"]) for call in theirs["tool_calls"]]
    assert expected
    parts = parts_of(tokenizer, answer, tools=TOOLS)
    assert parts == (theirs["content"], theirs["thinking"], expected)


def test_arguments_stream_under_a_response_template_too():
    tokenizer = ByteTokenizer(*TEMPLATES["hermes"])
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": {"tool_calls": calls}}
    llm = scripted_model(tokenizer, answer_of(HERMES, calls=CALLS[2:]))
    pieces = [p.text for delta in llm.stream(ASK, LONG, tools=TOOLS) for p in delta.call_pieces]
    assert len(pieces) > 2
    assert json.loads("".join(pieces)) == CALLS[2].arguments


def test_a_broken_response_template_is_named_and_chats_go_on(caplog):
    tokenizer = ByteTokenizer(*TEMPLATES["hermes"])
    tokenizer.response_template = {"version": 2}
    assert parts_of(tokenizer, answer_of(HERMES, calls=CALLS), tools=TOOLS)[2] == CALLS
    assert "version 2" in caplog.text
