"""The jobs on models with residual streams, tables of integers and caches of rows."""

from dataclasses import replace

import pytest
import torch
from pytest import approx

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.bench import Costs, Hardware, Lengths, Workload
from megarun.jobs.diff.changes import diff_checkpoints, relative_change
from megarun.jobs.stored import fingerprint
from megarun.jobs.verify import compare_checkpoints
from megarun.tensors import in_memory
from support.commands import run_megarun
from support.evaluating import evaluate, write_indexed
from support.fixtures import Fixture

DSV4, QWEN4 = Fixture("frontier/bridge-dsv4-ep2"), Fixture("frontier/bridge-qwen4exp-tp2")
MULTIPLIERS = "layers.2.ngram.multipliers"
both = pytest.mark.parametrize("fixture", [DSV4, QWEN4], ids=lambda each: each.name)


def edited(model, edit, names):
    changed = {name: in_memory(edit(model.weights[name].read())) for name in names}
    return replace(model, weights={**model.weights, **changed})


@both
def test_tables_of_integers_do_not_swamp_a_diff(fixture):
    model = open_checkpoint(fixture.path)
    trained = [name for name, it in model.weights.items() if it.dtype.is_floating_point]
    diff = diff_checkpoints(model, edited(model, lambda values: values.float() * 1.25, trained))
    assert (relative_change(diff.changes), diff.notes) == (approx(0.25), [])


def test_the_last_bit_of_an_integer_shows():
    model = open_checkpoint(QWEN4.path)
    first, second = (
        edited(model, lambda values, add=add: torch.full_like(values, 2**40 + add), [MULTIPLIERS])
        for add in (1, 3)
    )
    assert fingerprint(first)["weights"] != fingerprint(second)["weights"]
    assert MULTIPLIERS in diff_checkpoints(first, second).notes[0]
    assert [gap.name for gap in compare_checkpoints(first, second).tensors] == [MULTIPLIERS]


@both
def test_a_mean_keeps_the_integers(fixture):
    with megarun.load(fixture.path) as one, megarun.load([fixture.path] * 2) as mean:
        assert torch.equal(one.logits([5, 6, 7, 8, 9]), mean.logits([5, 6, 7, 8, 9]))


@pytest.mark.parametrize(
    ("fixture", "values"),
    [
        # Three windows of 7; 4 chosen pools, of 64 that are indexed; and 2 pools of 128 tokens.
        (DSV4, (3 * 7 + 4 + 2) * 16 + 64 * 16),
        # Twice: 4 chosen blocks of 4 tokens with 2 heads' keys and values, of 64 that are indexed.
        (QWEN4, 2 * (4 * 4 * 2 * 32 + 64 * 8)),
    ],
    ids=["dsv4", "qwen4"],
)
def test_benchs_limit_counts_the_rows_that_the_256th_token_reads(fixture, values):
    config, workload = open_checkpoint(fixture.path).config, Workload([Lengths(255, 2)])
    slow_memory = Hardware("slow memory", 1, 1e30, "bfloat16")
    with_cache, without = (
        Costs(config, lambda weight: 2, size).least_seconds(workload, slow_memory)
        for size in (1, 0)
    )
    assert with_cache - without == approx(values)


@both
def test_documents_are_masked_by_the_index_and_not_by_a_mask(fixture, tmp_path):
    documents = [list(range(5, 16)), list(range(20, 42))]
    words = fixture.path, "--data", write_indexed(tmp_path / "set", documents), "--seq-length", 32
    (row,) = evaluate(tmp_path / "out", *words, "--inter-document-masking")
    # The first document's last token predicts the second's first.
    with megarun.load(fixture.path, config={"keep_padding_rows": True}) as llm:
        scores = llm.score([[*documents[0], 20], documents[1]])
    assert row["data"]["set"]["loss"] == approx(-sum(it.log_likelihood for it in scores) / 32)
    refused = run_megarun("eval", *words, "--reset-attention-mask", "--out", tmp_path / "other")
    assert (refused.status, "or pooled keys" in refused.stderr) == (2, True)
