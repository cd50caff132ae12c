import io
import logging
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from unittest import mock

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from megarun.compat import megatron_lm
from support.commands import Run, run_megarun
from support.fixtures import QWEN2
from support.serving import Reference
from support.twins import load_in_transformers, logits_in_transformers


@pytest.fixture(scope="module", autouse=True)
def leave_no_process_group():
    with mock.patch.dict(os.environ):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def empty_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    monkeypatch.setattr(megatron_lm, "_global_args", None)


@pytest.fixture(scope="package")
def twin_of(tmp_path_factory):
    """A fixture in transformers. It counts only since it gives what the fixture's writer did."""

    @cache
    def make(fixture):
        folder = tmp_path_factory.mktemp("twin")
        assert run_megarun("export", fixture.path, folder).status == 0
        model = load_in_transformers(folder).requires_grad_(False)
        twin = Reference(folder, model, transformers.AutoTokenizer.from_pretrained(folder))
        logits = logits_in_transformers(model, fixture.expected["input_ids"][0])
        expected = fixture.expected["logits"][0, :, : logits.shape[-1]]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        about = fixture.about["tokenizer"]
        (sample, *_) = about.get("samples") or [
            {"text": about["sample"], "ids": about["sample_ids"]}
        ]
        assert twin.encode(sample["text"]) == sample["ids"]
        return twin

    return make


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A model that ends its answer where a test wants it to. Its tokenizer adds BOS."""
    reference = Reference.write(tmp_path_factory.mktemp("tiny"))
    tokenizer = reference.tokenizer
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{tokenizer.bos_token} $A", special_tokens=[(tokenizer.bos_token, tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(reference.folder)
    return reference


@pytest.fixture(scope="package")
def without_args(tmp_path_factory):
    """Per-rank files with only what Pai's and MindSpeed's converters write, and the tokenizer."""
    folder = tmp_path_factory.mktemp("converted")
    shutil.copytree(QWEN2.path, folder, dirs_exist_ok=True)
    shutil.copytree(QWEN2.folder / "tokenizer", folder, dirs_exist_ok=True)
    # The pickles name Megatron's enums, which are among the args and so are dropped.
    modules = ["megatron", "megatron.core", "megatron.core.enums", "megatron.core.transformer"]
    absent = mock.Mock(ModelType=int, AttnBackend=int)
    for file in folder.glob("*/*/*.pt"):
        stand_ins = dict.fromkeys([*modules, "megatron.core.transformer.enums"], absent)
        with mock.patch.dict(sys.modules, stand_ins):
            saved = torch.load(file, weights_only=False)
        torch.save({key: saved[key] for key in ("model", "checkpoint_version", "iteration")}, file)
    return folder


@pytest.fixture(scope="package")
def architecture_flags():
    return [
        *("--num-layers", 4, "--hidden-size", 64, "--ffn-hidden-size", 96, "--swiglu"),
        *("--num-attention-heads", 8, "--group-query-attention", "--num-query-groups", 2),
        *("--normalization", "RMSNorm", "--norm-epsilon", "1e-6", "--disable-bias-linear"),
        *("--position-embedding-type", "rope", "--rotary-base", 1000000),
        *("--max-position-embeddings", 64),
    ]


@pytest.fixture(scope="package")
def run_script():
    """Runs a module's command in this process."""

    def run(module, *args):
        stdout, stderr, status = io.StringIO(), io.StringIO(), 0
        with (
            mock.patch.object(sys, "argv", ["program", *map(str, args)]),
            mock.patch.object(logging.getLogger("megarun"), "handlers", []),
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            try:
                module.main()
            except SystemExit as stop:
                status = stop.code
        return Run(status, stdout.getvalue(), stderr.getvalue())

    return run
