"""Where a save can tell how it was trained, that decides. Where it cannot, it is refused."""

import json
import re
import shlex
import shutil

import pytest
import torch
import yaml

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.saved_settings import is_about_training
from support import twins
from support.commands import run_megarun
from support.evaluating import STORIES, VALID, copy_run, evaluate, megatrons_loss
from support.fixtures import BRIDGE, GPT3, QWEN3
from support.hub import mock_hub
from support.saves import copy_run as copy_fixture
from support.saves import edit_args, edit_states, iteration_of
from support.trainers import with_lora

# What Megatron-LM 0.21 added for logging, data, the optimizer and communication.
NEW_IN_021 = """
    async_write_results_mp_mode batch_invariant_peer_tp_size check_optimizer_step_success
    coordinator_host create_separate_param_all_gather_groups cross_entropy_mxfp8_grad data_sharding
    disagg_kv_transport_backend eval_empty_cuda_cache expert_num_distributed_optimizer_instances
    external_gpu_device_mapping fine_grained_offloading_buffer_size_gib max_seq_length_per_sample
    max_steps msc_prefetch_depth muon_split_mla_qkv muon_split_qkv_per_head offline_distillation
    overlap_outer_communication persistent_workers pin_memory rl_rollout_only
    skip_sync_grad_norm_across_mp spiky_loss_factor step_lr_rescale_schedule
    step_lr_rescale_warmup_samples student_load teacher_save tensor_metrics wandb_run_id
""".split()
ABOUT_MATHS = """
    attention_wobble_scale attention_log_scale data_dependent_decay use_logn_attn logit_scale
    residual_multiplier parallel_block kv_cache_sharing fused_gate_clamp rope_impl
""".split()


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path, 400)


def generate(model, *flags):
    return run_megarun("generate", model, "On Monday the baker", "--max-tokens=2", *flags)


def offered_flags(refusal):
    """Each choice, as the words that a user would paste."""
    assert refusal.status == 2
    lines = re.findall(r"(?m)^  (--\S+ \S+)", refusal.stderr)
    return [shlex.split(line) for line in lines]


def loss_of(run, out, *flags):
    (row,) = evaluate(out, run, "--data", STORIES / VALID, *flags)
    return row["data"][VALID]["loss"]


def is_megatrons(loss):
    return loss == pytest.approx(megatrons_loss(STORIES, 400)["loss"], abs=1e-5)


def test_new_arguments_about_training_need_no_list():
    assert [name for name in NEW_IN_021 if not is_about_training(name)] == []
    vague = "nope_interval swa_interval total_ut_steps logit_scale_init num_loop_iters conv_kernel"
    assert [name for name in (*ABOUT_MATHS, *vague.split()) if is_about_training(name)] == []


def test_an_unknown_setting_that_is_on_is_refused_until_it_is_named(run, monkeypatch):
    edit_args(run, wandb_team="crew", use_wobble=False, wobble_path=None, wobble=0, mode="none")
    assert generate(run).status == 0

    edit_args(run, wobble_scale=0.25, use_wobble=True)
    (flags,) = offered_flags(generate(run))
    assert flags == ["--ignore-settings", "use_wobble,wobble_scale"]
    assert generate(run, *flags).status == 0
    assert "wobble_scale" in generate(run, "--ignore-settings=use_wobble").stderr
    megarun.load(run, ignore_settings=["use_wobble", "wobble_scale"]).close()
    monkeypatch.setenv("MEGARUN_IGNORE_SETTINGS", "wobble_scale, use_wobble")
    assert generate(run).status == 0


def test_an_update_is_held_to_the_same_rule(run):
    edit_args(run, wobble_scale=0.25)
    with (
        megarun.load(STORIES / "checkpoint") as llm,
        pytest.raises(megarun.CheckpointError, match="wobble_scale"),
    ):
        llm.update(run)
    with megarun.load(STORIES / "checkpoint", ignore_settings="wobble_scale") as llm:
        llm.update(run)


@pytest.mark.parametrize("name", ["wobble_scale", "wide_residual"])
def test_inspect_shows_a_setting_that_is_refused(run, name):
    edit_args(run, **{name: True})
    shown, as_json = run_megarun("inspect", run), run_megarun("inspect", run, "--json")
    assert (shown.status, as_json.status, generate(run).status) == (0, 0, 2)
    assert name in shown.stdout
    assert name in json.loads(as_json.stdout)["refusals"][0]


def test_a_forks_rope_theta_is_read(run, tmp_path):
    assert not is_megatrons(loss_of(run, tmp_path / "a", "--set=rotary_base=1e6"))
    edit_args(run, rope_theta=1e6)
    assert loss_of(run, tmp_path / "b") == loss_of(run, tmp_path / "a", "--set=rotary_base=1e6")

    edit_args(run, rotary_base=500)
    choices = offered_flags(generate(run))
    assert choices == [["--set", "rotary_base=500"], ["--set", "rotary_base=1000000.0"]]


@pytest.mark.parametrize(
    ("changes", "unscaled"),
    [
        ({"rotary_seq_len_interpolation_factor": 4}, "seq_len_interpolation_factor=1"),
        ({"use_rope_scaling": True, "rope_scaling_factor": 32.0}, "rope_scaling_factor=8"),
    ],
)
def test_a_factor_that_the_stock_script_never_applied(run, tmp_path, changes, unscaled):
    edit_args(run, **changes)
    stock, fork = offered_flags(generate(run))
    assert stock == ["--set", unscaled]
    assert generate(run, *fork).status == 0
    if "interpolation" in unscaled:
        assert is_megatrons(loss_of(run, tmp_path / "out", *stock))

    edit_args(run, consumed_train_samples=0)  # as a converter leaves it
    assert generate(run).status == 0
    recent = copy_fixture(QWEN3, tmp_path)
    edit_args(recent, consumed_train_samples=8, **changes)
    assert generate(recent).status == 0


def test_a_setting_that_the_save_lacks_is_not_guessed(run):
    edit_states(run, lambda state: delattr(state["args"], "rotary_base"))
    default, _ = offered_flags(generate(run))
    assert default == ["--set", "rotary_base=10000.0"]
    assert generate(run, *default).status == 0


def test_two_saved_files_that_disagree(run):
    config = {"model": {"rotary_base": 500}, "train": None}
    (iteration_of(run) / "run_config.yaml").write_text(yaml.safe_dump(config))
    assert ["--set", "rotary_base=500"] in offered_flags(generate(run))
    assert "in run_config.yaml" not in generate(run, "--set=rotary_base=500").stderr


def test_custom_code_is_refused_unless_it_is_the_familys_own(tmp_path):
    twins.build("llama").save_pretrained(tmp_path)

    def name_class(name):
        classes = {"AutoModelForCausalLM": f"modeling.{name}"}
        twins.edit_config(tmp_path, lambda config: config | {"auto_map": classes})
        return run_megarun("generate", tmp_path, "1 2", "--max-tokens=1")

    assert name_class("LlamaForCausalLM").status == 0
    assert offered_flags(name_class("MyForCausalLM")) == [["--ignore-settings", "auto_map"]]


def test_another_models_tokenizer_is_not_taken_for_one_that_has_moved(run, tmp_path):
    edit_args(run, tokenizer_model="/data/stories/tokenizer")
    assert generate(run).status == 0

    shutil.rmtree(tmp_path / "tokenizer")
    shutil.copytree(GPT3.folder / "tokenizer", tmp_path / "tokenizer")
    refused = generate(run)
    assert (refused.status, "385 to 512" in refused.stderr) == (2, True)
    assert generate(run, "--tokenizer", tmp_path / "tokenizer").status == 0


@pytest.mark.parametrize("path", ["data/stories", "tokenizer", "my-team/tokenizer", "stories_bpe"])
def test_a_saved_path_is_not_sent_to_the_hub(run, tmp_path, monkeypatch, path):
    shutil.rmtree(tmp_path / "tokenizer")
    edit_args(run, tokenizer_model=path)
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        assert open_checkpoint(run).tokenizer.kind == "none"
    assert not hub.requests


def test_padding_rows_are_not_sampled_for_want_of_a_tokenizer(run, tmp_path):
    shutil.rmtree(tmp_path / "tokenizer")
    with megarun.load(run) as llm:
        assert llm.score([[1, 2, 3]])[0].log_likelihood < 0
        with pytest.raises(megarun.OptionError, match="--set vocab_size=N"):
            llm.generate([1, 2, 3])
    with megarun.load(run, config={"vocab_size": 475}) as llm:
        (result,) = llm.generate([1, 2, 3], max_tokens=40, temperature=1e4, ignore_eos=True)
    assert max(result.token_ids) < 475


def add_bos_rule(folder, bos):
    file = folder / "tokenizer.json"
    definition = json.loads(file.read_text())
    (bos_id,) = (token["id"] for token in definition["added_tokens"] if token["content"] == bos)
    text, mark = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": bos, "type_id": 0}},
    )
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [mark, text],
        "pair": [mark, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
    }
    file.write_text(json.dumps(definition))


def adds_bos(run, **keywords):
    return bool(open_checkpoint(run, **keywords).tokenizer.encode("", add_special_tokens=True))


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({}, True),  # up to 0.14
        ({"legacy_tokenizer": False}, False),  # 0.15
        ({"legacy_tokenizer": True}, True),
        ({"legacy_tokenizer": False, "tokenizer_hf_include_special_tokens": False}, False),  # 0.16
        ({"legacy_tokenizer": False, "tokenizer_hf_include_special_tokens": True}, True),
        ({"tokenizer_hf_no_include_special_tokens": False}, True),  # from 0.17
        ({"tokenizer_hf_no_include_special_tokens": True}, False),
    ],
)
def test_bos_is_added_only_where_training_added_it(run, tmp_path, args, expected):
    add_bos_rule(tmp_path / "tokenizer", "<|begin_of_text|>")

    def as_that_version(state):
        saved = vars(state["args"])
        del saved["tokenizer_hf_no_include_special_tokens"]
        del saved["tokenizer_hf_include_special_tokens"]
        saved.update(args)

    edit_states(run, as_that_version)
    assert adds_bos(run) == expected


def test_bridge_0_3_added_bos_only_if_asked(tmp_path):
    run = copy_fixture(BRIDGE, tmp_path)
    add_bos_rule(iteration_of(run) / "tokenizer", "<|begin_of_text|>")
    assert not adds_bos(run)
    assert adds_bos(run, config={"hf_tokenizer_kwargs": {"include_special_tokens": True}})


def test_no_older_save_stands_in_for_the_one_that_the_tracker_names(tmp_path):
    run = copy_run(tmp_path, 300, 400)
    file = run / "iter_0000400/__0_0.distcp"
    file.write_bytes(file.read_bytes()[:50_000])
    refused = run_megarun("export", run, tmp_path / "hf")
    assert (refused.status, "cut short" in refused.stderr) == (2, True)

    assert run_megarun("export", run / "iter_0000300", tmp_path / "hf").status == 0
    assert (
        json.loads((tmp_path / "hf/megarun_export.json").read_text())["version"] == "iter_0000300"
    )


def test_an_adapters_pinned_revision_is_its_base(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--org--base"
    (repository / "refs").mkdir(parents=True)
    models = {"v1": twins.build("llama"), "main": twins.build("llama", rms_norm_eps=0.1)}
    for digit, (revision, model) in enumerate(models.items()):
        (repository / "refs" / revision).write_text(str(digit) * 40)
        model.save_pretrained(repository / "snapshots" / (str(digit) * 40))
    adapted = with_lora(models["v1"])
    adapted.save_pretrained(tmp_path / "lora")
    config = tmp_path / "lora/adapter_config.json"
    pinned = {"base_model_name_or_path": "org/base", "revision": "v1"}
    config.write_text(json.dumps(json.loads(config.read_text()) | pinned))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    twins.assert_matches(tmp_path / "lora", adapted)
    with pytest.raises(megarun.CheckpointError, match="--revision v1"):
        megarun.load("org/base", adapters={"a": tmp_path / "lora"})


@pytest.mark.parametrize(
    ("more", "expected"), [({}, 64), ({"original_max_position_embeddings": 64}, 256)]
)
def test_linear_scaling_stretches_only_a_length_that_is_marked_as_the_original(
    tmp_path, more, expected
):
    twins.build("llama").save_pretrained(tmp_path)
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4} | more
    changes = {"max_position_embeddings": 64, "rope_parameters": rope}
    twins.edit_config(tmp_path, lambda config: config | changes)
    assert open_checkpoint(tmp_path).config.context_length == expected


def test_every_tensor_of_the_training_run_moves_between_saves():
    first, last = (open_checkpoint(STORIES / f"checkpoint/iter_0000{n}00").weights for n in (1, 2))
    assert [name for name in first if torch.equal(first[name].read(), last[name].read())] == []
