"""Tools, reasoning and structured answers, through the real clients of each protocol."""

import json
from itertools import pairwise

import anthropic
import openai
import pytest
import tokenizers
import torch
import transformers
from openai.types.responses import Response
from pydantic import BaseModel

from megarun.protocols.replies import Served
from megarun.protocols.responses import ResponsesReply, ResponsesRequest
from megarun.server.app import Server
from megarun.server.settings import Login, ServerSettings
from megarun.text.loader import load_tokenizer
from support.markup import TEMPLATES, ByteTokenizer, scripted_model
from support.scripted import table_model
from support.serving import Client

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\nCall one as <tool_call>\n"
    '{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>{% endif %}'
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if messages[-1].role == 'tool' or enable_thinking is false %}<|tell|>"
    "{% elif tools %}<|call|>{% else %}<|muse|>{% endif %}{% endif %}"
)
# The model knows only its last token, so the prompt's last one chooses the answer.
SCRIPTS = [
    [
        "<|call|>",
        "<tool_call>",
        '\n{"name": "Weather", ',
        '"arguments": {"city": ',
        '"Zürich"}}\n',
        "</tool_call>",
    ],
    ["<|tell|>", "It is", " sunny", " there."],
    ["<|muse|>", "<think>", "Let me", " see.", "</think>", '{"city"', ':"Oslo"}'],
]
THOUGHT, ANSWER, REPORT = "Let me see.", '{"city":"Oslo"}', "It is sunny there."
QUESTION = [{"role": "user", "content": "Weather?"}]
KEY = "sesame"
STRICT = {"max_retries": 0, "_strict_response_validation": True}


class Weather(BaseModel):
    """Looks it up."""

    city: str


FUNCTION = {"name": "Weather", "parameters": Weather.model_json_schema()}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "Weather", "arguments": {"city": "Zürich"}}}
AFTER_THE_CALL = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "sun"},
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """transformers' tokenizer, in which each piece of a script is one token, and its folder."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [piece for script in SCRIPTS for piece in script]
    marks = [piece for piece in pieces if piece.startswith("<")]
    spelled = {p: p if p in marks else byte_level.pre_tokenize_str(p)[0][0] for p in pieces}
    words = [*sorted(byte_level.alphabet()), *(spelled[p] for p in pieces if p not in marks)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>", *(m for m in marks if "|" in m)])
    backend.add_tokens([mark for mark in marks if "|" not in mark])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("scripted"))
    return tokenizer, folder, {piece: backend.token_to_id(spelled[piece]) for piece in pieces}


@pytest.fixture(scope="module")
def scripted(written):
    tokenizer, folder, ids = written
    table = torch.zeros(len(tokenizer), len(tokenizer))
    table[:, tokenizer.eos_token_id] = 50
    # For where a grammar has led the model off its script.
    table[:, tokenizer.convert_tokens_to_ids('"')] = 30
    table[:, tokenizer.convert_tokens_to_ids("}")] = 40
    table[:, tokenizer.convert_tokens_to_ids(["<tool_call>", "{"])] = 20
    for script in SCRIPTS:
        for piece, following in pairwise(script):
            table[ids[piece], ids[following]] = 100
    with table_model(table, load_tokenizer(str(folder)), max_length=1024) as llm:
        yield llm


@pytest.fixture(scope="module")
def url(scripted):
    with Server(scripted, ServerSettings(port=0, name="m", login=Login(KEY))) as server:
        yield server.url


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, **STRICT) as session:
        yield session


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, **STRICT) as session:
        yield session


@pytest.fixture(scope="module")
def count_tokens(written):
    def count(messages, tools=None):
        text = written[0].apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        return len(written[0].encode(text))

    return count


@pytest.mark.parametrize("is_streamed", [False, True])
def test_openai_tool_loop(gpt, count_tokens, is_streamed):
    def ask(messages):
        fields = {"model": "m", "messages": messages, "tools": TOOLS}
        if not is_streamed:
            return gpt.chat.completions.create(**fields)
        with gpt.chat.completions.stream(
            **fields, stream_options={"include_usage": True}
        ) as stream:
            return stream.get_final_completion()

    (choice,) = ask(QUESTION).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert json.loads(call.function.arguments) == {"city": "Zürich"} and not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    reply = ask([*QUESTION, choice.message, result])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (REPORT, "stop")
    assert reply.usage.prompt_tokens == count_tokens(AFTER_THE_CALL, TOOLS)
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "Weather"}}]
)
def test_a_call_that_is_required_is_made(gpt, choice):
    # Off its script the model writes at random, and a free string might never end.
    cities = {"properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": FUNCTION | {"parameters": cities}}]
    reply = gpt.chat.completions.create(
        model="m", messages=AFTER_THE_CALL, tools=tools, tool_choice=choice, seed=1
    )
    Weather.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)


def test_openai_structured_answer(gpt):
    reply = gpt.chat.completions.parse(
        model="m", messages=QUESTION, response_format=Weather, seed=1
    )
    message = reply.choices[0].message
    assert isinstance(message.parsed, Weather) and message.reasoning == THOUGHT
    reply = gpt.chat.completions.create(
        model="m", messages=AFTER_THE_CALL, response_format={"type": "json_object"}, seed=1
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_reasoning_is_split_unless_the_server_is_told_not_to(gpt, start_server, scripted):
    def parts(**fields):
        fields = {"model": "m", "messages": QUESTION, "extra_body": fields}
        message = gpt.chat.completions.create(**fields).choices[0].message
        deltas = [c.choices[0].delta for c in gpt.chat.completions.create(**fields, stream=True)]
        assert "".join(delta.content for delta in deltas) == message.content
        reasoning = getattr(message, "reasoning", "")
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
        return reasoning, message.content

    assert (
        parts()
        == parts(include_reasoning=True)
        == parts(reasoning_effort="high")
        == (THOUGHT, ANSWER)
    )
    assert parts(include_reasoning=False) == ("", ANSWER)
    assert parts(reasoning_effort="none") == ("", REPORT)
    _, client = start_server(scripted, split_reasoning=False)
    (choice,) = client.ask("/v1/chat/completions", messages=QUESTION)["choices"]
    assert choice["message"]["content"] == f"<think>{THOUGHT}</think>{ANSWER}"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_responses_tool_loop(gpt, count_tokens, is_streamed):
    def ask(items):
        fields = {"model": "m", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not is_streamed:
            return gpt.responses.create(**fields)
        with gpt.responses.stream(**fields) as stream:
            return stream.get_final_response()

    (call,) = ask("Weather?").output
    assert (call.name, json.loads(call.arguments)) == ("Weather", {"city": "Zürich"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sun"}
    reply = ask([*QUESTION, call, result])
    assert (reply.output_text, reply.status) == (REPORT, "completed")
    assert reply.usage.input_tokens == count_tokens(AFTER_THE_CALL, TOOLS)


def test_responses_reasoning_structure_and_refusals(gpt):
    with gpt.responses.stream(model="m", input="Weather?", text_format=Weather) as stream:
        events = list(stream)
        reply = stream.get_final_response()
    assert isinstance(reply.output_parsed, Weather) and reply.output[0].content[0].text == THOUGHT
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == reply.output_text
    cut = gpt.responses.create(model="m", input="Weather?", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for field in ({"previous_response_id": "a"}, {"tools": [{"type": "file_search"}]}):
        with pytest.raises(openai.BadRequestError, match=next(iter(field))):
            gpt.responses.create(model="m", input="a", **field)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_anthropic_tool_loop(claude, count_tokens, is_streamed):
    tools = [{"name": "Weather", "input_schema": FUNCTION["parameters"]}]

    def ask(messages):
        fields = {"model": "m", "max_tokens": 100, "messages": messages, "tools": tools}
        if not is_streamed:
            return claude.messages.create(**fields)
        with claude.messages.stream(**fields) as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "Weather", {"city": "Zürich"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sun"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    reply = ask(QUESTION + turns)
    assert ([block.text for block in reply.content], reply.stop_reason) == ([REPORT], "end_turn")
    expected = count_tokens(AFTER_THE_CALL, TOOLS)
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == expected
    counted = claude.messages.count_tokens(model="m", messages=QUESTION + turns, tools=tools)
    assert (counted.input_tokens, reply.usage.output_tokens) == (expected, 4)


def test_anthropic_thinking_structure_stops_and_errors(claude, url):
    fields = {"model": "m", "max_tokens": 100, "messages": QUESTION}
    reply = claude.messages.parse(**fields, output_format=Weather)
    assert isinstance(reply.parsed_output, Weather) and reply.content[0].thinking == THOUGHT
    reply = claude.messages.create(**fields, thinking={"type": "disabled"}, stop_sequences=["sun"])
    assert (reply.content[0].text, reply.stop_sequence) == ("It is ", "sun")
    assert claude.messages.create(**fields | {"max_tokens": 1}).stop_reason == "max_tokens"
    begun = [*QUESTION, {"role": "assistant", "content": "<|tell|>"}]
    assert claude.messages.create(**fields | {"messages": begun}).content[0].text == REPORT
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 1023"):
        claude.messages.create(**fields, system="a" * 2000)
    with pytest.raises(anthropic.BadRequestError, match="image"):
        claude.messages.create(
            **fields | {"messages": [{"role": "user", "content": [{"type": "image"}]}]}
        )
    with Client(url) as stranger:
        reply = stranger.post("/v1/messages", json=fields, headers={"x-api-key": "wrong"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (401, "authentication_error")


def test_arguments_arrive_in_pieces(gpt, claude):
    chunks = gpt.chat.completions.create(model="m", messages=QUESTION, tools=TOOLS, stream=True)
    first, *rest = [call for c in chunks for call in c.choices[0].delta.tool_calls or ()]
    assert (first.function.name, [call.id for call in rest]) == ("Weather", [None])
    assert first.function.arguments + rest[0].function.arguments == '{"city": "Zürich"}'

    tools = [{"name": "Weather", "input_schema": FUNCTION["parameters"]}]
    fields = {"model": "m", "max_tokens": 9, "messages": QUESTION, "tools": tools}
    events = claude.messages.create(**fields, stream=True)
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert pieces == [first.function.arguments, rest[0].function.arguments]


def test_a_streamed_call_that_is_cut_short_is_incomplete():
    answer = '<tool_call>{"name": "Weather", "arguments": {"city": "Zür'
    llm = scripted_model(ByteTokenizer(*TEMPLATES["hermes"]), answer)
    body = {"input": "Hi", "tools": [{"type": "function", **FUNCTION}], "stream": True}
    reply = ResponsesReply(Served(llm, "m"), ResponsesRequest.parse(body))
    for delta in llm.driver.stream(reply.tasks[0]):
        reply.events(0, delta)
    call, text = Response.model_validate(reply.last_events()[0].data["response"]).output
    assert (call.status, call.arguments) == ("incomplete", '{"city": "Zür')
    assert text.content[0].text == answer


def test_hints_and_hosted_tools_are_no_error(gpt, claude):
    inside = {"type": "namespace", "name": "sky", "description": "Up"}
    tools = [{"type": "web_search"}, inside | {"tools": [{"type": "function", **FUNCTION}]}]
    hints = {"text": {"verbosity": "low"}, "prompt_cache_options": {"ttl": "30m"}}
    (call,) = gpt.responses.create(model="m", input="Weather?", tools=tools, **hints).output
    assert (call.namespace, call.name) == ("sky", "Weather")
    for field in ({"tool_choice": {"type": "web_search"}}, {"reasoning": {"max_tokens": 1}}):
        with pytest.raises(openai.BadRequestError, match=next(iter(field))):
            gpt.responses.create(model="m", input="a", tools=tools, **field)

    def count(*texts):
        system = [{"type": "text", "text": text} for text in texts]
        return claude.messages.count_tokens(model="m", messages=QUESTION, system=system)

    assert count("x-anthropic-billing-header: cch=1a2b3;", "Code.") == count("Code.")


@pytest.mark.parametrize(("text", "kind"), [("+a\n+é\n", "custom_tool_call"), ("+a", "message")])
def test_a_custom_tools_input_fits_its_grammar(text, kind):
    tokenizer = ByteTokenizer(*TEMPLATES["hermes"])
    answer = f"<tool_call>{json.dumps({'name': 'patch', 'arguments': {'input': text}})}</tool_call>"
    definition = 'start: line+\nline: "+" /(.*)/ LF\n%import common.LF'
    grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "patch", "format": grammar}]}
    llm = scripted_model(tokenizer, answer)
    reply = ResponsesReply(Served(llm, "m"), ResponsesRequest.parse(body))
    list(llm.driver.run(reply.tasks))
    (item,) = Response.model_validate(reply.whole()).output
    assert (item.type, getattr(item, "input", text)) == (kind, text)


@pytest.mark.slow
@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(url, use_responses_api):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        base_url=f"{url}/v1", api_key=KEY, model="m", use_responses_api=use_responses_api
    )

    def ask(messages):
        first, *rest = model.bind_tools([Weather]).stream(messages)
        return sum(rest, first)

    turn = ask(QUESTION)
    (call,) = turn.tool_calls
    assert (call["name"], call["args"]) == ("Weather", {"city": "Zürich"})
    assert ask([*QUESTION, turn, ToolMessage("sun", tool_call_id=call["id"])]).text == REPORT
    for method in ("json_schema", "function_calling"):
        answer = model.with_structured_output(Weather, method=method).invoke(QUESTION)
        assert isinstance(answer, Weather)
    with pytest.raises(ContextOverflowError):
        model.invoke("a" * 2000)
