"""Rollouts from transformers, honest and with a planted cause."""

import json
import shutil

import pytest
import torch
import transformers
from pytest import approx

from support.commands import run_megarun
from support.evaluating import scale_weights
from support.serving import Reference


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of three saves. The newest is the trainer's."""
    folder = tmp_path_factory.mktemp("run")
    newest = Reference.write(folder / "checkpoint-3").folder
    for number, factor in ((1, 0.9), (2, 0.95)):
        scale_weights(shutil.copytree(newest, folder / f"checkpoint-{number}"), factor)
    return folder


@torch.no_grad()
def rollouts(save, *warpers):
    """The log-probs are those after `warpers`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(save)
    ids, logprobs = torch.randint(300, (6, 4)), []
    for _ in range(12):
        logits = transformers.LogitsProcessorList(warpers)(ids, model(ids).logits[:, -1])
        drawn = torch.multinomial(logits.softmax(1), 1)
        logprobs.append(logits.log_softmax(1).gather(1, drawn))
        ids = torch.cat([ids, drawn], 1)
    return [
        {"prompt_token_ids": row[:4], "token_ids": row[4:], "logprobs": values}
        for row, values in zip(ids.tolist(), torch.cat(logprobs, 1).tolist(), strict=True)
    ]


def audit(run, tmp_path, rows, *words):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    (tmp_path / "rollouts.jsonl").write_text("\n".join(lines))
    return run_megarun("audit", run, tmp_path / "rollouts.jsonl", *words)


def changing(rows, change):
    return [row | {"logprobs": change(row["logprobs"])} for row in rows]


def noisy(spread):
    return lambda values: (torch.tensor(values) + spread * torch.randn(len(values))).tolist()


COOL = transformers.TemperatureLogitsWarper(0.7)
TOP_K, TOP_P = transformers.TopKLogitsWarper(20), transformers.TopPLogitsWarper(0.8)
PLANTED = {
    "temperature 0.7": ("temperature", lambda save: rollouts(save, COOL)),
    "temperature 1": (
        "temperature",
        lambda save: [row | {"temperature": 0.6} for row in rollouts(save)],
    ),
    "token before": ("shifted", lambda save: changing(rollouts(save), lambda v: [0, *v[:-1]])),
    "token after": ("shifted", lambda save: changing(rollouts(save), lambda v: [*v[1:], 0])),
    "top-k 20": ("filtered", lambda save: rollouts(save, TOP_K)),
    "top-p 0.8": ("filtered", lambda save: rollouts(save, TOP_P)),
    "top-k 20 and top-p 0.8": (
        "filtered",
        lambda save: [row | {"temperature": 0.7} for row in rollouts(save, COOL, TOP_K, TOP_P)],
    ),
    "checkpoint-1": ("other_save", lambda save: rollouts(save.with_name("checkpoint-1"))),
    "checkpoint-2": ("other_save", lambda save: rollouts(save.with_name("checkpoint-2"))),
    "explains the gap": ("unknown", lambda save: changing(rollouts(save), noisy(0.2))),
}


@pytest.mark.parametrize("ending", PLANTED)
def test_a_planted_cause_is_named(ending, run, tmp_path):
    cause, make = PLANTED[ending]
    done = audit(run, tmp_path, make(run / "checkpoint-3"), "--json")
    report = json.loads(done.stdout)
    assert (done.status, report["cause"], report["tokens"]) == (1, cause, 72)
    assert report["detail"].endswith(ending)


def test_answers_of_one_token_give_strict_json(run, tmp_path):
    rows = [
        row | {"token_ids": row["token_ids"][:1], "logprobs": row["logprobs"][:1]}
        for row in rollouts(run / "checkpoint-3", transformers.TemperatureLogitsWarper(0.4))
    ]
    report = json.loads(audit(run, tmp_path, rows, "--json").stdout, parse_constant=pytest.fail)
    assert report["cause"] == "temperature"


def test_honest_rollouts_have_no_cause(run, tmp_path):
    save = run / "checkpoint-3"
    rows = rollouts(save) + [row | {"temperature": 0.7} for row in rollouts(save, COOL)]
    done = audit(run, tmp_path, rows, "--json")
    report = json.loads(done.stdout)
    assert (done.status, report["cause"], report["error"]) == (0, None, approx(1, abs=1e-4))
    assert audit(run, tmp_path, changing(rows, noisy(0.02))).stdout.endswith("They agree.\n")


def test_each_gap_is_reported_and_the_worst_shown_in_its_text(run, tmp_path):
    rows = rollouts(run / "checkpoint-3")
    rows[2]["logprobs"][11] -= 2
    done = audit(run, tmp_path, rows, "--json", "--threshold", 2, "--gaps", tmp_path / "gaps")
    report, tokenizer = json.loads(done.stdout), Reference.write(tmp_path / "model").tokenizer
    assert (done.status, report["error"]) == (0, approx((71 + 7.389056) / 72, abs=1e-4))
    worst = report["worst"][0]
    assert (worst["row"], worst["position"]) == (3, 11)
    assert worst["text"] == tokenizer.decode(rows[2]["token_ids"][11])
    third = json.loads((tmp_path / "gaps").read_text().splitlines()[2])
    assert third["gaps"] == approx([0] * 11 + [-2], abs=1e-4)


def test_bad_rows_are_named_and_skipped(run, tmp_path):
    good = rollouts(run / "checkpoint-3")[0]
    bad = {
        "not valid JSON": "{",
        "has no logprobs": {"prompt_token_ids": [1], "token_ids": [1]},
        "12 token_ids, but 1 logprobs": good | {"logprobs": [0]},
        "has None": good | {"logprobs": [None] * 12},
        "has nan": good | {"logprobs": [float("nan")] * 12},
        "out of range": good | {"prompt_token_ids": [10**6]},
        "the context holds": good | {"prompt_token_ids": [1] * 5000},
        "temperature must be": good | {"temperature": "hot"},
    }
    done = audit(run, tmp_path, [good, *bad.values()], "--json")
    assert (done.status, json.loads(done.stdout)["tokens"]) == (1, 12)
    notice, *lines = done.stderr.splitlines()
    assert notice.startswith("megarun: Running")
    for number, (problem, line) in enumerate(zip(bad, lines, strict=True), 2):
        assert line.startswith(f"Skipped row {number}: ") and problem in line
    assert audit(run, tmp_path, bad.values()).status == 2
