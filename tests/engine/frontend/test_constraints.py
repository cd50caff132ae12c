"""Constraints on random-weight models, judged by `jsonschema` and `re`."""

import json
import random
import re
from base64 import b64encode
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from megarun import OptionError, Options
from megarun.engine.codec import encode
from megarun.engine.launch.messages import CODEC
from megarun.text.loader import load_tokenizer
from megarun.text.tokenizer import NullTokenizer
from support.backends import make_ops
from support.fixtures import LLAMA2, LLAMA3, ROOT
from support.markup import ByteTokenizer, scripted_model
from support.models import LLAMA, random_checkpoint, run_on
from support.scripted import table_model, tokenizer_of

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -7, "exclusiveMaximum": 130},
    {"type": "integer", "minimum": 0, "maximum": 500, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
    {"type": "string", "minLength": 1, "maxLength": 3},
    {"type": ["string", "null"], "pattern": "^[a-c]{2}-[0-9]$"},
    {"enum": ["é", 'a"b', 3, None, [1]]},
    {"const": {"a": "\n"}},
    {"$ref": "#/$defs/small"},
]


def random_schema(rng, depth):
    kind = rng.choice(["leaf", "object", "array", "anyOf"]) if depth else "leaf"
    inner = [random_schema(rng, depth - 1) for _ in range(2 * (kind != "leaf"))]
    if kind == "object":
        keys = rng.sample(["a", "ab", "ü", "b c"], 2)
        properties = dict(zip(keys, inner, strict=True))
        own = {"properties": properties, "required": keys[: rng.randint(0, 2)]}
        return {"type": "object", "additionalProperties": False, **own}
    if kind == "array":
        own = rng.choice([{"prefixItems": inner[:1]}, {"minItems": rng.randint(0, 2)}])
        return {"type": "array", "items": inner[1], "maxItems": 2, **own}
    return {"anyOf": inner} if inner else rng.choice(LEAVES)


def model_with(tokenizer):
    config = replace(LLAMA, layers=LLAMA.layers[:1], vocab_size=tokenizer.vocab_size)
    return run_on(make_ops("cpu"), random_checkpoint(config, tokenizer))


@pytest.fixture(scope="module")
def llm():
    return model_with(tokenizer_of(LLAMA3))


def tiktoken_in(folder):
    tokens = [*(bytes([i]) for i in range(256)), b'{"', b"null", b'": ']
    ranks = [{"rank": i, "token_bytes": b64encode(t).decode()} for i, t in enumerate(tokens)]
    (folder / "vocab.json").write_text(json.dumps(ranks))
    return load_tokenizer(str(folder / "vocab.json"))


KINDS = {
    "byte-level": lambda _: tokenizer_of(LLAMA3),
    "llama-2": lambda _: tokenizer_of(LLAMA2),
    "gpt-2": lambda _: load_tokenizer(str(ROOT / "megatron-gpt2-precore-tp2pp2/tokenizer")),
    "sentencepiece": lambda _: load_tokenizer(
        str(ROOT / "nemo1-lightning-tp2/checkpoint/tokenizer.model")
    ),
    "tiktoken": tiktoken_in,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_finished_answer_fits_its_schema(kind, tmp_path):
    llm, rng = model_with(KINDS[kind](tmp_path)), random.Random(kind)
    definitions = {"$defs": {"small": {"type": "integer", "minimum": 1, "maximum": 3}}}
    schemas = [random_schema(rng, 2) | definitions for _ in range(30)]
    options = [
        Options(json_schema=each, seed=i, n=2, max_tokens=60) for i, each in enumerate(schemas)
    ]
    num_finished = 0
    for schema, result in zip(schemas, llm.generate([[1]] * 30, options), strict=True):
        for choice in result.choices:
            if choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.text), schema)
                num_finished += 1
            else:
                assert len(choice.token_ids) == 60
    assert num_finished > 40


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_fed: bool


def test_a_pydantic_class(llm):
    (result,) = llm.generate("A pet:", json_schema=Pet, seed=0, max_tokens=50)
    assert Pet.model_validate_json(result.text).kind in ("cat", "dog")
    assert (result.finish_reason, result.stop_reason) == ("stop", None)
    assert llm.generate("A pet:", json_schema=Pet, max_tokens=3)[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{2}/[é你] ?x?"}, r"\d{2}/[é你] ?x?"),
        ({"regex": "a{1,3}", "ignore_eos": True}, "aaa"),
        ({"one_of": ["yes", "yes sir", ' "n\\o" 🙂']}, r'yes|yes sir| "n\\o" 🙂'),
        ({"grammar": 'start: "(" N ("+" N)? ")"\nN: /[0-9]/'}, r"\(\d(\+\d)?\)"),
        ({"grammar": 'root ::= "a" [b-d] tail\ntail ::= "x" | "y"'}, "a[b-d][xy]"),
    ],
)
def test_patterns_choices_and_grammars(llm, options, pattern):
    (result,) = llm.generate("So", n=8, seed=1, max_tokens=30, **options)
    assert all(re.fullmatch(pattern, choice.text) for choice in result.choices)


def test_a_leading_space_is_kept_after_bos():
    llm = model_with(tokenizer_of(LLAMA2))
    (result,) = llm.generate([llm.tokenizer.bos_id], one_of=[" the"], n=6, seed=0)
    assert {choice.text for choice in result.choices} == {" the"}


def test_a_tokenizer_of_bare_ids():
    llm = model_with(NullTokenizer(20))
    assert llm.generate([1], regex=" 2 (3|4)")[0].token_ids in ([2, 3], [2, 4])
    with pytest.raises(OptionError, match="none of the tokenizer's tokens"):
        llm.generate([1], regex="a")


def test_the_same_bits_alone_streamed_and_in_a_crowd(llm):
    own = Options(json_schema=Pet, seed=3, logprobs=1, max_tokens=50)
    (alone,) = llm.generate("A", own)
    others = [Options(regex="[a-z]{9}"), Options(max_tokens=9), own.replace(seed=4)]
    assert llm.generate(["B", "C", "A", "A"], [*others, own])[3] == alone
    assert "".join(delta.text for delta in llm.stream("A", own)) == alone.text


def test_a_recipe_crosses_to_a_rank_and_its_forks_are_independent(llm):
    request = llm.frontend.generate("A", Options(one_of=["ab", "cd"], bad_words=["x y"])).request
    assert CODEC.decode(encode(request)).constraint == request.constraint
    first = CODEC.decode(encode(request)).constraint.start()
    second = first.fork()
    for token_id in llm.tokenizer.encode("ab"):
        first.accept(token_id)
    assert (first.is_complete, second.is_complete) == (True, False)
    assert second.mask() == request.constraint.start().mask()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def schema_of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


UUID = "12345678-1234-{}234-8234-123456789012".format
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
NUMBERS = {"type": "object", "additionalProperties": {"type": "number"}}


@pytest.mark.parametrize(
    ("schema", "fit", "unfit"),
    [
        (schema_of(Path), "a/b", 1),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50", "-."),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        (schema_of(pydantic.UUID4), UUID(4), UUID(1)),
        (schema_of(pydantic.Base64Bytes), "YQ==", "Y"),
        (
            schema_of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
            {"kind": "dog"},
            {},
        ),
        (NUMBERS | {"propertyNames": {"type": "string"}}, {"a": 1}, {"a": "1"}),
        (NUMBERS | {"propertyNames": {"enum": ["a"]}}, {"a": 1}, {"b": 1}),
        (NUMBERS | {"propertyNames": {"pattern": "^a"}}, {"ab": 1}, {"b": 1}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", None),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62, 2**63),
        (
            {"properties": {"format": {"const": {"format": "a"}}}},
            {"format": {"format": "a"}},
            {"format": {}},
        ),
    ],
)
def test_schemas_as_pydantic_and_zod_write_them(schema, fit, unfit):
    def answer(value):
        return scripted_model(ByteTokenizer(), json.dumps(value)).generate("A", json_schema=schema)

    assert json.loads(answer(fit)[0].text) == fit
    with pytest.raises(LookupError):
        answer(unfit)


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema .*uniqueItems"),
        ({"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"type": "strin"}}, "type: strin"),
        ({"json_schema": {"type": "string", "format": "regex"}}, "format"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"multipleOf": 99999989}}, "multipleOf"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(6000)), True)}}, "too large"),
        ({"json_schema": chain(6000)}, "too large"),
        ({"json_schema": {"description": "a" * 2_000_000}}, "json_schema has 2,000,0"),
        ({"json_schema": "{oops"}, "not valid JSON"),
        ({"json_schema": int}, "pydantic class"),
        ({"regex": "(a"}, "regex .*unclosed"),
        ({"grammar": "start: missing"}, "grammar .*missing"),
        ({"grammar": "".join(f"a{i}: a{i + 1}\n" for i in range(1001))}, "1,001 rules"),
        ({"grammar": 'start: %json {"multipleOf": 99999989}'}, "multipleOf"),
        ({"one_of": []}, "one_of"),
        ({"regex": "a", "one_of": ["a"]}, "together"),
        ({"regex": "a", "num_beams": 2}, "num_beams"),
    ],
)
def test_a_bad_constraint_is_refused_by_name(llm, options, words):
    with pytest.raises(OptionError, match=words):
        llm.generate("A", **options)


@pytest.mark.slow
def test_a_long_chain_of_references_does_not_overflow_the_stack(llm):
    assert llm.generate("A", json_schema=chain(4900))[0].text == "null"


def test_allowed_tokens_and_bad_words():
    tokenizer = ByteTokenizer()
    logits = [0.0] * tokenizer.vocab_size
    logits[ord("a")], logits[ord("b")], logits[ord("c")] = 3, 2, 1
    llm, greedy = table_model(logits, tokenizer), Options(temperature=0, max_tokens=6)
    assert llm.generate("x", greedy, allowed_token_ids=list(b"cb"))[0].text == "bbbbbb"
    assert llm.generate("x", greedy, bad_words=["aaa"])[0].text == "aabaab"
    assert llm.generate("x", greedy, bad_words=["a", "bb"])[0].text == "bcbcbc"
    assert llm.generate("x", greedy, bad_words=["a"], regex="[ac]{2}")[0].text == "cc"
