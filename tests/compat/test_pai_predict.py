import json
import shutil
import sys

import pytest
import torch
from pytest import approx

import megarun
from megarun.compat import pai_predict
from megarun.compat.pai_predict import (
    GPTPredictor,
    beam_search_and_post_process,
    generate_and_post_process,
    get_args,
    get_model,
    get_patch_args,
    initialize_megatron,
)
from support.fixtures import QWEN2
from support.serving import PROMPT, QUESTION

pytestmark = pytest.mark.slow  # most of these load a model of their own

PROMPTS = ["The baker counts", "12 yellow boats at the café", "Why"]
# What Pai's llama2 script passes besides the architecture.
SCRIPT_FLAGS = [
    *("--micro-batch-size", 2, "--seq-length", 64, "--tensor-model-parallel-size", 2),
    *("--pipeline-model-parallel-size", 1, "--no-load-optim", "--no-load-rng", "--top-p", 0),
    *("--temperature", 1, "--top-k", 1, "--input-len", 512, "--out-seq-length", 12, "--fp16"),
    *("--extra-vocab-size", 0, "--max-padding-length", 80, "--use-distributed-optimizer"),
    *("--use-llama2-rotary-position-embeddings", "--patch-tokenizer-type", "LLamaTokenizer"),
    *("--n-head-kv", 2, "--rotary-scale-factor", 1, "--DDP-impl", "local"),
]


@pytest.fixture
def twin(twin_of):
    return twin_of(QWEN2)


@pytest.fixture
def files(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.txt"
    source.write_text("".join(json.dumps({"query": prompt}) + "\n" for prompt in PROMPTS))
    return source, output


@pytest.fixture
def file_flags(files):
    return ["--text-generate-input-file", files[0], "--text-generate-output-file", files[1]]


@pytest.fixture
def flags(without_args, architecture_flags, file_flags):
    return ["--load", without_args, *architecture_flags, *SCRIPT_FLAGS, *file_flags]


@pytest.fixture
def script(run_script, flags):
    return lambda *args: run_script(pai_predict, *flags, *args)


@pytest.fixture
def model(flags):
    sys.argv += map(str, flags)
    return get_model(lambda: None, wrap_with_ddp=False)[0]


def continued(twin, prompt, count, penalty=1.1):
    """Greedy, with the penalty as Pai applies it to a batch of one."""
    token_ids = twin.encode(prompt) if isinstance(prompt, str) else prompt

    def divide(row, logits):
        if row.shape[1] > len(token_ids):
            logits[0, row[0, 1:].unique()] /= penalty
        return logits

    return token_ids + twin.generate(token_ids, count, logits_processor=[divide])


def read(path):
    return path.read_bytes().decode()


def test_the_file_job(script, twin, files):
    one, two, three = texts = [twin.decode(continued(twin, prompt, 12)) for prompt in PROMPTS]
    assert texts != [twin.decode(continued(twin, prompt, 12, 1.0)) for prompt in PROMPTS]
    files[1].write_text("an earlier run")
    run = script("--lr", "1e-4", "--use-wandb")
    assert read(files[1]) == "".join(f"{text}\n" for text in texts)
    assert run.stdout == f"processed 0 examples\n{one}\n{two}\n{three}\nprocessed 2 examples\n"
    assert "No effect on this model: lr, use_wandb in the flags" in run.stderr
    assert run.status == 0


@pytest.mark.parametrize("source", ["args", "config.json"])
def test_a_save_that_describes_itself_needs_no_architecture(
    source, run_script, file_flags, files, twin, without_args, tmp_path
):
    path = QWEN2.path
    if source == "config.json":
        path = shutil.copytree(without_args, tmp_path / "save")
        shutil.copy(twin.folder / source, path)
    options = "--top-k", 1, "--out-seq-length", 5, "--repetition_penalty", 1, "--lr", 1
    assert run_script(pai_predict, "--load", path, *options, *file_flags).status == 0
    assert read(files[1]) == "".join(twin.decode(continued(twin, p, 5, 1)) + "\n" for p in PROMPTS)


def test_bos_is_automatic_and_special_tokens_stay(run_script, file_flags, files, tiny):
    files[0].write_text(json.dumps({"query": QUESTION}))
    run_script(pai_predict, "--load", tiny.folder, "--top-k", 1, *file_flags)
    assert read(files[1]) == f"{tiny.tokenizer.bos_token}{QUESTION}{tiny.tokenizer.eos_token}\n"


def test_endoftext_is_printed_but_not_written(script, files):
    files[0].write_text(json.dumps({"query": "a<|endoftext|>b"}))
    assert script("--out-seq-length", 0).stdout.startswith("a<|endoftext|>b\n")
    assert read(files[1]) == "ab\n"


@pytest.mark.parametrize(
    ("option", "num_kept"), [("--seq-length=4", 4), ("--out-seq-length=59", 5)]
)
def test_a_long_prompt_is_cut_by_tokens_aloud(option, num_kept, script, twin, files):
    files[0].write_text(json.dumps({"query": PROMPTS[1]}))
    run = script(option)
    count = 59 if "59" in option else 12
    expected = continued(twin, twin.encode(PROMPTS[1])[:num_kept], count)
    assert read(files[1]) == twin.decode(expected) + "\n"
    assert f"to its first {num_kept}" in run.stderr


def test_a_bad_row_fails_alone(script, twin, files):
    good = json.dumps({"query": PROMPTS[0]})
    files[0].write_text("\r\n".join(["\ufeff" + good, "", "{broken", '{"query": 5}', good]))
    run, text = script(), twin.decode(continued(twin, PROMPTS[0], 12))
    assert (run.status, read(files[1])) == (1, f"{text}\n\n\n{text}\n")
    assert "Row 1 failed: not valid JSON" in run.stderr
    assert "Row 2 failed: query must be text" in run.stderr


def test_json_lines_resume(script, files):
    sampling = "--text-generate-output-format", "jsonl", "--top-k", 0
    script(*sampling)
    whole = files[1].read_bytes()
    rows = list(map(json.loads, whole.splitlines()))
    assert [(row["query"], row["index"]) for row in rows] == list(
        zip(PROMPTS, range(3), strict=True)
    )
    assert all(row["text"].startswith(row["query"]) for row in rows)
    files[1].write_bytes(whole[: whole.index(b"\n") + 9])
    assert "Resuming at row 1" in script(*sampling).stderr
    assert files[1].read_bytes() == whole


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--use-alibi-mask", "use_alibi_mask"),
        ("--embed-layernorm", "embed_layernorm"),
        ("--lora-load=adapter", "--lora-load"),
        ("--patch-tokenizer-type=BloomTokenizerFromCustom", "BloomTokenizerFromCustom"),
        ("--num-layers=3", "num_layers is 3"),
        ("--out-seq-length=64", "--out-seq-length 64"),
        ("--top-p=2", "--top-p"),
        ("--load=", "--load"),
    ],
)
def test_a_refusal_leaves_the_old_output(option, named, script, files):
    files[1].write_text("an earlier run")
    run = script(option)
    assert (run.status, read(files[1])) == (2, "an earlier run")
    assert named in run.stderr


def test_a_subclass_as_pais_scripts_write_it(flags, files, twin):
    class Predictor(GPTPredictor):
        def model_provider(self, pre_process=True, post_process=True):
            raise AssertionError("it would need Megatron")

    sys.argv += map(str, flags)
    initialize_megatron(extra_args_provider=get_patch_args)
    get_args().out_seq_length = 3
    assert Predictor().predict() is None
    assert read(files[1]) == "".join(twin.decode(continued(twin, p, 3)) + "\n" for p in PROMPTS)


def test_generate_and_post_process(model, twin):
    texts, segments, logprobs, tokens = generate_and_post_process(
        model,
        prompts=PROMPTS,
        tokens_to_generate=12,
        return_output_log_probs=True,
        top_k_sampling=1,
    )
    rows = [continued(twin, prompt, 12) for prompt in PROMPTS]
    assert texts == list(map(twin.decode, rows)) == list(map("".join, segments))
    assert list(map(len, segments)) == list(map(len, rows))
    assert logprobs == [approx(twin.logprobs(row), abs=1e-4) for row in rows]
    assert tokens == [row + [twin.eos_id] * (max(map(len, rows)) - len(row)) for row in rows]

    get_args().repetition_penalty = 1.0
    forward_step = type("ForwardStep", (), {})
    _, _, logprobs, tokens = generate_and_post_process(
        model, forward_step, PROMPTS[:1], 12, False, 1
    )
    assert (logprobs, tokens) == (None, [continued(twin, PROMPTS[0], 12, 1.0)])


def test_no_new_tokens_scores(model, twin):
    *_, (logprobs,), _, logits = generate_and_post_process(model, PROMPTS[:1], return_logits=True)
    token_ids = twin.encode(PROMPTS[0])
    assert logprobs == approx(twin.logprobs(token_ids), abs=1e-4)
    expected = twin.model(torch.tensor([token_ids])).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_end_token_stops_unless_told_not_to(tiny):
    with megarun.load(tiny.folder) as model:
        asked = {"prompts": [QUESTION, PROMPT], "tokens_to_generate": 4, "top_k_sampling": 1}
        stopped, unstopped = (
            generate_and_post_process(model, **asked, use_eod_token_for_early_termination=stops)[1][
                0
            ]
            for stops in (True, False)
        )
    assert stopped[-1] == tiny.tokenizer.eos_token
    assert len(unstopped) == len(stopped) + 3


def test_beam_search(model, twin):
    texts, segments, scores = beam_search_and_post_process(
        model, prompts=PROMPTS[:1], tokens_to_generate=5, beam_size=3, num_return_gen=2
    )
    expected = twin.model.generate(
        torch.tensor([twin.encode(PROMPTS[0])]),
        max_new_tokens=5,
        num_beams=3,
        num_return_sequences=2,
        output_scores=True,
        return_dict_in_generate=True,
    )
    assert texts == list(map(twin.decode, expected.sequences)) == list(map("".join, segments))
    assert scores == approx(expected.sequences_scores.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="one prompt"):
        beam_search_and_post_process(model, PROMPTS, 5, 3)


def test_a_file_without_queries_names_no_foreign_flag(script, files):
    files[0].write_text('{"prompt": "Why"}')
    run = script()
    assert run.status == 2
    assert '{"query": "Hello"}' in run.stderr
    assert "--field" not in run.stderr


def test_a_url_as_the_output_makes_no_local_folder(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = script("--text-generate-output-file=s3://a/out", "--text-generate-output-format=jsonl")
    assert (run.status, "must be a local path" in run.stderr) == (2, True)
    assert not (tmp_path / "s3:").exists()
