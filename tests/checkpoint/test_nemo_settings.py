"""What each NeMo setting means, by NeMo's source, and which are refused."""

import re
from operator import attrgetter

import pytest

from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError
from megarun.model.rope import Llama3Scaling
from megarun.ops.types import Activation
from megarun.text.chat import render_chat
from support.nemo import CORE_DIST, CORE_ZARR, GEMMA, GPT_2B, GZIPPED, LLAMA, edited

LLM = "nemo.collections.llm.gpt.model"
CUSTOM = "mcore_customization_config"


def read(config, name):
    owner = next(each for each in (config, *config.layers[0]) if hasattr(each, name.split(".")[0]))
    return attrgetter(name)(owner)


@pytest.mark.parametrize(
    ("fixture", "changes", "name", "expected"),
    [
        (GZIPPED, {"bias_activation_fusion": False}, "activation", Activation.GELU),
        (
            GZIPPED,
            {"bias_activation_fusion": False, "activation": "approx-gelu"},
            "activation",
            Activation.QUICK_GELU,
        ),
        (GPT_2B, {"activation": "fast-reglu"}, "activation", Activation.RELU),
        (GPT_2B, {"openai_gelu": True}, "activation", Activation.GELU_TANH),
        (GPT_2B, {"rotary_percent": 1.0}, "rotary.num_dims", 8),
        (
            GPT_2B,
            {"normalize_attention_scores": False, "apply_query_key_layer_scaling": False},
            "attention_scale",
            1.0,
        ),
        (
            GPT_2B,
            {"max_position_embeddings": 16, "seq_len_interpolation_factor": 2},
            "context_length",
            32,
        ),
        (CORE_ZARR, {"openai_gelu": True}, "activation", Activation.SILU),  # 1.23 ignores it
        (CORE_DIST, {"openai_gelu": True}, "activation", Activation.GELU_TANH),
        (CORE_DIST, {"normalization": "RMSNorm"}, "layer_norm", False),
        (CORE_DIST, {"window_size": [4, 0]}, "window", 5),
        (CORE_DIST, {CUSTOM: {"window_size": [7, 0], "parallel_attention": True}}, "window", 8),
        (CORE_DIST, {"apply_embedding_scaling": True}, "embedding_scale", 8.0),
        (
            CORE_DIST,
            {"scale_positional_embedding": True},
            "rotary.scaling",
            Llama3Scaling(8, 1, 4, 8192),
        ),
        (GEMMA, {"_target_": f"{LLM}.base.GPTModel"}, "embedding_scale", 1.0),
    ],
)
def test_meaning(fixture, changes, name, expected, tmp_path):
    assert read(open_checkpoint(edited(fixture, tmp_path, changes)).config, name) == expected


@pytest.mark.parametrize(
    ("fixture", "name", "value"),
    [
        *((GPT_2B, "position_embedding_type", kind) for kind in ("sandwich", "kerple", "xpos")),
        (GPT_2B, "transformer_block_type", "gpt_j"),
        (GPT_2B, "headscale", True),
        (GPT_2B, "normalize_attention_scores", False),
        (GPT_2B, "normalization", "scalenorm"),
        (GPT_2B, "activation", "mish"),
        (GPT_2B, "num_layers", 6),
        (GPT_2B, "hidden_size", "${oc.env:HOME}"),
        (GPT_2B, "hidden_size", "${.hidden_size}"),
        (GZIPPED, "activation", "squared-relu"),  # with the fused kernel, NeMo applied none
        (CORE_DIST, "name", "megatron_griffin"),
        (CORE_DIST, "drop_layers", [1]),
        (CORE_DIST, "window_size", [4, 4]),
        (LLAMA, "_target_", f"{LLM}.baichuan.Baichuan2Model"),
        (LLAMA, "_target_", "my_project.LlamaModel"),
        (LLAMA, "config._target_", f"{LLM}.llama.Llama4Experts16Config"),
        (LLAMA, "config.transformer_layer_spec", {"_target_": "my_project.layer"}),
        (LLAMA, "config.activation_func", {"_target_": "torch.nn.functional.mish"}),
        (LLAMA, "config.qk_l2_norm", True),
    ],
)
def test_refused_by_name(fixture, name, value, tmp_path):
    with pytest.raises(CheckpointError, match=re.escape(name.removeprefix("config."))):
        open_checkpoint(edited(fixture, tmp_path, {name: value}))


def test_set_takes_nemos_names():
    overrides = {"seq_len_interpolation_factor": None, "rotary_percentage": 0.5}
    rotary = open_checkpoint(CORE_ZARR.path, config=overrides).config.layers[0][0].rotary
    assert (rotary.num_dims, rotary.base, rotary.scaling) == (8, 1000, None)


@pytest.mark.parametrize(
    ("version", "ids"), [("1.23.0", {"<B>": 350}), ("2.4.0", {"<A>": 350, "<B>": 351})]
)
def test_legacy_sentencepiece_appends_tokens(version, ids, tmp_path):
    changes = {
        "nemo_version": version,
        "tokenizer.sentencepiece_legacy": ...,
        "tokenizer.special_tokens": {"pad_token": "<A>"},
        "tokenizer.additional_special_tokens": ["<B>"],
    }
    checkpoint = open_checkpoint(edited(GPT_2B, tmp_path, changes))
    assert checkpoint.tokenizer.encode("".join(ids)) == list(ids.values())
    assert checkpoint.config.vocab_size == 350 + len(ids)


def test_an_artifact_is_found_by_its_name_on_the_training_machine(tmp_path):
    copy = edited(GPT_2B, tmp_path, {"tokenizer.model": "/gone/multilingual.model"})
    sample = GPT_2B.about["tokenizer"]["samples"][0]
    assert open_checkpoint(copy).tokenizer.encode(sample["text"]) == sample["ids"]


def test_the_null_tokenizer(tmp_path):
    copy = edited(GPT_2B, tmp_path, {"tokenizer": {"library": "null", "vocab_size": 300}})
    tokenizer = open_checkpoint(copy).tokenizer
    assert (tokenizer.encode("7 300"), tokenizer.end_ids) == ([7, 300], {300})


def test_an_unsupported_tokenizer_leaves_token_ids(tmp_path):
    checkpoint = open_checkpoint(edited(GPT_2B, tmp_path, {"tokenizer.library": "tabular"}))
    with pytest.raises(CheckpointError, match=r"tokenizer\.library=tabular.*token ids"):
        checkpoint.tokenizer.encode("text")


def test_chat_markers_make_a_template(tmp_path):
    markers = {"system_turn_start": "<extra_id_0>", "turn_start": "<extra_id_1>"}
    copy = edited(GPT_2B, tmp_path, {"data.chat_prompt_tokens": markers})
    tokenizer = open_checkpoint(copy).tokenizer
    prompt = render_chat(tokenizer, [{"role": "user", "content": "Hi"}])
    assert prompt == "<extra_id_0>System\n\n<extra_id_1>User\nHi\n<extra_id_1>Assistant\n"
    assert {tokenizer.piece(i) for i in tokenizer.end_ids} == {"</s>", "<extra_id_1>"}
