import json
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import megarun
from megarun.compat import nemo_generate
from megarun.compat import shared as hardware
from megarun.compat.nemo_generate import (
    CommonInferenceParams,
    MegatronMixedPrecision,
    MegatronStrategy,
    Status,
    Trainer,
    generate,
)
from support.fixtures import Fixture
from support.serving import QUESTION

pytestmark = pytest.mark.slow  # most of these load a model of their own

LLAMA = Fixture("nemo2-llama32-tp2")
PROMPTS = ["The river carries", "small boats to the harbour"]
GREEDY = CommonInferenceParams(top_k=1, num_tokens_to_generate=6)


@pytest.fixture
def twin(twin_of):
    return twin_of(LLAMA)


@pytest.fixture
def script(run_script):
    return lambda *args: run_script(nemo_generate, "--model_path", LLAMA.path, *args)


def printed(prompts, texts):
    stars = "*" * 50
    return "".join(f"{p}\n{stars}\n{t}\n\n\n\n" for p, t in zip(prompts, texts, strict=True))


@pytest.mark.parametrize(
    "flags",
    [
        "--temperature=0.001 --top_p=0.0 --top_k=1",
        "--top_k 1.0 --max_batch_size 1 --legacy_ckpt --disable_flash_decode --local-rank=0",
        "--temp 0 --tp 2 --pp 2 --ep 2 --etp 1 --devices 4 --nodes 1",
    ],
)
def test_greedy_commands(flags, script, twin):
    run = script("--prompts", *PROMPTS, "--num_tokens_to_generate", 6, *flags.split())
    assert run.stdout == printed(PROMPTS, [twin.text(prompt, 6) for prompt in PROMPTS])
    assert ("reduced tp=2, pp=2, ep=2 to one process" in run.stderr) == ("--tp" in flags)


def test_add_bos_and_the_default_length(script, twin):
    token_ids = [twin.tokenizer.bos_token_id, *twin.encode(PROMPTS[0])]
    expected = twin.decode(twin.generate(token_ids, 25), skip_special_tokens=False)
    run = script("--prompts", PROMPTS[0], "--top_k=1", "--add_BOS")
    assert run.stdout == printed(PROMPTS[:1], [expected])


def test_every_seed_repeats_and_rows_differ(script):
    first, again, other = (script("--random_seed", seed).stdout for seed in (0, 0, 1))
    assert first == again != other
    assert first.count("*" * 50) == 8
    one, two, _ = script("--prompts", "The", "The").stdout.split("\n\n\n\n")
    assert one != two


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [("--fp8_recipe mxfp8", None), ("--fp8", "tensorwise"), ("--fp8 --fp8_recipe mxfp8", "mxfp8")],
)
def test_fp8_takes_any_number_of_prompts(flags, recipe, script, monkeypatch):
    recipes = []

    def load(path, **settings):
        recipes.append(settings["fp8"])
        return megarun.load(path, **settings)

    monkeypatch.setattr(hardware, "load", load)
    assert script("--prompts", "The", "--num_tokens=1", *flags.split()).stdout.startswith(
        "The\n*****"
    )
    assert recipes == [recipe]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--top_k 1.5", "top_k"),
        ("--num_tokens_to_generate 64", "num_tokens_to_generate=64"),
        ("--beams 2", "--beams"),
    ],
)
def test_a_bad_command_exits_2(flags, named, script):
    run = script(*flags.split())
    assert (run.status, run.stdout) == (2, "")
    assert named in run.stderr


def test_the_call_as_nemos_script_makes_it(twin):
    strategy = MegatronStrategy(
        tensor_model_parallel_size=1, sequence_parallel=False, setup_optimizers=False
    )
    plugins = MegatronMixedPrecision(precision="bf16-mixed", params_dtype=torch.bfloat16, fp8=None)
    trainer = Trainer(accelerator="gpu", devices=1, num_nodes=1, strategy=strategy, plugins=plugins)
    trainer.strategy.ckpt_load_strictness = False
    params = CommonInferenceParams(1.0, 1, 0.0, True, True, 6, 3)
    params.add_attributes({"return_prompt_top_n_logprobs": True})
    requests = generate(path=LLAMA.path, trainer=trainer, prompts=PROMPTS, inference_params=params)

    assert torch.distributed.get_rank() == 0
    for prompt, request in zip(PROMPTS, requests, strict=True):
        prompt_ids, new_ids = twin.encode(prompt), twin.generate(prompt, 6)
        assert (request.prompt, request.prompt_tokens) == (prompt, prompt_ids)
        assert torch.equal(request.generated_tokens, torch.tensor(new_ids))
        assert (request.generated_length, request.status) == (6, Status.COMPLETED)
        assert request.text == prompt + request.generated_text == twin.decode(prompt_ids + new_ids)
        assert len(request.segments) == len(prompt_ids) + 6
        assert "".join(request.segments) == request.text
        logprobs = request.prompt_log_probs + request.generated_log_probs
        assert logprobs == approx(twin.logprobs(prompt_ids + new_ids), abs=1e-4)
        tops = request.prompt_top_n_logprobs + request.generated_top_n_logprobs
        expected = twin.table(prompt_ids + new_ids)[:-1].topk(3).values.tolist()
        assert [list(top.values()) for top in tops] == [approx(row, abs=1e-4) for row in expected]


def test_no_new_tokens_scores_the_prompt(twin):
    params = CommonInferenceParams(num_tokens_to_generate=0, return_log_probs=True)
    (request,) = generate(LLAMA.path, Trainer(), PROMPTS[:1], inference_params=params)
    assert request.prompt_log_probs == approx(twin.logprobs(twin.encode(PROMPTS[0])), abs=1e-4)
    assert (request.generated_text, request.generated_log_probs, request.segments) == ("", [], None)


def test_the_default_is_greedy_to_the_end_of_the_context(twin):
    (request,) = generate(LLAMA.path, Trainer(), PROMPTS[:1])
    room = 64 - len(request.prompt_tokens)
    assert request.generated_tokens.tolist() == twin.generate(PROMPTS[0], room)
    assert request.prompt_log_probs is request.generated_top_n_logprobs is None


def test_the_end_token_is_in_no_field(tiny):
    assert tiny.generate(QUESTION, 5) == [tiny.eos_id]
    params = CommonInferenceParams(top_k=1, return_log_probs=True, top_n_logprobs=1)
    (request,) = generate(tiny.folder, Trainer(), [QUESTION], inference_params=params)
    assert (request.text, request.generated_length) == (QUESTION, 0)
    assert request.generated_log_probs == request.generated_top_n_logprobs == []


def test_files_in_and_out(twin, tmp_path):
    rows = [{"id": 7, "input": PROMPTS[0], "output": "boats"}, {"input": PROMPTS[1]}]
    data, output = tmp_path / "test.jsonl", tmp_path / "out.jsonl"
    data.write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    texts = [twin.text(prompt, 6) for prompt in PROMPTS]
    shared = {"inference_params": GREEDY, "output_path": output, "text_only": True}

    def written():
        return list(map(json.loads, output.read_text().splitlines()))

    for dataset in (str(data), SimpleNamespace(test_path=data)):
        assert generate(LLAMA.path, Trainer(), ["unused"], input_dataset=dataset, **shared) == texts
        assert written() == [
            {"id": 7, "input": PROMPTS[0], "label": "boats", "prediction": texts[0]},
            {"input": PROMPTS[1], "label": None, "prediction": texts[1]},
        ]
    generate(LLAMA.path, Trainer(), PROMPTS[:1], **shared)
    assert written() == [{"input": PROMPTS[0], "prediction": texts[0]}]


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({}, "prompts or input_dataset"),
        ({"prompts": ["a"], "encoder_prompts": ["b"]}, "encoder_prompts"),
        ({"prompts": "one text"}, "list of strings"),
    ],
)
def test_a_bad_call_is_a_value_error(keywords, named):
    with pytest.raises(ValueError, match=named):
        generate(LLAMA.path, Trainer(), **keywords)
