"""vLLM's request fields and flags, and Triton's `text_input`."""

import json
import re

import pytest
from pytest import approx

from megarun.cli.serve import from_vllm
from megarun.errors import OptionError
from megarun.protocols.openai_replies import start_reply
from megarun.protocols.replies import Served
from support.serving import CONTEXT, NAME, PROMPT, QUESTION, TRITON_GENERATE, events

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": PROMPT}]
GREEDY = {"temperature": 0, "max_tokens": 8}
DEFAULTS = {
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "ignore_eos", "echo"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], True),
    **dict.fromkeys(["stop", "stop_token_ids", "bad_words"], ()),
    **dict.fromkeys(["min_tokens", "priority", "min_p", "routed_experts_prompt_start"], 0),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs", "allowed_token_ids"]),
    **dict.fromkeys(["guided_json", "structured_outputs", "cache_salt", "kv_transfer_params"]),
    **dict.fromkeys(
        ["return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"], False
    ),
    "top_k": -1,
    "length_penalty": 1.0,
    "guided_decoding_backend": "auto",
    "vllm_xargs": {},
}


def complete(client, **fields):
    return client.ask(COMPLETIONS, **{"prompt": PROMPT} | GREEDY | fields)["choices"][0]


def test_fields_at_their_defaults_change_nothing(client, reference):
    choice = complete(client, **DEFAULTS, add_special_tokens=True)
    assert choice["text"] == reference.text(PROMPT, 8)
    own = {"add_generation_prompt": True, "continue_final_message": False, "documents": None}
    own |= {"add_special_tokens": False, "include_reasoning": True, "tool_choice": "none"}
    reply = client.ask(CHAT, messages=MESSAGES, request_id="7", **GREEDY, **DEFAULTS, **own)
    expected = reference.text(reference.chat_ids(MESSAGES), 8)
    assert (reply["id"], reply["choices"][0]["message"]["content"]) == ("chatcmpl-7", expected)


def test_fields_that_shape_the_text(client, reference):
    text = reference.text(PROMPT, 8)
    stop = next(character for character in text if character.isalpha())
    choice = complete(client, stop=stop, include_stop_str_in_output=True)
    assert (choice["text"], choice["stop_reason"]) == (text[: text.index(stop) + 1], stop)
    fields = {"prompt": QUESTION, "max_tokens": 1, "ignore_eos": True}
    assert complete(client, **fields)["text"] == ""
    shown = complete(client, **fields, skip_special_tokens=False)["text"]
    assert shown == reference.tokenizer.eos_token
    both = {"skip_special_tokens": True, "keep_special_tokens": True}
    assert "`keep_special_tokens` and `skip_" in client.refusal(COMPLETIONS, prompt="a", **both)


def test_fields_that_shape_the_prompt(client, reference):
    ids = reference.encode(PROMPT)
    choice = complete(client, truncate_prompt_tokens=3, return_token_ids=True)
    assert choice["prompt_token_ids"] == ids[-3:]
    assert choice["token_ids"] == reference.generate(ids[-3:], 8)
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    fields = {"messages": begun, "continue_final_message": True}
    expected = reference.chat_ids(begun, add_generation_prompt=False, continue_final_message=True)
    reply = client.ask(CHAT, **fields, **GREEDY, return_token_ids=True, echo=True)
    assert reply["prompt_token_ids"] == client.ask("/tokenize", **fields)["tokens"] == expected
    assert reply["choices"][0]["message"]["content"] == "It is" + reference.text(expected, 8)


def test_prompt_logprobs_and_tokens_as_ids(client, reference):
    ids = reference.encode(PROMPT)
    choice = complete(client, prompt_logprobs=2, logprobs=1, return_tokens_as_token_ids=True)
    first, *rest = choice["prompt_logprobs"]
    assert first is None
    for token_id, entries, row in zip(ids[1:], rest, reference.table(ids)[:-1], strict=True):
        best = row.topk(2).indices.tolist()
        expected = {str(each): row[each].item() for each in [token_id, *best]}
        assert {key: entry["logprob"] for key, entry in entries.items()} == approx(
            expected, abs=1e-4
        )
        assert [entries[str(each)]["rank"] for each in best] == [1, 2]
    names = [f"token_id:{token_id}" for token_id in reference.generate(ids, 8)]
    assert choice["logprobs"]["tokens"] == names
    assert [list(top) for top in choice["logprobs"]["top_logprobs"]] == [[name] for name in names]
    reply = client.ask(CHAT, messages=MESSAGES, prompt_logprobs=0, **GREEDY)
    assert len(reply["prompt_logprobs"]) == len(reference.chat_ids(MESSAGES))
    assert "stream" in client.refusal(COMPLETIONS, prompt="a", prompt_logprobs=0, stream=True)


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("regex", "[ab]{3}", "[ab]{3}"),
        ("choice", ["yes", "no"], "yes|no"),
        ("json", {"enum": [17]}, "17"),
        ("grammar", 'root ::= "x" | "y"', "x|y"),
    ],
)
def test_both_spellings_of_a_constraint(client, name, value, pattern):
    for field in ({f"guided_{name}": value}, {"structured_outputs": {name: value}}):
        choice = complete(client, **field)
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_a_beam_search(client, reference):
    choice = complete(client, use_beam_search=True, n=3, max_tokens=5)
    assert choice["token_ids"] == reference.generate(PROMPT, 5, num_beams=3)


def test_an_overflow_has_the_code_and_words_that_clients_look_for(client):
    error = client.post(COMPLETIONS, json={"prompt": [5] * 100, "max_tokens": 4000}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    words = f"context length is {CONTEXT} tokens. However, you requested 4100 tokens (100 in"
    assert words in error["message"]
    messages = [{"role": "user", "content": "a b " * CONTEXT}]
    error = client.post(CHAT, json={"messages": messages}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert client.ask("/tokenize", messages=messages)["count"] > CONTEXT


def test_cached_tokens_and_their_salt(client):
    def count(salt):
        reply = client.ask(COMPLETIONS, prompt=list(range(70)), max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [count("a"), count("a"), count("b")] == [0, 64, 0]


def test_a_line_of_a_batch_file_needs_no_server(llm, reference):
    reply = start_reply(Served(llm, "m"), CHAT, {"messages": MESSAGES, **GREEDY})
    list(llm.driver.run(reply.tasks))
    expected = reference.text(reference.chat_ids(MESSAGES), 8)
    assert reply.whole()["choices"][0]["message"]["content"] == expected


def test_tritons_text_input(client, reference):
    text, stream = reference.text(PROMPT, 8), TRITON_GENERATE + "_stream"
    reply = client.ask(TRITON_GENERATE, text_input=PROMPT, parameters={"stream": False, **GREEDY})
    assert (reply["model_name"], reply["text_output"]) == (NAME, PROMPT + text)
    for fields in (
        {"sampling_parameters": json.dumps(GREEDY)},
        {"bad_words": "", "stop_words": "", "pad_id": 2, "top_k": 1, "max_tokens": 8},
    ):
        fields["text_input"] = PROMPT
        reply = client.ask(TRITON_GENERATE, **fields, exclude_input_in_output=True)
        pieces = [event["text_output"] for event in events(client.post(stream, json=fields))]
        assert reply["text_output"] == "".join(pieces) == text and len(pieces) > 1
    (event,) = events(client.post(stream, json={"prompts": PROMPT, "max_length": 8}))
    assert event["sentences"] == text
    assert "temprature" in client.refusal(stream, text_input="a", parameters={"temprature": 0})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("m -tp 2 --max_num_seqs=8 --port 1", "m --tp 2 --max-batch-size=8 --port 1"),
        ("--model m --max-model-len 32K --dtype half", "m --max-length=32768 --dtype=float16"),
        ("m --enable-auto-tool-choice --tool-call-parser hermes --seed 0", "m"),
        (
            "m --reasoning-parser qwen3 --generation-config auto",
            "m --split-reasoning --model-defaults",
        ),
        ("--enable-lora --lora-modules a=x b=y m", "--adapter=a=x --adapter=b=y m"),
        ("--name a_b -- --seed", "--name a_b -- --seed"),
    ],
)
def test_flags(theirs, ours):
    assert from_vllm(theirs.split()) == ours.split()


@pytest.mark.parametrize("flag", ["--seed 1", "--quantization awq", "--kv-cache-dtype fp8_e5m2"])
def test_a_flag_that_would_matter_is_refused_by_name(flag):
    with pytest.raises(OptionError, match=f"{flag} is not supported"):
        from_vllm(["m", *flag.split()])
