"""lm-evaluation-harness: megarun's numbers against those of its `hf` model."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

import megarun
from support.commands import run_megarun
from support.evaluating import FIRST_SAVE, STORIES, VALID, evaluate
from support.serving import Reference, megarun_serve

pytestmark = pytest.mark.slow
os.environ["HF_DATASETS_OFFLINE"] = "1"

DOCS = [
    {"question": "On Monday the", "choices": ["baker took", "gulls", "café"], "answer": 0},
    {"question": "The ferry leaves at seven. " * 9, "choices": ["Why", "The"], "answer": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["er", "."], "max_gen_toks": 12},
    },
}


@pytest.fixture(autouse=True)
def skip_listing_packages(monkeypatch):
    """The harness spends seconds on that after every evaluation."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference.write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in DOCS))
    files = {"data_files": {"test": str(folder / "docs.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, config in TASKS.items():
        config = common | {"task": name, "doc_to_text": "question"} | config
        (folder / f"{name}.yaml").write_text(json.dumps(config))
    return folder


def run_harness(model, folder, names=tuple(TASKS), **keywords):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(
        model, tasks=[*names], task_manager=manager, bootstrap_iters=0, **keywords
    )


def answers(found, task):
    responses = [r for sample in found["samples"][task] for r in sample["filtered_resps"]]
    return [value for r in responses for value in (r if isinstance(r, tuple) else [r])]


@pytest.mark.parametrize("is_chat", [False, True])
def test_every_kind_of_task_equals_the_hf_model(reference, tasks, is_chat):
    """The context is short, so that long texts are cut and rolled."""
    from lm_eval.models.huggingface import HFLM

    from megarun.jobs.eval.harness import HarnessModel

    theirs = HFLM(reference.model, tokenizer=reference.tokenizer, max_length=48)
    ours = HarnessModel(reference.folder, max_length=48)
    expected, found = (run_harness(m, tasks, apply_chat_template=is_chat) for m in (theirs, ours))
    ours.llm.close()
    for task in ("choose", "roll"):
        assert answers(found, task) == approx(answers(expected, task), rel=1e-5)
    assert answers(found, "write") == answers(expected, "write")
    assert any(answers(found, "write"))


def test_eval_reports_tasks_without_the_padding_rows_that_its_loss_counts(tasks, tmp_path):
    from megarun.jobs.eval.harness import HarnessModel

    words = "--tasks", "choose,roll", "--include-path", tasks, "--data", STORIES / VALID
    words += "--iterations", ":200", "--num-fewshot", 1
    rows = evaluate(tmp_path, STORIES / "checkpoint", *words)
    for row in rows:
        with megarun.load(row["path"]) as llm:
            expected = run_harness(HarnessModel(llm), tasks, ["choose", "roll"], num_fewshot=1)
        expected = expected["results"]
        assert row["tasks"]["choose"]["acc"] == expected["choose"]["acc,none"]
        bits = expected["roll"]["bits_per_byte,none"]
        assert row["tasks"]["roll"]["bits_per_byte"] == approx(bits, rel=1e-6)
    assert "choose <span>acc" in (tmp_path / "report.html").read_text()


def test_an_edited_task_is_measured_again(tasks, tmp_path):
    config = json.loads((tasks / "choose.yaml").read_text())
    words = FIRST_SAVE, "--tasks", "choose", "--include-path", tmp_path, "--limit", 1
    rows = []
    for target in (0, 1, 2, 2):
        (tmp_path / "choose.yaml").write_text(json.dumps(config | {"doc_to_target": target}))
        rows += evaluate(tmp_path / "out", *words)
    assert sorted(row["tasks"]["choose"]["acc"] for row in rows[:3]) == [0, 0, 1]
    assert rows[2] == rows[3]


def test_a_padding_row_is_never_the_greedy_token():
    from megarun.jobs.eval.harness import HarnessModel

    with megarun.load(FIRST_SAVE) as llm:
        first, second = llm.logits([5])[0].topk(2).indices.tolist()
        model = HarnessModel(llm, padding_ids=range(first, first + 1))
        assert model._loglikelihood_tokens([(("", ""), [5], [second])])[0][1] is True


def test_a_missing_folder_of_tasks_is_named(tmp_path):
    words = "--tasks", "choose", "--include-path", tmp_path / "none", "--out", tmp_path
    assert "takes a folder of tasks" in run_megarun("eval", FIRST_SAVE, *words).stderr


def test_the_harnesss_own_command_line(reference, tasks, tmp_path):
    words = "--model", "megarun", "--model_args", f"path={reference.folder}", "--batch_size", "4"
    words += "--tasks", tasks / "roll.yaml", "--output_path", tmp_path / "found.json"
    subprocess.run([sys.executable, "-m", "megarun.lm_eval", *words], check=True)
    (file,) = tmp_path.glob("found*.json")
    bos, texts = reference.tokenizer.bos_token_id, [doc["question"] for doc in DOCS]
    nats = -sum(sum(reference.logprobs([bos, *reference.encode(text)])) for text in texts)
    measured = json.loads(file.read_text())["results"]["roll"]["bits_per_byte,none"]
    assert measured == approx(nats * 1.442695 / len("".join(texts).encode()), rel=1e-5)


def test_the_manuals_server_command_takes_long_chats(reference, tasks, tmp_path):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    page = (Path(__file__).parents[3] / "docs/eval.md").read_text().replace("\\\n", "")
    words = shlex.split(re.search(r"^lm_eval --model local-completions.*", page, re.M)[0])
    chat = {"apply_chat_template": True, "system_instruction": "The baker counts. " * 300}
    assert 2048 < len(reference.encode(chat["system_instruction"])) < 3900
    with megarun_serve(tmp_path / "log", reference.folder) as server:
        arguments = words[words.index("--model_args") + 1].replace(
            "TOKENIZER", str(reference.folder)
        )
        arguments = arguments.replace("http://127.0.0.1:8000", server.client.url)
        ours = LocalCompletionsAPI.create_from_arg_string(arguments)
        found = run_harness(ours, tasks, ["choose"], limit=1, **chat)
    theirs = HFLM(reference.model, tokenizer=reference.tokenizer)
    expected = run_harness(theirs, tasks, ["choose"], limit=1, **chat)
    assert answers(found, "choose") == approx(answers(expected, "choose"), rel=1e-4)
