"""Adapters give their trainers' logits, merged or many at once."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import megarun
from megarun import CheckpointError
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.lora import Unfused, fuse
from megarun.model.lora import LowRank
from support import nemo, twins
from support.fixtures import ROOT, Fixture
from support.models import ATTENTION
from support.trainers import PROMPT, SMALL, answer, fresh_answer, saved, with_lora

QWEN3 = Fixture("bridge-qwen3-v08")
IN_FLOAT32 = {"dtype": "float32", **SMALL}


def logprobs(llm, ids, **options):
    """Of every token after each of `ids` but the last."""
    (result,) = llm.generate(ids, max_tokens=1, prompt_logprobs=0, **options)
    return torch.tensor(result.prompt_logprobs[1:])


def assert_both_ways(base, adapter, ids, logits, atol=1e-4):
    """`logits` are the trainer's."""
    with megarun.load(adapter, base=base, **IN_FLOAT32) as llm:
        logits = logits[:, : llm.vocab_size]
        torch.testing.assert_close(llm.logits(ids), logits, atol=atol, rtol=0)
    with megarun.load(base, adapters={"one": adapter}, **IN_FLOAT32) as llm:
        expected = logits.log_softmax(dim=1)[range(len(ids) - 1), ids[1:]]
        torch.testing.assert_close(logprobs(llm, ids, adapter="one"), expected, atol=atol, rtol=0)
        assert (logprobs(llm, ids) - expected).abs().max() > 100 * atol


def peft_pair(folder, case="llama", **settings):
    """A base, an adapter, and PEFT's logits."""
    model = twins.build(case)
    base = saved(model, folder / "base")
    adapted = with_lora(model, **settings)
    logits = twins.logits_in_transformers(adapted, torch.tensor(PROMPT))
    return base, saved(adapted, folder / "adapter"), logits


_LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
_PATTERNS = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*up_proj": 3}}
_ON_ROUTER = {
    "target_modules": [],
    "target_parameters": ["mlp.gate.weight"],
    "alpha_pattern": {"gate.weight": 20},
}


def _on_experts(*stacks):
    return {"target_modules": [], "target_parameters": [f"experts.{each}" for each in stacks]}


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
        ("gemma2", {"use_rslora": True, **_PATTERNS}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("deepseek_v3", {"target_modules": _LATENT}),
        ("qwen3_moe", {}),  # its gate and up are square together
        ("mixtral", {"use_rslora": True}),
        ("qwen2_moe", _on_experts("gate_up_proj")),
        ("qwen2_moe", _on_experts("down_proj")),
        ("qwen2_moe", _ON_ROUTER),
        ("gpt_oss", _on_experts("gate_up_proj", "down_proj")),
        ("llama4_text", _on_experts("gate_up_proj", "down_proj")),
    ],
)
def test_peft(case, settings, tmp_path):
    base, adapter, logits = peft_pair(tmp_path, case, **settings)
    assert_both_ways(base, adapter, PROMPT, logits)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"bias": "all"}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama-3", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama-3", {"target_modules": ["lm_head"]}),
    ],
)
def test_what_peft_changes_outside_the_matrices_can_only_be_merged(case, settings, tmp_path):
    base, adapter, logits = peft_pair(tmp_path, case, **settings)
    with megarun.load(adapter, base=base, **SMALL) as llm:
        torch.testing.assert_close(llm.logits(PROMPT), logits, atol=1e-4, rtol=0)
    with pytest.raises(CheckpointError, match="adapter 'one': it changes more"):
        megarun.load(base, adapters={"one": adapter}, **SMALL)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return peft_pair(tmp_path_factory.mktemp("llama"))[:2]


def edited(adapter, folder, **changes):
    file = shutil.copytree(adapter, folder / "edited") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return file.parent


@pytest.mark.parametrize(
    "change",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"use_new": True}],
    ids=str,
)
def test_other_kinds_of_adapter_are_refused_by_name(change, llama, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        open_checkpoint(edited(llama[1], tmp_path, **change), base=llama[0])


def test_square_experts_from_an_older_peft_are_refused(tmp_path):
    base, adapter, _ = peft_pair(tmp_path, "qwen2_moe", **_on_experts("gate_up_proj"))
    with pytest.raises(CheckpointError, match="which side"):
        open_checkpoint(edited(adapter, tmp_path, peft_version="0.18.1"), base=base)


def test_half_an_adapter_and_a_base_of_another_shape_are_refused(llama, tmp_path):
    file = edited(llama[1], tmp_path) / "adapter_model.safetensors"
    tensors = load_file(file)
    for half in ("lora_A", "lora_B"):
        lost = next(name for name in tensors if half in name)
        save_file({name: t.clone() for name, t in tensors.items() if name != lost}, file)
        with pytest.raises(CheckpointError, match="lora_"):
            open_checkpoint(file.parent, base=llama[0])
    with pytest.raises(CheckpointError, match=r"shape|not one of"):
        open_checkpoint(llama[1], base=QWEN3.path)


def test_the_base_that_an_adapter_names(llama, tmp_path, caplog):
    base, adapter = llama
    with pytest.raises(CheckpointError, match="--base"):
        open_checkpoint(adapter)
    named = edited(adapter, tmp_path / "a", base_model_name_or_path=str(base))
    assert open_checkpoint(named).base == base
    with caplog.at_level(logging.WARNING):
        open_checkpoint(named, base=base)
        assert "trained on" not in caplog.text
        other = edited(adapter, tmp_path / "b", base_model_name_or_path="acme/other-7b")
        open_checkpoint(other, base=base)
    assert "trained on acme/other-7b" in caplog.text


def test_an_update_from_an_adapter_merges_it_with_the_loaded_base(llama, tmp_path):
    base, adapter = llama
    with megarun.load(base, **SMALL) as llm:
        for _ in range(2):
            llm.update(edited(adapter, tmp_path / str(_), base_model_name_or_path="/elsewhere"))
            assert answer(llm) == fresh_answer(adapter, base=base)


def test_adapters_outlast_an_update(llama, tmp_path):
    base, adapter = llama
    other = twins.build("llama").bfloat16()
    with megarun.load(base, adapters={"one": adapter}, **SMALL) as llm:
        llm.update(other.state_dict())
        with megarun.load(saved(other, tmp_path), adapters={"one": adapter}, **SMALL) as fresh:
            assert answer(llm, adapter="one") == answer(fresh, adapter="one")


def test_peft_on_a_megatron_save(tmp_path):
    adapted = with_lora(twins.load_in_transformers(QWEN3.folder / "hf"))
    logits = twins.logits_in_transformers(adapted, torch.tensor(PROMPT))
    assert_both_ways(QWEN3.path, saved(adapted, tmp_path), PROMPT, logits)


@pytest.mark.parametrize("base", [QWEN3.path, QWEN3.folder / "hf"], ids=["megatron", "hf"])
@pytest.mark.parametrize("name", ["bridge-lora", "bridge-canonical"])
def test_bridge(name, base):
    expected = load_file(ROOT / "adapters" / name / "expected.safetensors")
    ids = expected["input_ids"][0].tolist()
    assert_both_ways(base, ROOT / "adapters" / name, ids, expected["logits"][0])


def test_nemo2():
    expected = nemo.LORA.expected
    ids = expected["input_ids"][0].tolist()
    assert_both_ways(nemo.LLAMA.path, nemo.LORA.path, ids, expected["logits"][0])


def test_nemo2_adds_canonical_parts_end_to_end_and_bridge_by_group():
    sizes = {"q": 144, "k": 48, "v": 48}
    parts = {part: LowRank(torch.randn(n, 2), torch.randn(2, 5), 1.5) for part, n in sizes.items()}
    q, k, v = (1.5 * part.up @ part.down for part in parts.values())
    by_group = torch.cat([q[:72], k[:24], v[:24], q[72:], k[24:], v[24:]])
    for is_grouped, expected in ((False, torch.cat([q, k, v])), (True, by_group)):
        up, down, scale = fuse("qkv", Unfused(parts, is_grouped), ATTENTION)
        torch.testing.assert_close(scale * up @ down, expected)


@pytest.mark.parametrize("is_unfused", [False, True])
def test_nemo1_over_two_ranks(is_unfused, tmp_path):
    """PEFT's adapter, laid out as NeMo 1 lays out its own."""
    model = twins.build("llama")
    base, adapted = saved(model, tmp_path / "base"), with_lora(model)
    files = [{}, {}]

    def put(layer, name, down, up, by_inputs=False):
        prefix = f"model.decoder.layers.{layer}.{name}"
        for file, own_down, own_up in zip(files, down.chunk(2, int(by_inputs)), up, strict=True):
            file[f"{prefix}.linear_in.weight"] = own_down.clone()
            file[f"{prefix}.linear_out.weight"] = own_up.clone()

    for index, layer in enumerate(model.model.layers):
        modules = dict(layer.self_attn.named_children()) | dict(layer.mlp.named_children())
        down, up = (
            {
                n[:-5]: getattr(m, half).default.weight.data
                for n, m in modules.items()
                if "proj" in n
            }
            for half in ("lora_A", "lora_B")
        )
        attention, mlp = "self_attention.adapter_layer.lora_", "mlp.adapter_layer.lora_"
        put(index, f"{attention}dense_attention_adapter", down["o"], up["o"].chunk(2), True)
        put(index, f"{mlp}4htoh_adapter", down["down"], up["down"].chunk(2), True)
        for prefix, name, parts in ((attention, "kqv", "qkv"), (mlp, "hto4h", ("gate", "up"))):
            for part in parts:
                down[part].copy_(down[part if is_unfused else parts[0]])
                if is_unfused:
                    own = f"{prefix}unfused_{name}_adapter.{part}_adapter"
                    put(index, own, down[part], up[part].chunk(2))
            if not is_unfused:
                shards = map(torch.cat, zip(*(up[part].chunk(2) for part in parts), strict=True))
                put(index, f"{prefix}{name}_adapter", down[parts[0]], shards)

    config = (
        "tensor_model_parallel_size: 2\nactivation: fast-swiglu\n"
        "peft: {peft_scheme: lora, lora_tuning: {adapter_dim: 4, alpha: 6}}\n"
    )
    members = {"model_config.yaml": config.encode()}
    for rank, file in enumerate(files):
        torch.save(file, tmp_path / "file")
        members[f"mp_rank_0{rank}/model_weights.ckpt"] = (tmp_path / "file").read_bytes()
    logits = twins.logits_in_transformers(adapted, torch.tensor(PROMPT))
    assert_both_ways(base, nemo.pack(members, tmp_path / "lora.nemo"), PROMPT, logits)


def test_an_adapter_of_the_ngram_table_can_only_be_merged(tmp_path):
    """LoRA's term joins a matmul, and a table is only looked up."""
    model = twins.build("qwen4_exp_text")
    base = saved(model, tmp_path / "base")
    adapted = with_lora(model, target_modules=["ngram_embedding"])
    expected = twins.logits_in_transformers(adapted, torch.tensor(PROMPT))
    adapter = saved(adapted, tmp_path / "adapter")

    with megarun.load(adapter, base=base, dtype="float32", **SMALL) as llm:
        torch.testing.assert_close(llm.logits(PROMPT), expected, atol=1e-4, rtol=0)
    with pytest.raises(CheckpointError, match=r"ngram\.table\.weight.*load it alone"):
        megarun.load(base, adapters={"one": adapter}, **SMALL)
