import gzip
import json
import subprocess
import sys
from unittest import mock

import pytest

import megarun
from support.commands import run_megarun
from support.fixtures import LLAMA3


def received(*flags):
    """The keywords of `load`, and the options of the first request."""
    with mock.patch("megarun.loader.load") as load:
        generate = load.return_value.__enter__.return_value.frontend.generate
        generate.side_effect = megarun.PromptError("far enough")
        run = run_megarun("generate", "MODEL", "Why", *flags)
    assert "far enough" in run.stderr
    return load.call_args.kwargs, generate.call_args.args[1], run.stderr


def test_a_schema_is_json_or_a_file(tmp_path):
    schema = {"type": "string", "title": "é"}
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(schema, indent=2), encoding="utf-8-sig", newline="\r\n")
    for value in (json.dumps(schema), path):
        assert json.loads(received("--json-schema", value)[1].json_schema) == schema
    assert received("--grammar", 'start: "a/b"')[1].grammar == 'start: "a/b"'


def test_one_flag_defines_adapters_and_picks_one():
    defined = ["--adapter", "a=runs/a", "--adapter", "b=runs/lr=3"]
    keywords, options, _ = received(*defined, "--adapter", "b")
    assert (keywords["adapters"], options.adapter) == ({"a": "runs/a", "b": "runs/lr=3"}, "b")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate M a --json-schema missing.json", "there is no file missing.json"),
        ("generate M a --json-schema {type}", "not valid JSON"),
        ("generate M a --adapter runs/a", "--adapter NAME=PATH"),
        ("generate M a --adapter a=x --adapter a=y", "a name of its own"),
        ("generate M a --adapter a=x --adapter b=y --adapter a --adapter b", "picks one"),
        ("serve M --adapter a=x --adapter a", "only as NAME=PATH"),
        ("score M data/valid_text_document", "megarun eval MODEL --data data/valid_text_document"),
        ("score M data/valid_text_document.bin", "eval MODEL --data data/valid_text_document\n"),
        ("score run/iter_0000010 run/iter_0000020 book.gz", "run/iter_0000020 is a folder"),
        ("score M book.gz", "compressed with gzip"),
    ],
)
def test_a_misread_word_is_refused_with_its_cause(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("data", "run/iter_0000020"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "data/valid_text_document.bin").write_bytes(b"ab" * 20)
    (tmp_path / "data/valid_text_document.idx").write_bytes(b"MMIDIDX\0\0")
    (tmp_path / "book.gz").write_bytes(gzip.compress(b"Why"))
    run = run_megarun(*words.split())
    assert run.status == 2
    assert cause in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("words", [["--version"], ["inspect", LLAMA3.path]], ids=["print", "rich"])
def test_a_full_disk_under_stdout_gets_a_message(words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "megarun", *words]
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert run.returncode == 2
    assert run.stderr == "megarun: error: cannot write the output: No space left on device\n"


@pytest.mark.parametrize("name", ["generate", "chat", "score", "batch", "eval", "serve", "bench"])
def test_help_fits_two_screens_and_has_the_rest_one_flag_away(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short, whole = (run_megarun(name, flag).stdout for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 50
    assert (f"Example: megarun {name}" in short, "--rank-timeout" in short) == (True, False)
    assert "--rank-timeout" in whole
