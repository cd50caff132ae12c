"""Decoding with the newer kinds of layer, on random models of about 150M parameters.

python benchmarks/frontier.py [MODEL_TYPE ...]   tokens a second, as a ratio to transformers'
python benchmarks/frontier.py long               a token's cost after 16,000, sparse to dense
python benchmarks/frontier.py cache              the bytes that compressed attention keeps
"""

import sys
import tempfile
import time

import torch
import transformers

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.distributed.collectives import ALONE
from megarun.engine.runner.kv_cache import bytes_per_block, group_of, size_cache
from megarun.ops.cpu.backend import CpuOps
from megarun.settings import Settings

BASE = {"vocab_size": 16384, "hidden_size": 768, "num_hidden_layers": 12, "pad_token_id": None}
BASE |= {"num_attention_heads": 12, "intermediate_size": 3072, "max_position_embeddings": 32768}
EXPERTS = {"moe_intermediate_size": 320, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT = EXPERTS | {"num_attention_heads": 32, "num_key_value_heads": 32, "n_routed_experts": 8}
LATENT |= {"q_lora_rank": 384, "qk_nope_head_dim": 64, "v_head_dim": 64, "first_k_dense_replace": 1}
INDEXER = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
GROUPED = {"num_key_value_heads": 4, "head_dim": 64}
MODELS = {
    "deepseek_v32": LATENT | INDEXER,
    "gemma4_text": GROUPED
    | {"global_head_dim": 128, "num_kv_shared_layers": 4, "vocab_size_per_layer_input": 16384},
    "falcon_h1": GROUPED | {"mamba_n_heads": 16, "mamba_d_state": 128, "mamba_rms_norm": True},
    "mimo_v2_flash": EXPERTS
    | {"num_key_value_heads": 2, "head_dim": 96, "v_head_dim": 64, "n_routed_experts": 12},
    "beam": EXPERTS | GROUPED | {"num_experts": 12},
    "deepseek_v4": INDEXER
    | {"num_attention_heads": 16, "head_dim": 128, "q_lora_rank": 384, "index_topk": 512}
    | {"o_groups": 4, "o_lora_rank": 192, "n_routed_experts": 8, "num_experts_per_tok": 2}
    | {"intermediate_size": 320},
    "qwen4_exp_text": GROUPED
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 320}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "hc_lowrank": 96, "eos_token_id": 0}
    | {"ple_layer_ids": [2], "ngram_vocab_size_base": 10_000, "split_ngram_parts": 1}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    | {"indexer_budget": 2048, "indexer_compress_ratio": 4},
    "kimi_linear": LATENT
    | {"q_lora_rank": None, "num_local_experts": 8, "linear_num_heads": 8, "linear_head_dim": 96},
}
NUM_TOKENS, LONG_CONTEXT = 24, 16_000


def build(model_type, settings, folder):
    config = transformers.AutoConfig.for_model(model_type, **BASE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    return model.float()


def seconds_a_token(generate):
    """The prompt's time is taken out."""

    def seconds(count):
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    generate(4)
    return (seconds(1 + NUM_TOKENS) - seconds(1)) / NUM_TOKENS


def in_megarun(folder, prompt):
    with megarun.load(folder, speculate="off", cache_tokens=2 * LONG_CONTEXT) as llm:
        how = {"temperature": 0, "ignore_eos": True}
        return seconds_a_token(lambda count: llm.generate(prompt, max_tokens=count, **how))


def against_transformers(model_type):
    prompt = torch.randint(BASE["vocab_size"], (1, 32))
    with tempfile.TemporaryDirectory() as folder:
        model = build(model_type, MODELS[model_type], folder)
        own = in_megarun(folder, prompt[0].tolist())
    theirs = seconds_a_token(
        lambda count: model.generate(prompt, max_new_tokens=count, min_new_tokens=count)
    )
    size = model.num_parameters() / 1e6
    print(f"{model_type}, {size:.0f}M: {1 / own:.0f} tokens/s, {theirs / own:.1f}x transformers")


def compressed_cache():
    """What is allocated for a long context, since a block's layout could waste what pools save."""
    num_tokens = 1 << 20
    for kind in "compressed_sparse_attention", "heavily_compressed_attention":
        settings = MODELS["deepseek_v4"] | {"num_hidden_layers": 1, "layer_types": [kind]}
        with tempfile.TemporaryDirectory() as folder:
            build("deepseek_v4", settings, folder)
            config = open_checkpoint(folder).config
        how = Settings(cache_tokens=num_tokens, max_length=num_tokens, max_batch_size=1)
        ops, specs = CpuOps(), config.caches()
        groups, _ = size_cache(config, [], specs, ops, ALONE, how, 1)
        sizes = {
            it: groups[group_of(it, groups)].num_blocks * bytes_per_block(ops, it) for it in specs
        }
        size, windows = (
            sum(sizes[it] for it in specs if bool(it.window) == b) for b in (False, True)
        )
        attention = config.layers[0][0]
        whole = 4 * num_tokens * (attention.head_size + 128 * bool(attention.indexer))
        share = f"1 / {whole / size:.1f} of a key a token"
        print(f"ratio {attention.ratio}: {share}, and {windows / 1e6:.1f} MB of windows")


def sparse_against_dense():
    """With one layer, since the prompt takes far longer than what is measured."""
    prompt, costs = torch.randint(BASE["vocab_size"], (LONG_CONTEXT,)).tolist(), []
    for model_type, own in ("deepseek_v32", INDEXER), ("deepseek_v3", {}):
        with tempfile.TemporaryDirectory() as folder:
            build(model_type, LATENT | own | {"num_hidden_layers": 1, "vocab_size": 1024}, folder)
            costs.append(in_megarun(folder, [token % 1024 for token in prompt]))
    sparse, dense = (1000 * cost for cost in costs)
    print(f"a layer's token: sparse {sparse:.2f} ms, dense {dense:.2f} ms, {sparse / dense:.2f}x")


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or MODELS:
        others = {"long": sparse_against_dense, "cache": compressed_cache}
        others[name]() if name in others else against_transformers(name)
