"""No output holds two experiments, nothing of the user's is replaced, and no check is let off."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import megarun
from support import twins
from support.batches import read_jsonl, run_batch, write_jsonl
from support.commands import run_megarun
from support.evaluating import (
    FIRST_SAVE,
    MASKED,
    STORIES,
    VALID,
    evaluate,
    megatrons_loss,
    results_in,
    write_indexed,
)
from support.saves import edit_args
from support.trainers import with_lora

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
CHAT = [{"role": "user", "content": "On Monday"}, {"role": "assistant", "content": "the baker"}]
NEVER_ENDS = ["--ignore-eos", "--max-length=400", "--temperature=0"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories") / "hf"
    assert run_megarun("export", FIRST_SAVE, folder).status == 0
    return folder


@pytest.fixture
def model(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "hf")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def half_done(tmp_path, model, rows, *flags, version=None):
    """Gives what resumes the job, and checks that a refusal leaves its rows alone."""
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert run_batch(source, output, *flags, model=model).status == 0
    output.write_text(first := output.read_text().splitlines(True)[0])
    if version:
        from megarun.checkpoint.loader import open_checkpoint
        from megarun.jobs.stored import fingerprint

        template = TEMPLATE if "--chat-template" in flags else None
        digests = fingerprint(open_checkpoint(model, chat_template=template), version)
        edit_json(tmp_path / "out.jsonl.resume.json", version=version, model=digests)

    def resume(*more):
        run = run_batch(source, output, *flags, *more, model=model)
        assert run.status != 2 or output.read_text() == first
        return run

    return resume


@pytest.mark.parametrize("flag", ["--fp8", "--dtype=bfloat16"])
def test_a_job_does_not_go_on_in_another_precision(model, tmp_path, flag):
    resume = half_done(tmp_path, model, [{"prompt": "On Monday the"}] * 2, "--task=score")
    assert resume(flag).status == 2
    assert resume("--dtype=float32").status == 0


def test_a_job_does_not_go_on_with_other_sampling_than_the_models_own(model, tmp_path):
    (model / "generation_config.json").write_text('{"do_sample": false}')
    resume = half_done(tmp_path, model, [{"prompt": "On"}] * 2, "--model-defaults")
    assert "temperature was unset and is now 1.0" in resume("--temperature=1").stderr
    assert resume().status == 0


def test_a_job_does_not_go_on_with_other_merges(model, tmp_path):
    resume = half_done(tmp_path, model, [{"prompt": "On"}] * 2, "--max-tokens=2")
    definition = json.loads((model / "tokenizer.json").read_text())
    edit_json(
        model / "tokenizer.json",
        model=definition["model"] | {"merges": definition["model"]["merges"][:-20]},
    )
    assert "with other tokenizer" in resume().stderr


def test_an_old_job_whose_ids_have_changed_keeps_its_rows(model, tmp_path):
    edit_json(model / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    resume = half_done(tmp_path, model, [{"prompt": "On"}] * 2, "--max-tokens=2", version=2)
    assert "other token ids than it was trained on" in resume().stderr


def test_an_old_job_that_scored_whole_conversations_keeps_its_rows(model, tmp_path):
    flags = "--task=score", "--chat-template", TEMPLATE
    resume = half_done(tmp_path, model, [{"messages": CHAT}] * 2, *flags, version=2)
    assert "scored whole conversations" in resume().stderr


def test_a_conversation_is_scored_as_the_library_scores_it(model, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"messages": CHAT}])
    run_batch(source, tmp_path / "o", "--task=score", "--chat-template", TEMPLATE, model=model)
    with megarun.load(model, chat_template=TEMPLATE) as llm:
        assert read_jsonl(tmp_path / "o")[0]["logprobs"] == llm.score(CHAT)[0].logprobs


def test_a_cut_answer_says_so_and_a_chat_may_fill_the_context(model, tmp_path):
    rows = [
        {"prompt": "On"},
        {"messages": CHAT[:1]},
        {"prompt": "On", "options": {"regex": "a{300}"}},
    ]
    flags = [*NEVER_ENDS, "--chat-template", TEMPLATE]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    assert "2 answers cut" in run_batch(source, tmp_path / "a", *flags, model=model).stderr
    assert [row["finish_reason"] for row in read_jsonl(tmp_path / "a")] == [
        "length",
        "length",
        "stop",
    ]

    run_batch(source, tmp_path / "b", *flags, "--details", model=model)
    plain, chat, constrained = read_jsonl(tmp_path / "b")
    assert len(plain["token_ids"]) == 256
    assert len(chat["prompt_token_ids"] + chat["token_ids"]) == 400
    assert (chat["content"], constrained["text"]) == (chat["text"], "a" * 300)


def test_options_beside_the_prompt_are_followed_or_refused(model, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "On", "max_tokens": 3}])
    assert run_batch(source, tmp_path / "o", model=model).status == 2
    for field, expected in ((".", 3), ("", 5)):
        flags = "--details", "--max-tokens=5", "--options-field", field, "--overwrite"
        run_batch(source, tmp_path / "o", *flags, *NEVER_ENDS, model=model)
        assert len(read_jsonl(tmp_path / "o")[0]["token_ids"]) == expected


def test_a_finished_table_is_never_replaced(model, tmp_path):
    source, table = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "On"}]), tmp_path / "o.parquet"

    def run(num_rows):
        write_jsonl(source, [{"prompt": "On"}] * num_rows)
        return run_batch(source, table, "--max-tokens=2", model=model).status

    assert run(1) == 0
    table.chmod(0o600)
    assert (run(2), table.stat().st_mode & 0o777) == (0, 0o600)
    pq.write_table(pq.read_table(table).append_column("grade", pa.array([4, 5])), table)
    assert (run(2), run(3)) == (0, 2)
    assert pq.read_table(table)["grade"].to_pylist() == [4, 5]


def test_eval_leaves_a_report_that_it_did_not_write(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    run = run_megarun("eval", FIRST_SAVE, "--data", STORIES / VALID, "--out", tmp_path)
    assert (run.status, (tmp_path / "report.html").read_text()) == (2, "mine")


def test_a_trial_sets_the_full_measurement_aside(tmp_path, monkeypatch):
    words = FIRST_SAVE, "--data", STORIES / VALID
    (full,) = evaluate(tmp_path, *words)
    (trial,) = evaluate(tmp_path, *words, "--max-tokens-per-set=64")
    assert [entry["value"] for entry in trial["earlier"]] == [full["data"][VALID]]

    monkeypatch.setattr("megarun.jobs.eval.job.load", None)
    (again,) = evaluate(tmp_path, *words)
    assert again["data"] == full["data"]
    assert [entry["value"] for entry in again["earlier"]] == [trial["data"][VALID]]


@pytest.mark.slow
def test_a_task_is_measured_again_when_its_data_changes(tmp_path):
    data = tmp_path / "data.jsonl"
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    for label in (0, 1):
        row = {"text": "On Monday the baker took the", "choices": ["ferry", "soup"], "label": label}
        write_jsonl(data, [row] * (label + 1))
        (result,) = evaluate(
            tmp_path / "out", FIRST_SAVE, "--tasks=mine", "--include-path", tmp_path
        )
        assert result["tasks"]["mine"]["acc"] == 1 - label


def test_transformer_engine_never_saw_the_attention_mask(tmp_path):
    run = shutil.copytree(MASKED, tmp_path / "masked") / "checkpoint"
    words = run, "--data", MASKED / VALID
    (local,) = evaluate(tmp_path / "out", *words)
    edit_args(run, transformer_impl="transformer_engine")
    (fused,) = evaluate(tmp_path / "fresh", *words)
    expected = megatrons_loss(MASKED, 60, "reset_position_ids eod_mask_loss")["loss"]
    assert fused["data"][VALID]["loss"] == pytest.approx(expected, abs=1e-5)

    # As 0.2.0 stored it: with the mask, and with no version.
    del local["megarun"]
    write_jsonl(tmp_path / "out/results.jsonl", [local | {"stamp": fused["stamp"]}])
    (reviewed,) = evaluate(tmp_path / "out", *words)
    assert reviewed["data"] == fused["data"]
    assert reviewed["earlier"][0]["value"] == local["data"][VALID]


def test_an_old_result_that_was_right_is_not_measured_again(tmp_path, monkeypatch):
    (row,) = evaluate(tmp_path, FIRST_SAVE, "--data", STORIES / VALID)
    write_jsonl(tmp_path / "results.jsonl", [{k: v for k, v in row.items() if k != "megarun"}])
    monkeypatch.setattr("megarun.jobs.eval.job.load", None)
    assert evaluate(tmp_path, FIRST_SAVE, "--data", STORIES / VALID) == [row]


@pytest.mark.parametrize(("is_own_token", "expected"), [(True, 5), (False, 8)])
def test_pad_targets_do_not_count_unless_they_end_documents(
    model, tmp_path, is_own_token, expected
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    pad = tokenizer.bos_token if is_own_token else tokenizer.eos_token
    edit_json(model / "tokenizer_config.json", pad_token=pad)
    ids = torch.tensor([1, 2, 3, *[tokenizer.convert_tokens_to_ids(pad)] * 3, 4, 5, 6])
    write_indexed(tmp_path / "set", [ids.numpy()])
    (row,) = evaluate(tmp_path / "out", model, "--data", tmp_path / "set", "--seq-length=8")

    is_pad = (ids == ids[3]) & is_own_token
    theirs = twins.load_in_transformers(model)(
        ids.masked_fill(is_pad, 0)[None], labels=ids.masked_fill(is_pad, -100)[None]
    )
    assert row["data"]["set"]["tokens"] == expected
    assert row["data"]["set"]["loss"] == pytest.approx(theirs.loss.item(), abs=1e-4)


def test_eval_measures_the_adapter_that_is_picked(model, tmp_path):
    with_lora(twins.load_in_transformers(model)).save_pretrained(tmp_path / "lora")
    data, loaded = ("--data", STORIES / VALID), ("--adapter", f"a={tmp_path / 'lora'}")
    (merged,) = evaluate(tmp_path / "a", tmp_path / "lora", *data)
    (picked,) = evaluate(tmp_path / "b", model, *data, *loaded, "--adapter=a")
    assert picked["data"][VALID]["loss"] == pytest.approx(merged["data"][VALID]["loss"], abs=1e-4)

    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "On"}])
    for command in (
        ["eval", model, *data, "--out", tmp_path / "b"],
        ["batch", model, source, tmp_path / "o"],
        ["generate", model, "On"],
    ):
        refused = run_megarun(*command, *loaded)
        assert (refused.status, "add --adapter a" in refused.stderr) == (2, True)
    assert results_in(tmp_path / "b") == [picked]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_verify_fails_on_weights_that_are_not_finite(model, value):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.o_proj.weight"][3, 5] = value
        return {name: tensor.clone() for name, tensor in tensors.items()}

    twins.edit_tensors(model, spoil)
    run = run_megarun("verify", model, model)
    assert (run.status, "not finite: 1 in A and 1 in B" in run.stdout) == (1, True)


def test_verify_fails_on_an_export_without_the_vision_tower(tmp_path):
    text = twins.settings_of("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "a")
    assert (
        "all but the language model" in run_megarun("export", tmp_path / "a", tmp_path / "b").stderr
    )
    run = run_megarun("verify", tmp_path / "a", tmp_path / "b")
    assert (run.status, "is only in A" in run.stdout) == (1, True)
    assert run_megarun("verify", tmp_path / "a", tmp_path / "a").status == 0


def test_audit_fails_on_rows_that_it_could_not_compare(tmp_path):
    with megarun.load(FIRST_SAVE) as llm:
        good = llm.generate("On Monday", max_tokens=3, logprobs=0)[0].to_json()
    rollouts = write_jsonl(tmp_path / "r.jsonl", [good, good | {"logprobs": [torch.nan] * 3}])
    run = run_megarun("audit", FIRST_SAVE, rollouts)
    assert (run.status, "1 of 2 rollouts could not be compared" in run.stdout) == (1, True)


@pytest.mark.parametrize(
    "words",
    [
        ["batch", STORIES / "prompts.txt", "gs://bucket/out.jsonl"],
        ["eval", "--data", STORIES / VALID, "--out", "s3://bucket/key"],
        ["score", "data/boook.txt"],
        ["generate", "On", "--ignore-eos", "false"],
        ["generate", "On", "--fp8", "blockwise"],
    ],
)
def test_a_word_is_not_taken_for_what_it_is_not(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_megarun(words[0], FIRST_SAVE, *words[1:]).status == 2
    assert not any(tmp_path.iterdir())


def test_a_digit_in_a_pattern_is_ascii():
    with megarun.load(FIRST_SAVE) as llm:
        (result,) = llm.generate("On Monday", regex=r"\d[\d]", n=50, seed=0)
    assert all(choice.text.isascii() and choice.text.isdigit() for choice in result.choices)


@pytest.mark.slow
def test_machine_code_that_others_could_write_is_not_run(tmp_path):
    program = (
        "import sys, torch; from megarun.ops.cpu.backend import CpuOps;"
        "CpuOps().add(torch.ones(1, 4), torch.ones(1, 4)); print('numba' in sys.modules)"
    )

    def compiles():
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", program], env=variables) == b"True\n"

    assert (compiles(), compiles()) == (True, False)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.chmod(0o666)
    assert compiles()
