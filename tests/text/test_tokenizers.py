"""Each kind of tokenizer, against the library that defines it."""

import json
import shutil
from base64 import b64encode

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from megarun.errors import CheckpointError, PromptError
from megarun.text.detokenizer import Detokenizer
from megarun.text.loader import load_tokenizer
from megarun.text.tokenizer import NullTokenizer, TiktokenSettings, TokenizerSpec
from support.fixtures import ROOT

SENTENCEPIECE = ROOT / "nemo1-lightning-tp2/checkpoint/tokenizer.model"
GPT2_FILES = ROOT / "megatron-gpt2-precore-tp2pp2/tokenizer"
CHAT = ROOT / "nemo2-llama32-tp2/checkpoint/context/nemo_tokenizer"
TEXTS = [
    "The river carries",
    " two  spaces, 1234\r\n\n it's HelloWorld a/b./",
    "Cafe\u0301 你好 🙂",
    "",
]
MERGED = [b"He", b"ll", b"oW", b"llo", b" t", b"12", b"./", b"\r\n", "é".encode()]
RANKS = {token: rank for rank, token in enumerate([*(bytes([i]) for i in range(256)), *MERGED])}


@pytest.fixture(scope="module")
def ranks_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiktoken") / "multiMix.vocab.json"
    entries = [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": None}
        for token, rank in RANKS.items()
    ]
    path.write_text(json.dumps(entries))
    return path


@pytest.fixture(scope="module")
def every_kind(ranks_file):
    return [load_tokenizer(str(path)) for path in (SENTENCEPIECE, GPT2_FILES, CHAT, ranks_file)]


@pytest.mark.parametrize("text", TEXTS)
def test_sentencepiece(text):
    library = sentencepiece.SentencePieceProcessor(model_file=str(SENTENCEPIECE))
    tokenizer = load_tokenizer(str(SENTENCEPIECE))
    ids = library.encode(text)
    assert tokenizer.encode(text, add_special_tokens=True) == ids
    assert tokenizer.decode(ids) == library.decode(ids)
    with_bos = load_tokenizer(str(SENTENCEPIECE), TokenizerSpec(adds_bos=True))
    assert with_bos.encode(text, add_special_tokens=True) == library.encode(text, add_bos=True)


def test_sentencepiece_appends_the_tokens_that_it_lacks():
    library = sentencepiece.SentencePieceProcessor(model_file=str(SENTENCEPIECE))
    size = library.get_piece_size()
    spec = TokenizerSpec(added_tokens=["<CLS>", "<s>", "<EOD>"], roles={"eos_token": "<EOD>"})
    tokenizer = load_tokenizer(str(SENTENCEPIECE), spec)
    assert (tokenizer.vocab_size, tokenizer.end_ids) == (size + 2, {size + 1})
    ids = tokenizer.encode("<s>boats<CLS><EOD>")
    assert ids == [library.bos_id(), *library.encode("boats"), size, size + 1]
    assert tokenizer.decode(ids) == "<s>boats<CLS><EOD>"
    assert tokenizer.decode(ids, skip_special_tokens=True) == "boats"


def test_sentencepiece_trims_the_separator_between_tokens():
    library = sentencepiece.SentencePieceProcessor(model_file=str(SENTENCEPIECE))
    separator, *word = library.encode("1")
    tokenizer = load_tokenizer(str(SENTENCEPIECE), TokenizerSpec(trims_separator=True))
    assert tokenizer.encode("1<s>1</s>1") == [separator, *word, 1, *word, 2, separator, *word]


def test_a_sentencepiece_folder_has_its_saved_settings(tmp_path):
    shutil.copy(SENTENCEPIECE, tmp_path)
    saved = {
        "tokenizer_class": "LlamaTokenizer",
        "eos_token": "<|end|>",
        "add_bos_token": True,
        "added_tokens_decoder": {"370": {"content": "<|end|>", "special": True}},
        "chat_template": "{{ bos_token }}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(saved))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.encode("<|end|>", add_special_tokens=True) == [1, 370]
    assert (tokenizer.end_ids, tokenizer.chat_template) == ({370}, "{{ bos_token }}")


@pytest.mark.parametrize("class_name", ["GPT2Tokenizer", "Qwen2Tokenizer", None])
def test_against_transformers(class_name, tmp_path):
    folder = shutil.copytree(GPT2_FILES if class_name else CHAT, tmp_path / "tokenizer")
    if class_name:
        added = {"380": {"content": "<|im_end|>", "special": True}}
        saved = {"tokenizer_class": class_name, "added_tokens_decoder": added}
        (folder / "tokenizer_config.json").write_text(json.dumps(saved))
    library = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(str(folder))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (len(library), library.eos_token_id)
    for text in [*TEXTS, "a<|im_end|>b<|eot_id|><|endoftext|>"]:
        for adds in (False, True):
            ids = library.encode(text, add_special_tokens=adds)
            assert tokenizer.encode(text, add_special_tokens=adds) == ids
            assert tokenizer.decode(ids) == library.decode(ids)


def test_gpt2_files_as_windows_saves_them(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        text = (GPT2_FILES / name).read_text(encoding="utf-8")
        (tmp_path / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    files = (str(GPT2_FILES / name) for name in ("vocab.json", "merges.txt"))
    library = tokenizers.ByteLevelBPETokenizer(*files)
    assert load_tokenizer(str(tmp_path)).encode(TEXTS[1]) == library.encode(TEXTS[1]).ids


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("v1", ["HelloWorld", " ", "1", "2", " to", "./\r\n", "/é"]),
        ("v2", ["Hello", "World", " ", "1", "2", " to", "./\r\n/", "é"]),
    ],
)
def test_tiktoken(pattern, words, ranks_file):
    library = tiktoken.Encoding(
        "words", pat_str=r"(?s).+", mergeable_ranks=RANKS, special_tokens={}
    )
    spec = TokenizerSpec(tiktoken=TiktokenSettings(pattern=pattern))
    tokenizer = load_tokenizer(str(ranks_file), spec)
    ids = [1, *(rank + 1000 for word in words for rank in library.encode(word)), 999, 2]
    text = f"<s>{''.join(words)}<SPECIAL_999></s>"
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == text
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.end_ids) == (1265, 1, {2})


def test_tiktoken_is_cut_to_the_saved_size(ranks_file):
    sizes = TiktokenSettings(num_special_tokens=10, vocab_size=267)
    tokenizer = load_tokenizer(str(ranks_file), TokenizerSpec(tiktoken=sizes))
    assert tokenizer.encode("Hell") == [266, ord("l") + 10, ord("l") + 10]


def test_null():
    tokenizer = NullTokenizer(100)
    assert (tokenizer.encode(" 5  99\n"), tokenizer.decode([5, 99])) == ([5, 99], "5 99")
    assert tokenizer.end_ids == {99}
    for text, cause in [("five", "token ids with spaces"), ("100", "0 to 99"), ("-1", "'-1'")]:
        with pytest.raises(PromptError, match=cause):
            tokenizer.encode(text)


# No ▁ and no surrogates. Hypothesis would take seconds to index Unicode for `st.characters`.
CHARACTERS = (st.integers(0, 0x2580) | st.integers(0xE000, 0x10FFFF)).map(chr)


@given(text=st.lists(CHARACTERS, min_size=1).map("".join))
def test_the_bytes_of_the_tokens_make_up_the_text(every_kind, text):
    for tokenizer in every_kind:
        prefix = b" " if tokenizer.kind == "SentencePiece" else b""
        assert (
            b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == prefix + text.encode()
        )


@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_file_is_refused_or_still_works(ranks_file, tmp_path_factory, data):
    files = [SENTENCEPIECE, GPT2_FILES / "vocab.json", CHAT / "tokenizer.json", ranks_file]
    content = bytearray(data.draw(st.sampled_from(files)).read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at : at + data.draw(st.sampled_from([1, 50, 10**6]))] = data.draw(st.binary(max_size=2))
    folder = tmp_path_factory.mktemp("damaged")
    shutil.copy(GPT2_FILES / "merges.txt", folder)
    (folder / "file").write_bytes(content)
    try:
        tokenizer = load_tokenizer(str(folder / "file"))
    except CheckpointError as error:
        assert str(folder / "file") in str(error)
    else:
        assert isinstance(tokenizer.decode(tokenizer.encode(TEXTS[1])), str)


@settings(derandomize=True, deadline=None)
@given(st.data())
def test_tokens_give_the_same_text_in_any_runs(every_kind, data):
    tokenizer = data.draw(st.sampled_from(every_kind))
    noise = st.integers(0, tokenizer.vocab_size - 1).map(lambda token_id: [token_id])
    pieces = st.lists(noise | st.sampled_from(TEXTS).map(tokenizer.encode), max_size=12)
    token_ids = [token_id for piece in data.draw(pieces) for token_id in piece]
    start, cut = sorted(data.draw(st.integers(0, len(token_ids))) for _ in range(2))
    singly, in_runs = (Detokenizer(tokenizer, token_ids[:start], False) for _ in range(2))
    expected = "".join(map(singly.add, token_ids[start:])) + singly.finish()
    assert in_runs.extend(token_ids[start:cut]) + in_runs.extend(token_ids[cut:], True) == expected
