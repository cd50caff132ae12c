"""A family is the same model by every route: its own folder, a trainer's layout, or an update."""

import re
import shutil

import pytest
import torch

import megarun
from megarun.checkpoint.huggingface.equivalent import equivalent_of
from megarun.checkpoint.loader import open_checkpoint
from support import twins
from support.commands import run_megarun
from support.fixtures import ALL_FIXTURES, LLAMA3, MODERN, Fixture
from support.saves import assert_gives_logits, iteration_of
from support.trainers import SMALL, megatron_tensors

BRIDGE_SAVES = [each for each in (*ALL_FIXTURES, *MODERN) if "bridge-" in each.name]
BRIDGE_SAVES += [Fixture(f"frontier/bridge-{name}") for name in ("dsv4-ep2", "qwen4exp-tp2")]
# Megatron's names for the modules of a transformers layer. Converters copy values as they are.
MODULES = {
    "input_layernorm": "input_layernorm",
    "self_attn.o_proj": "self_attention.linear_proj",
    "self_attn.q_norm": "self_attention.q_layernorm",
    "self_attn.k_norm": "self_attention.k_layernorm",
    "self_attn.q_a_proj": "self_attention.linear_q_down_proj",
    "self_attn.q_a_layernorm": "self_attention.q_layernorm",
    "self_attn.q_b_proj": "self_attention.linear_q_up_proj",
    "self_attn.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    "self_attn.kv_a_layernorm": "self_attention.kv_layernorm",
    "self_attn.kv_b_proj": "self_attention.linear_kv_up_proj",
    "self_attn.indexer.wq_b": "self_attention.core_attention.indexer.linear_wq_b",
    "self_attn.indexer.wk": "self_attention.core_attention.indexer.linear_wk",
    "self_attn.indexer.k_norm": "self_attention.core_attention.indexer.k_norm",
    "self_attn.indexer.weights_proj": "self_attention.core_attention.indexer.linear_weights_proj",
    "pre_feedforward_layernorm": "pre_mlp_layernorm",
    "post_feedforward_layernorm": "mlp.linear_fc2.post_layernorm",
    "mlp.gate": "mlp.router",
    "mlp.c_fc": "mlp.linear_fc1",
    "mlp.c_proj": "mlp.linear_fc2",
}
# Megatron Core cannot build the first, and real saves stand for the others below.
NOT_CONVERTED = (
    "gpt2|gpt_neox|gpt_bigcode|phi3|glm4$|bloom|falcon|gpt_oss|llama4|qwen3_5|qwen3_next|nemotron_h"
    "|mimo_v2|gemma4|beam|apertus|kimi_linear|deepseek_v4|qwen4"
)
CONVERTED = [
    case
    for case in twins.CASES
    if not re.match(NOT_CONVERTED, twins.settings_of(case)["model_type"])
    if twins.settings_of(case).get("rope_interleave", True)  # Megatron's MLA has no other way
]


def under_megatrons_names(model):
    state, config = dict(model.state_dict()), model.config
    tensors = {
        "embedding.word_embeddings.weight": state.pop("model.embed_tokens.weight"),
        "output_layer.weight": state.pop("lm_head.weight"),
    }
    has_post_norms = any("post_feedforward" in name for name in state)
    after_attention = "self_attention.linear_proj.post_layernorm"
    modules = MODULES | {
        "post_attention_layernorm": after_attention if has_post_norms else "pre_mlp_layernorm"
    }
    for name, tensor in state.items():
        if name.startswith("model.norm."):
            tensors[name.replace("model.norm", "decoder.final_layernorm")] = tensor
            continue
        layer, rest = re.fullmatch(r"model\.(layers\.\d+)\.(.*)", name).groups()
        module, _, kind = rest.rpartition(".")
        mlp = re.sub(r"shared_\w+", "shared_experts", module.rpartition(".")[0])
        if module == "self_attn.q_proj" and name.replace("q_proj", "k_proj") in state:
            parts = [state[name.replace("q_proj", f"{each}_proj")] for each in "qkv"]
            groups = [part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts]
            found = {f"self_attention.linear_qkv.{kind}": torch.cat(groups, 1).flatten(0, 1)}
        elif module == "self_attn.q_proj":
            found = {f"self_attention.linear_q_proj.{kind}": tensor}
        elif module.endswith((".k_proj", ".v_proj", ".gate_proj")):
            found = {}
        elif module.endswith(".up_proj"):
            gate = state.get(name.replace("up_proj", "gate_proj"), tensor[:0])
            found = {f"{mlp}.linear_fc1.{kind}": torch.cat([gate, tensor])}
        elif module.endswith(".down_proj"):
            found = {f"{mlp}.linear_fc2.{kind}": tensor}
        elif module == "mlp.experts":
            number = 1 if kind == "gate_up_proj" else 2
            found = {f"{module}.{i}.linear_fc{number}.weight": it for i, it in enumerate(tensor)}
        elif kind == "e_score_correction_bias":
            found = {"mlp.router.expert_bias": tensor.flatten()}
        elif module == "mlp.shared_expert_gate":
            found = {"mlp.shared_experts.gate_weight": tensor}
        else:
            found = {f"{modules[module]}.{kind}": tensor}
        tensors |= {f"decoder.{layer}.{own}": part.clone() for own, part in found.items()}
    return tensors


def save_rank(folder, tensors, file="model_optim_rng.pt"):
    (folder / "mp_rank_00").mkdir(parents=True)
    torch.save({"model": tensors, "checkpoint_version": 3.0}, folder / "mp_rank_00" / file)


def state_of(model, folder):
    """Sarvam's twin is built on GLM's class, and has Sarvam's own names only once it is saved."""
    if folder.name != "sarvam_moe":
        return model.state_dict()
    model.save_pretrained(folder)
    return twins.load_file(folder / "model.safetensors")


def build(case):
    # Megatron builds these families' second norms with Transformer Engine's own epsilon.
    if re.match("gemma2|gemma3|exaone4", case):
        return twins.build(case, rms_norm_eps=1e-5)
    # Its latent norms take the model's epsilon, and those of transformers take this one.
    if "kv_lora_rank" in twins.settings_of(case):
        return twins.build(case, rms_norm_eps=1e-6)
    return twins.build(case)


def assert_is(llm, model):
    ids = twins.token_ids()
    expected = twins.logits_in_transformers(model, ids)
    torch.testing.assert_close(llm.logits(ids), expected, atol=2e-4, rtol=0)


def halved(tensors):
    return {name: it * 0.5 if it.is_floating_point() else it for name, it in tensors.items()}


def other_weights(folder, case):
    """A model of the same shape, so that only a whole update gives the right logits."""
    model = build(case).requires_grad_(False)
    for tensor in {t.data_ptr(): t for t in model.state_dict().values()}.values():
        tensor *= 0.5 if tensor.is_floating_point() else 1
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", twins.CASES)
def test_transformers_names_in_each_layout_and_in_an_update(case, tmp_path):
    model = build(case)
    places = {
        "verl": "global_step_5/actor/huggingface",
        "nemo-rl": "step_5/policy/weights/model/consolidated",
        "swift": "checkpoint-5",
    }
    for trainer, place in places.items():
        model.save_pretrained(tmp_path / trainer / place)
        twins.assert_matches(tmp_path / trainer / place.partition("/")[0], model, **SMALL)

    with megarun.load(other_weights(tmp_path / "other", case), **SMALL) as llm:
        llm.update(state_of(model, tmp_path / case))
        assert_is(llm, model)


@pytest.mark.parametrize("case", CONVERTED)
def test_megatrons_names_in_each_layout_and_in_an_update(case, tmp_path):
    model = build(case)
    tensors = under_megatrons_names(model)

    save_rank(tmp_path / "verl/global_step_5/actor/model", tensors, "model.pt")
    model.config.save_pretrained(tmp_path / "verl/global_step_5/actor/huggingface")
    save_rank(tmp_path / "converted/release", tensors)
    model.config.save_pretrained(tmp_path / "converted")
    for path in ("verl/global_step_5", "converted/release"):
        twins.assert_matches(tmp_path / path, model, **SMALL)

    for start in (other_weights(tmp_path / "other", case), tmp_path / "converted/release"):
        with megarun.load(start, **SMALL) as llm:
            for source in (tensors, state_of(model, tmp_path / case)):
                llm.update(tmp_path / "other")
                llm.update(source)
                assert_is(llm, model)


@pytest.mark.parametrize("fixture", BRIDGE_SAVES, ids=lambda fixture: fixture.name)
def test_a_real_save_gives_its_writers_logits_by_every_route(fixture, tmp_path):
    # These two are built with Transformer Engine's epsilon, which no config.json can state.
    if re.search("gemma3|exaone4", fixture.name):
        flags = [
            "--set",
            "post_norm_epsilon=1e-6" if "gemma3" in fixture.name else "norm_epsilon=1e-5",
        ]
    else:
        flags = []
    exported = tmp_path / "hf"
    assert run_megarun("export", fixture.path, exported, *flags).status == 0

    actor = tmp_path / "verl/global_step_5/actor"
    shutil.copytree(exported, actor / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    without_config = shutil.ignore_patterns("run_config.yaml")
    shutil.copytree(iteration_of(fixture.path), actor / "dist_ckpt", ignore=without_config)
    shutil.copytree(fixture.path, tmp_path / "nemo-rl/step_5/policy/weights")
    for run in ("verl", "nemo-rl"):
        assert_gives_logits(tmp_path / run, fixture, **SMALL)

    ids, expected = fixture.expected["input_ids"][0], fixture.expected["logits"][0]
    theirs = twins.load_file(exported / "model.safetensors")
    for start in (fixture.path, tmp_path / "verl", exported):
        with megarun.load(start, dtype="float32", **SMALL) as llm:
            before = llm.logits(ids)
            if not flags:
                torch.testing.assert_close(before, expected, atol=2e-4, rtol=0)
            for source in (theirs, megatron_tensors(fixture)):
                llm.update(halved(source))
                llm.update(source)
                torch.testing.assert_close(llm.logits(ids), before, atol=2e-5, rtol=0)


def test_a_table_of_ngrams_comes_to_an_update_in_shards(tmp_path):
    model = build("qwen4_exp_text")
    model.save_pretrained(tmp_path / "new")
    tensors = twins.load_file(tmp_path / "new/model.safetensors")
    with megarun.load(other_weights(tmp_path / "other", "qwen4_exp_text"), **SMALL) as llm:
        with pytest.raises(megarun.MegarunError, match=r"lack .*ngram_embedding"):
            llm.update({name: it for name, it in tensors.items() if ".shard_0." not in name})
        llm.update(reversed(tensors.items()))
        assert_is(llm, model)


def test_a_save_of_glm_5_takes_glms_order_of_rows_and_not_deepseeks():
    """The two have the same maths and names, so an update would not show the mistake."""
    path, epsilon = Fixture("frontier/bridge-glm5-tp2").path, "attention_latent_norm_epsilon"
    checkpoint = open_checkpoint(path, config={epsilon: 1e-6})
    assert equivalent_of(checkpoint).family.model_type == "glm_moe_dsa"


def test_latent_norms_under_a_config_json_take_megatrons_epsilon(tmp_path):
    fixture, actor = Fixture("frontier/bridge-glm5-tp2"), tmp_path / "global_step_5/actor"
    flags = ["--set", "attention_latent_norm_epsilon=1e-6"]
    assert run_megarun("export", fixture.path, tmp_path / "hf", *flags).status == 0
    shutil.copytree(tmp_path / "hf", actor / "huggingface", ignore=lambda *_: ["model.safetensors"])
    shutil.copytree(
        iteration_of(fixture.path), actor / "dist_ckpt", ignore=lambda *_: ["run_config.yaml"]
    )
    ids, expected = fixture.expected["input_ids"][0], fixture.expected["logits"][0]
    theirs = twins.load_file(tmp_path / "hf/model.safetensors")
    for start in (actor.parent, fixture.path):
        with megarun.load(start, dtype="float32", **SMALL) as llm:
            llm.update(halved(theirs))
            llm.update(theirs)
            torch.testing.assert_close(llm.logits(ids), expected, atol=2e-5, rtol=0)
    assert run_megarun("export", actor.parent, tmp_path / "again", *flags).status == 0


def test_names_that_two_families_order_differently_need_a_config(tmp_path):
    interleaved = {"rotary_interleaved": True}
    tensors = {"model.layers.0.self_attn.q_proj.weight": torch.zeros(1, 1)}
    with (
        megarun.load(LLAMA3.path, config=interleaved, **SMALL) as llm,
        pytest.raises(megarun.CheckpointError, match=r"LlamaForCausalLM or of Ernie4_5"),
    ):
        llm.update(tensors)
