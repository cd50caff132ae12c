"""From tokens to text: split characters, spaces, stop strings and end tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarun import Options
from megarun.text.detokenizer import StopMatcher, token_texts
from support.fixtures import GPT3, LLAMA2, LLAMA3
from support.scripted import reciting_model, tokenizer_of

TOKENIZERS = {fixture.name: tokenizer_of(fixture) for fixture in (LLAMA2, LLAMA3, GPT3)}


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]


def answer(llm, prompt, **options):
    """The result and its streamed pieces, which must agree."""
    (result,) = llm.generate(prompt, **options)
    deltas = list(llm.stream(prompt, **options))
    assert "".join(delta.text for delta in deltas) == result.text
    assert [i for delta in deltas for i in delta.token_ids] == result.token_ids
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [
        result.finish_reason
    ]
    assert llm.stats.num_used_blocks == 0
    return result, [delta.text for delta in deltas]


def test_a_character_split_across_tokens(tokenizer):
    token_ids = tokenizer.encode("a🌤b")
    llm = reciting_model(tokenizer, token_ids)
    assert answer(llm, "a")[1] == ["", "", "", "🌤", "b", ""]
    assert answer(llm, token_ids[:3])[0].text == "🌤b"
    assert set(answer(llm, "a", max_tokens=2)[0].text) == {"\N{REPLACEMENT CHARACTER}"}


def test_sentencepiece_keeps_the_first_space():
    tokenizer = tokenizer_of(LLAMA2)
    llm = reciting_model(tokenizer, tokenizer.encode("Hello big world"))
    assert answer(llm, "Hello")[0].text == " big world"


@given(st.lists(st.sampled_from(["a", "the", " ", " " * 9, "\n", "é", "🌤", "語", "\ufffd" * 7])))
def test_pieces_join_to_the_text(tokenizer, parts):
    token_ids = tokenizer.encode("x" + "".join(parts))  # which may normalise the spaces
    assert "".join(token_texts(tokenizer, token_ids)) == tokenizer.decode(token_ids)


@pytest.fixture(scope="module")
def reciter():
    """Follows `Q` with the tokens `ing`, ` the` and `er`."""
    tokenizer = tokenizer_of(LLAMA3)
    token_ids = [token for piece in ("Q", "ing", " the", "er") for token in tokenizer.encode(piece)]
    assert len(token_ids) == 4
    return reciting_model(tokenizer, token_ids)


@pytest.mark.parametrize(
    ("options", "pieces", "reason"),
    [
        ({"stop": "ng thee"}, ["i", "", ""], "stop"),
        ({"stop": "ng theX"}, ["i", "", "ng theer", ""], "stop"),
        ({"stop": "ng theX", "max_tokens": 2}, ["i", "ng the"], "length"),
        ({"stop": ["er", "th"]}, ["ing", " "], "stop"),
        ({"stop": "th", "max_tokens": 2}, ["ing", " "], "stop"),
        ({"stop": "th", "keep_stop": True}, ["ing", " th"], "stop"),
        ({"stop": "Qi"}, ["ing", " the", "er", ""], "stop"),
        ({"stop": ["n", "r"], "min_tokens": 2}, ["ing", " the", "e"], "stop"),
        ({"stop": ["th", "r"], "stop_at_token_end": True}, ["ing", " the", "e"], "stop"),
        ({"stop": "g", "stop_at_token_end": True, "min_tokens": 3}, ["in"], "stop"),
    ],
)
def test_stop_strings_across_tokens(reciter, options, pieces, reason):
    result, streamed = answer(reciter, "Q", **options)
    assert (streamed, result.finish_reason) == (pieces, reason)


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3)
)
def test_stopping_does_not_depend_on_how_the_text_is_split(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, matches))]
            break
    matcher = StopMatcher(Options(stop=stops))
    shown = "".join(matcher.add(piece) for piece in pieces if not matcher.has_stopped)
    assert shown + matcher.finish() == expected


def test_every_end_token_stops_and_is_hidden():
    tokenizer = tokenizer_of(LLAMA3)
    q, a, second_end, b = token_ids = [tokenizer.encode(letter)[0] for letter in "Qa#b"]
    tokenizer.end_ids = frozenset([tokenizer.eos_id, second_end])
    llm = reciting_model(tokenizer, token_ids)
    result, _ = answer(llm, [second_end, q])
    assert (result.text, result.token_ids, result.finish_reason) == ("a", [a, second_end], "stop")
    assert answer(llm, [q], num_beams=2)[0].text == "a"
    assert answer(llm, [q], keep_stop=True)[0].text == "a#"
    result, _ = answer(llm, [q], ignore_eos=True, max_tokens=4)
    assert (result.text, result.token_ids[2:]) == ("a#b", [b, tokenizer.eos_id])


def test_special_tokens_are_hidden_but_can_be_kept_or_stopped_at():
    tokenizer = tokenizer_of(LLAMA3)
    bos = tokenizer.piece(tokenizer.bos_id)
    llm = reciting_model(tokenizer, tokenizer.encode(f"Qa{bos}b"))
    assert answer(llm, "Q")[0].text == "ab"
    assert answer(llm, "Q", keep_special_tokens=True)[0].text == f"a{bos}b"
    assert answer(llm, "Q", stop=bos)[0].text == "a"
