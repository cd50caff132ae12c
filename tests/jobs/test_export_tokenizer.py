"""Exported tokenizers in transformers, against the libraries that own the originals."""

import io
import json
from base64 import b64encode
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers
from hypothesis import given, strategies
from transformers import dynamic_module_utils

from megarun.jobs.export import tokenizer_files
from megarun.text.loader import load_tokenizer
from megarun.text.sentencepiece import SentencePieceTokenizer
from megarun.text.tiktoken import TiktokenTokenizer
from megarun.text.tokenizer import TiktokenSettings, TokenizerSpec
from megarun.text.tokenizer_config import Companions
from support.fixtures import Fixture

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text()
FRAGMENTS = [*sorted(set(CORPUS.split()))[::7], *"aet19'.é你🙂Ａ\n\t", *[" "] * 60, "   ", "<turn>"]
TEXTS = strategies.lists(strategies.sampled_from(FRAGMENTS), max_size=30).map("".join)
VERBATIM = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
TRAINING = {
    "llama": {"model_type": "bpe", **VERBATIM},
    "gemma": {
        "model_type": "bpe",
        "add_dummy_prefix": False,
        "user_defined_symbols": ["<turn>", "\n"],
        **VERBATIM,
    },
    "normalised bpe": {"model_type": "bpe", "user_defined_symbols": ["<turn>"]},
    "unigram": {"model_type": "unigram", "user_defined_symbols": ["<turn>"]},
    "verbatim unigram": {"model_type": "unigram", **VERBATIM},
}


def in_transformers(tokenizer, folder, model_type="qwen2", **options):
    # The hardest case: transformers prefers Qwen's own tokenizer for this type of model.
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    for name, text in tokenizer_files(tokenizer, model_type).items():
        (folder / name).write_text(text, encoding="utf-8")
    return transformers.AutoTokenizer.from_pretrained(folder, **options)


@pytest.mark.parametrize("trusted", [None, False, True])
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_5_text", "qwen3_5_moe_text"])
def test_gpt2_bpe_is_not_split_as_qwens(model_type, trusted, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Fixture("megatron-gpt2-precore-tp2pp2").folder / "tokenizer"
    original = tokenizers.ByteLevelBPETokenizer(f"{folder}/vocab.json", f"{folder}/merges.txt")
    tokenizer = load_tokenizer(str(folder))
    exported = in_transformers(tokenizer, tmp_path, model_type, trust_remote_code=trusted)
    text = "The cafe\u0301 counts 1234 boats.\n\n"
    assert exported(text).input_ids == original.encode(text).ids


@pytest.mark.parametrize(
    ("model_type", "name"), [("qwen2", "Qwen2Tokenizer"), ("qwen3_5_moe_text", "Qwen3_5Tokenizer")]
)
def test_qwens_own_tokenizer_needs_no_module(model_type, name, tmp_path):
    folder = Fixture("megatron-gpt2-precore-tp2pp2").folder / "tokenizer"
    getattr(transformers, name).from_pretrained(folder).save_pretrained(tmp_path)
    files = tokenizer_files(load_tokenizer(str(tmp_path)), model_type)
    assert sorted(files) == ["tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize("training", TRAINING)
def test_sentencepiece(training, tmp_path, caplog):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        vocab_size=500,
        num_threads=1,
        minloglevel=2,
        **TRAINING[training],
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    spec = TokenizerSpec(added_tokens=["<extra_id_0>"])
    tokenizer = SentencePieceTokenizer(model.getvalue(), spec, Companions())
    tokenizer.adds_bos = True
    exported = in_transformers(tokenizer, tmp_path)
    assert "other ids" not in caplog.text
    assert exported("<extra_id_0></s>").input_ids == [original.bos_id(), 500, original.eos_id()]

    @given(TEXTS)
    def check(text):
        assert exported(text).input_ids == original.encode(text, add_bos=True)

    check()


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktoken(pattern, tmp_path):
    words = sorted(set(CORPUS.encode().split()))[::3]
    starts = {(b" " + word)[skip:end] for word in words for skip in (0, 1) for end in range(3, 7)}
    longer = sorted((token for token in starts if len(token) > 1), key=lambda t: (len(t), t))
    tokens = [*(bytes([byte]) for byte in range(256)), *longer]
    entries = [{"rank": i, "token_bytes": b64encode(t).decode()} for i, t in enumerate(tokens)]
    settings = TiktokenSettings(pattern=pattern, num_special_tokens=10)
    tokenizer = TiktokenTokenizer(json.dumps(entries).encode(), settings)
    ranks = {token: rank + 10 for rank, token in enumerate(tokens)}
    original = tiktoken.Encoding(
        "original", pat_str=tokenizer.pattern, mergeable_ranks=ranks, special_tokens={}
    )
    exported = in_transformers(tokenizer, tmp_path)
    assert exported("<s><SPECIAL_9></s>").input_ids == [1, 9, 2]

    @given(TEXTS)
    def check(text):
        assert exported(text).input_ids == original.encode(text)
        assert exported.decode(original.encode(text)) == text

    check()
