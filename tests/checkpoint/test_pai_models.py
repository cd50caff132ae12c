"""What Pai-Megatron-Patch added to Megatron's older layers."""

from argparse import Namespace

import pytest
import torch
import transformers

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.model.layers.attention import AttentionConfig
from megarun.model.rope import LinearScaling
from support import saves
from support.fixtures import LLAMA2

IDS = torch.randint(64, (40,), generator=torch.Generator().manual_seed(0))


def save_as_megatron(model, path, **args):
    encoder, table = {}, {}
    for name, tensor in model.transformer.state_dict().items():
        if name.startswith("word_embeddings"):
            table[name.partition("word_embeddings")[2][1:].replace("layernorm", "norm")] = tensor
        else:
            encoder[name.replace("h.", "layers.", name.startswith("h."))] = tensor
    saves.rename(encoder, "ln_f", "final_layernorm")
    language_model = {"embedding": {"word_embeddings": table}, "encoder": encoder}
    state = {"model": {"language_model": language_model}, "checkpoint_version": 3.0}
    torch.save(state | {"args": Namespace(**args)}, path)


@pytest.mark.slow
@pytest.mark.parametrize("from_norm", [False, True])
def test_bloom_gives_the_logits_of_transformers(tmp_path, from_norm):
    torch.manual_seed(0)
    shared = {"hidden_size": 48, "apply_residual_connection_post_layernorm": from_norm}
    config = transformers.BloomConfig(vocab_size=64, n_layer=2, n_head=6, **shared)
    model = transformers.BloomForCausalLM(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.2)
    save_as_megatron(
        model,
        path := tmp_path / "model.pt",
        num_layers=2,
        num_attention_heads=6,
        max_position_embeddings=64,
        layernorm_epsilon=1e-5,
        position_embedding_type="alibi",
        embed_layernorm=True,
        **shared,
    )
    with megarun.load(path) as llm:
        torch.testing.assert_close(llm.logits(IDS), model(IDS[None]).logits[0], atol=2e-4, rtol=0)


def test_a_normed_head_divides_each_logit_by_its_rows_length():
    lengths = open_checkpoint(LLAMA2.path).weights["output.weight"].read().float().norm(dim=1)
    with megarun.load(LLAMA2.path, dtype="float32", config={"use_normhead": True}) as llm:
        actual = llm.logits(LLAMA2.expected["input_ids"][0])
    torch.testing.assert_close(actual, LLAMA2.expected["logits"][0] / lengths, atol=2e-4, rtol=0)


def test_a_rotary_scale_factor_divides_the_positions_of_pais_own_rotation(tmp_path):
    run = saves.copy_run(LLAMA2, tmp_path)
    saves.edit_args(run, rotary_scale_factor=4)
    with pytest.raises(megarun.MegarunError, match="rotary_scale_factor=4"):
        open_checkpoint(run)
    saves.edit_args(run, use_llama2_rotary_position_embeddings=True)
    assert open_checkpoint(run).config.first(AttentionConfig).rotary.scaling == LinearScaling(4)
