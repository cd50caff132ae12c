"""A folder gives the ids that training saw: its tokenizer.json's, or those of transformers 5 if
that wrote it."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer

from megarun.hub import Repository
from megarun.jobs.export import tokenizer_files
from megarun.text.chat import render_chat
from megarun.text.loader import TOKENIZER_FILES, load_tokenizer
from support.fixtures import GPT3, LLAMA2, LLAMA3, SMOLLM2

TEXTS = [
    "",
    "The baker counts 12 yellow boats.",
    " two  spaces\n\n1 café ",
    "a<|x|>b <|x|> c<|y|> d <|z|>e <tool> f<tool>g",
    "<s>The </s> <|endoftext|>boat<|end_of_text|> <bos>x<mask> <image> y",
]
TEMPLATE = (
    "{{ bos_token }}{{ image_token }}NAME {{ tools | tojson(False, 1) }}"
    "{% for m in messages %}<|x|>{{ m.role }} {{ m.keys() | sort }} {{ m.content TRIM }}"
    "{{ m.reasoning_content }}{{ m.thinking }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MESSAGES = [
    {"role": "user", "content": "Why é?", "name": None},
    {"role": "assistant", "content": "The boat ", "reasoning": "hm"},
]
# transformers cannot be installed beside tokenizers 1.0, so the Makefile puts that here.
TOKENIZERS_1 = Path(sys.prefix, "tokenizers-1")
ENCODE_ALL = """
import json, sys, tokenizers
from megarun.jobs.export import tokenizer_files
from megarun.text.loader import load_tokenizer
folders, texts = json.load(sys.stdin)
found = [tokenizers.__version__[0]]
for tokenizer in map(load_tokenizer, folders):
    ids = [tokenizer.encode(text, add_special_tokens=True) for text in texts]
    found.append([ids, list(map(tokenizer.decode, ids)), tokenizer_files(tokenizer, "llama")])
json.dump(found, sys.stdout)
"""
TOOLS = [{"type": "function", "function": {"name": "é", "parameters": {}}}]


def put_converted_sentencepiece(folder):
    source = load_tokenizer(str(LLAMA2.folder / "tokenizer/tokenizer.model"))
    (folder / "tokenizer.json").write_text(tokenizer_files(source, "llama")["tokenizer.json"])


def copier(fixture, *names):
    return lambda folder: [shutil.copy(fixture.folder / "tokenizer" / n, folder) for n in names]


# How to write the main files, the classes that read them, and types of model that they go with.
KINDS = {
    "byte-level JSON": (
        copier(LLAMA3, "tokenizer.json"),
        ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2TokenizerFast", "LlamaTokenizerFast"],
        ["llama", "qwen2", "qwen3", "mistral", "gpt2"],
    ),
    "other byte-level JSON": (
        copier(LLAMA3, "tokenizer.json"),
        ["GPTNeoXTokenizer", "CodeGenTokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer"],
        ["gpt_neox", "qwen3_5", "qwen3_5_moe_text", "glm4_moe", "phi3"],
    ),
    "piece JSON": (
        put_converted_sentencepiece,
        ["PreTrainedTokenizerFast", "LlamaTokenizer", "GemmaTokenizer"],
        ["llama", "mixtral", "gemma2"],
    ),
    "SentencePiece": (
        copier(LLAMA2, "tokenizer.model"),
        ["LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer"],
        ["llama", "mistral"],
    ),
    "GPT-2 BPE": (
        copier(GPT3, "vocab.json", "merges.txt"),
        ["GPT2Tokenizer", "Qwen2Tokenizer"],
        ["gpt2", "qwen2"],
    ),
}


def write_side_files(folder, class_names, model_types, rng):
    size = load_tokenizer(str(folder)).vocab_size
    main = folder / "tokenizer.json"
    listed = json.loads(main.read_text())["added_tokens"] if main.exists() else []
    listed = {token.pop("id"): token for token in listed}

    def some(**choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}

    def token(text):
        return {"content": text, **some(lstrip=flag, rstrip=flag, single_word=flag)}

    def template(name):
        return TEMPLATE.replace("NAME", name).replace("TRIM", rng.choice(["", "| trim"]))

    flag = [True, False]
    added = [
        token(text) | {"special": rng.choice(flag), "normalized": rng.choice(flag)}
        for text in ("<|x|>", "<tool>")
    ]
    named = [{"name": name, "template": template(name)} for name in ("default", "tool_use")]
    settings = some(
        add_bos_token=flag,
        add_eos_token=flag,
        add_prefix_space=flag,
        legacy=flag,
        split_special_tokens=[True, False, False],
        clean_up_tokenization_spaces=flag,
        bos_token=["<s>", "<|x|>", None],
        eos_token=["</s>", "<|y|>", {"__type": "AddedToken", **token("<|y|>")}],
        pad_token=["<|z|>", None],
        image_token=["<image>", {"__type": "AddedToken", "content": "<image>"}],
        additional_special_tokens=[["<|z|>", "<|y|>"], []],
        added_tokens_decoder=[listed | dict(enumerate(added, size))],
    )
    settings["tokenizer_class"], settings["backend"] = rng.choice(class_names), "tokenizers"
    settings["chat_template"] = rng.choice([template("inline"), named])
    files = some(
        **{
            "config.json": [{"model_type": name} for name in model_types],
            "special_tokens_map.json": [some(eos_token=[token("<|z|>")], bos_token=["<|y|>"])],
            "added_tokens.json": [{"<|x|>": size, "<tool>": size + 1}],
        }
    )
    for name, values in (files | {"tokenizer_config.json": settings}).items():
        (folder / name).write_text(json.dumps(values))
    if rng.random() < 0.5:
        (folder / "chat_template.jinja").write_text(template("file"))
        if rng.random() < 0.5:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/tool_use.jinja").write_text(template("tools"))
    return settings | files


@pytest.mark.parametrize("kind", KINDS)
def test_ids_equal_those_of_transformers(kind, tmp_path, monkeypatch):
    # transformers' own copy of these classes, since sentencepiece's need a newer protobuf.
    classes = import_module("transformers.utils.sentencepiece_model_pb2_new")
    converter = import_module("transformers.convert_slow_tokenizer")
    monkeypatch.setattr(converter, "import_protobuf", lambda *_: classes)
    put_main_files, *choices = KINDS[kind]
    for seed in range(60):
        (folder := tmp_path / str(seed)).mkdir()
        put_main_files(folder)
        case = write_side_files(folder, *choices, random.Random(seed))
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ours = load_tokenizer(str(folder))
        case.pop("chat_template")
        for text in TEXTS:
            assert ours.encode(text, add_special_tokens=True) == theirs.encode(text), (
                f"{text!r} {case}"
            )
        for variables in ({}, {"tools": TOOLS}, {"continue_final_message": True}):
            prompts = {"add_generation_prompt": "continue_final_message" not in variables}
            expected = theirs.apply_chat_template(MESSAGES, **variables, **prompts)["input_ids"]
            assert ours.encode(render_chat(ours, MESSAGES, **variables)) == expected, str(case)


def seeded_corpus(count):
    rng = random.Random(0)
    parts = [
        *TEXTS[1].split(),
        "\n",
        "\n\n",
        " ",
        "    ",
        "\t",
        "1",
        "23",
        ". ",
        "'s",
        "e\u0301",
        "你好",
    ]
    return ["".join(rng.choices(parts, k=rng.randrange(1, 30))) for _ in range(count)]


def assert_is_as_written(folder):
    ours, plain = load_tokenizer(str(folder)), Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ours.vocab_size == plain.get_vocab_size()
    for text in seeded_corpus(500):
        assert ours.encode(text, add_special_tokens=True) == plain.encode(text).ids, repr(text)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "JSON" in kind])
def test_no_class_changes_the_ids_of_an_older_folder(kind, tmp_path):
    put_main_files, class_names, model_types = KINDS[kind]
    put_main_files(tmp_path)
    for class_name, model_type in zip(class_names, model_types, strict=False):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": class_name}))
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        assert_is_as_written(tmp_path)


@pytest.mark.slow
def test_smollm2_has_the_ids_of_the_plain_library():
    assert_is_as_written(Repository(SMOLLM2).download(TOKENIZER_FILES))


@pytest.mark.slow
def test_tokenizers_1_gives_the_same_ids_and_exports(tmp_path):
    folders = [str(LLAMA2.folder / "tokenizer")]
    for seed, (put_main_files, *choices) in enumerate([*KINDS.values()] * 15):
        (folder := tmp_path / str(seed)).mkdir()
        put_main_files(folder)
        case = write_side_files(folder, *choices, random.Random(seed))
        # The libraries themselves differ here. 1.0 refuses a prefix space with Qwen's pattern,
        # and still adds the first space after a normaliser has stripped some.
        differs = case.get("add_prefix_space") and re.search("qwen(2|3_5)", str(case).lower())
        if not (differs or (case.get("legacy") is False and "mistral" in str(case))):
            folders.append(str(folder))

    def encode_all(**variables):
        command, given = [sys.executable, "-c", ENCODE_ALL], json.dumps([folders, TEXTS])
        output = subprocess.check_output(
            command, input=given, text=True, env=os.environ | variables
        )
        return json.loads(output)

    (old_version, *old), (new_version, *new) = (
        encode_all(),
        encode_all(PYTHONPATH=str(TOKENIZERS_1)),
    )
    assert (old_version, new_version) == ("0", "1")
    for folder, before, after in zip(folders, old, new, strict=True):
        assert before == after, folder
