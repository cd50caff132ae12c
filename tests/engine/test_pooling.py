"""Classifiers, critics and hidden states, against transformers."""

import pytest
import torch
import transformers
from transformers import AutoModel
from transformers import AutoModelForSequenceClassification as SequenceClassifier
from transformers import AutoModelForTokenClassification as TokenClassifier

import megarun
from megarun import CheckpointError, OptionError
from megarun.checkpoint.loader import open_checkpoint
from megarun.engine.frontend import pooling
from megarun.jobs.verify import compare_checkpoints
from support import backends, saves, twins
from support.commands import run_megarun
from support.fixtures import LLAMA3, QWEN2
from support.models import run_on
from support.trainers import PROMPT, SMALL, saved

PAD = 5
PROMPTS = [PROMPT, [*PROMPT[:7], PAD, PAD], [PAD]]


def build(kind, case="llama-3", **changes):
    settings = twins.settings_of(case) | {"pad_token_id": PAD, "num_labels": 3} | changes
    model = kind.from_config(transformers.AutoConfig.for_model(**settings))
    return twins.randomized(model).requires_grad_(False)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["llama-3", "gpt2", "gemma2", "qwen2_moe"])
@pytest.mark.parametrize(
    ("kind", "how"), [(SequenceClassifier, "last"), (TokenClassifier, "all")], ids=["seq", "token"]
)
def test_a_classifier_gives_transformers_logits(case, kind, how, tmp_path):
    model = build(kind, case)
    with megarun.load(saved(model, tmp_path), **SMALL) as llm:
        for prompt, actual in zip(PROMPTS, llm.classify(PROMPTS, how), strict=True):
            assert_close(actual, model(torch.tensor([prompt])).logits[0])
        for call in (llm.generate, llm.score, llm.logits):
            with pytest.raises(OptionError, match="classifier, so it cannot generate"):
                call(PROMPT)


@pytest.mark.parametrize("kind", [AutoModel, transformers.AutoModelForCausalLM])
def test_embeddings_are_the_final_hidden_states(kind, tmp_path):
    model = build(kind, tie_word_embeddings=False)
    hidden = model.base_model(torch.tensor([PROMPT])).last_hidden_state[0]
    with megarun.load(saved(model, tmp_path), **SMALL) as llm:
        for how, expected in {"last": hidden[-1], "mean": hidden.mean(0), "all": hidden}.items():
            assert_close(llm.embed(PROMPT, how, normalize=False)[0], expected)
            assert_close(llm.embed(PROMPT, how)[0], torch.nn.functional.normalize(expected, dim=-1))
        with pytest.raises(OptionError, match="no reward, value or classifier head"):
            llm.classify(PROMPT)
        with pytest.raises(OptionError, match="pooling"):
            llm.embed(PROMPT, "first")


@pytest.mark.parametrize("case", ["llama-3", "gpt2"])
@pytest.mark.parametrize("kind", [SequenceClassifier, TokenClassifier, AutoModel])
def test_an_export_is_the_same_model_in_transformers(kind, case, tmp_path):
    model, ids = build(kind, case, tie_word_embeddings=False), torch.tensor([PROMPTS[1]])
    source, exported = saved(model, tmp_path / "in"), tmp_path / "out"
    assert "Wrote" in run_megarun("export", source, exported).stderr
    assert_close(kind.from_pretrained(exported)(ids)[0].detach(), model(ids)[0])
    assert compare_checkpoints(open_checkpoint(source), open_checkpoint(exported)).is_same
    refused = run_megarun("export", source, tmp_path / "x", "--format=megatron")
    assert "keeps its head" in refused.stderr
    if kind is not AutoModel:
        list(model.parameters())[-1].add_(1)
        other = open_checkpoint(saved(model, tmp_path / "other"))
        (gap,) = compare_checkpoints(open_checkpoint(source), other).tensors
        assert gap.name.startswith("head.")


def test_a_language_model_that_lost_its_output_is_no_backbone(tmp_path):
    saved(build(transformers.AutoModelForCausalLM, tie_word_embeddings=False), tmp_path)
    twins.edit_tensors(tmp_path, lambda all: {n: t for n, t in all.items() if "lm_head" not in n})
    with pytest.raises(CheckpointError, match="missing"):
        megarun.load(tmp_path, **SMALL)


def test_the_same_bits_chunked_cached_and_beside_generation():
    with megarun.load(LLAMA3.path, **SMALL) as llm:
        alone = [llm.embed(PROMPT, how)[0] for how in ("last", "mean", "all")]
    with megarun.load(LLAMA3.path, **SMALL, max_step_tokens=16) as llm:
        options = megarun.Options(max_tokens=9, prompt_logprobs=2, seed=1)
        tasks = [llm.frontend.generate(PROMPT, options)]
        for how in ("last", "mean", "all"):
            tasks.append(pooling.embed(llm.frontend, PROMPT, how, True, megarun.Options()))
        generated, *among = (task.result() for task in llm.driver.run(tasks))
        assert [generated] == llm.generate(PROMPT, options)
        assert all(map(torch.equal, alone, map(torch.from_numpy, among)))
        assert torch.equal(alone[0], llm.embed(PROMPT)[0]) and llm.stats.num_cache_hit_tokens


@pytest.mark.parametrize(
    "layout", [{}, pytest.param({"tp": 2, "pp": 2}, marks=pytest.mark.slow)], ids=str
)
def test_an_update_replaces_the_head(layout, tmp_path):
    old, new = (build(TokenClassifier, num_labels=1) for _ in range(2))
    new.score.weight.neg_(), new.score.bias.add_(1)
    with megarun.load(saved(old, tmp_path / "old"), **SMALL, **layout) as llm:
        for source, model in ((new.state_dict(), new), (tmp_path / "old", old)):
            llm.update(source)
            assert_close(llm.classify(PROMPT, "all")[0], model(torch.tensor([PROMPT])).logits[0])
        with pytest.raises(CheckpointError, match=r"head\.weight"):
            llm.update(new.base_model.state_dict(prefix="model."))
        with pytest.raises(CheckpointError, match="another head"):
            llm.update(saved(build(TokenClassifier, num_labels=2), tmp_path / "wider"))


def test_a_megatron_critic(tmp_path):
    """Its value is one token's logit in the real save, plus a bias. Every rank has the whole."""
    run, token_id = saves.copy_run(QWEN2, tmp_path), 3
    weights = open_checkpoint(QWEN2.path).weights
    row = weights.get("output.weight", weights["embedding.weight"]).read()[token_id : token_id + 1]

    def make_critic(state):
        if any("final_layernorm" in name for name in state["model"]):
            state["model"]["output_layer.weight"] = row.clone()
            state["model"]["output_layer.bias"] = torch.ones(1, dtype=row.dtype)

    saves.edit_states(run, make_critic)
    with megarun.load(run, dtype="float32", **SMALL) as llm:
        values = torch.stack(llm.classify(QWEN2.expected["input_ids"], "all"))
        assert_close(values, 1 + QWEN2.expected["logits"][..., token_id : token_id + 1])
        with pytest.raises(OptionError, match="critic"):
            llm.generate(PROMPT)
    run_megarun("export", run, tmp_path / "out")
    model = TokenClassifier.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert_close(model(QWEN2.expected["input_ids"]).logits.detach(), values)


@pytest.mark.parametrize("backend", [backends.INTERPRETED[1], *backends.ON_GPU])
def test_a_head_of_one_row_on_the_gpus_kernels(backend, tmp_path):
    model = build(TokenClassifier, num_labels=1)
    checkpoint = open_checkpoint(saved(model, tmp_path))
    with run_on(backends.make_ops(backend), checkpoint) as llm:
        llm.frontend.head = checkpoint.head
        actual, expected = llm.classify([1, 2, 3], "all"), model(torch.tensor([[1, 2, 3]])).logits
        torch.testing.assert_close(actual[0], expected[0], atol=0.1, rtol=0.05)
