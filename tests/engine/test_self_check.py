"""The self-check and its steps down, on a card whose kernels are broken on purpose."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import megarun
from megarun.engine.runner import devices
from megarun.engine.runner.checked_ops import CheckedOps
from megarun.model.config import ModelConfig
from megarun.ops import cuda
from megarun.ops.cuda.backend import CudaOps
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import Epilogue
from megarun.tensors import in_memory
from support import backends, models, simulated_card
from support.commands import run_megarun
from support.fixtures import LLAMA3

pytestmark = pytest.mark.slow

SIZE = 4  # of the only step that most faults touch
SMALL = {"max_length": 12, "max_batch_size": SIZE, "max_step_tokens": 8, "cache_tokens": 1024}
EXPERTS = replace(models.ARCHITECTURES["gates"].layers[0][1], shared_size=0, shared_gate=False)
POOLS_OF_ONE = replace(models.FRONTIER["compressed"].layers[1][0], ratio=1)  # so none is empty
ON_STREAMS = replace(models.FRONTIER["compressed"], layers=((models.MLP,),))
WITH_NGRAMS = replace(
    models.FRONTIER["n-grams"], layers=(models.FRONTIER["n-grams"].layers[1][:1],)
)
# Each kernel, with the least model and the settings that launch it.
KERNELS = {
    **dict.fromkeys(("linear", "norm", "log_sum_exp", "argmax"), (models.MLP, {})),
    **dict.fromkeys(("penalize", "mask_logits", "filter_logits", "add_noise"), (models.MLP, {})),
    **dict.fromkeys(("rotate_and_store", "attend"), (models.ATTENTION, {})),
    "fold_segments": (replace(models.ATTENTION, num_kv_heads=1), {}),
    **dict.fromkeys(("convolve", "scan", "gate"), (models.MAMBA, {})),
    **dict.fromkeys(("route", "sort_by_expert", "glu", "combine"), (EXPERTS, {})),
    **dict.fromkeys(("select_keys", "sparse.attend"), (models.FRONTIER["sparse"].layers[0][0], {})),
    "by_key.scan": (models.FRONTIER["kimi-apertus"].layers[0][0], {}),
    "xielu": (models.FRONTIER["kimi-apertus"].layers[1][1], {}),
    **dict.fromkeys(("rotate", "store_rows", "pool"), (POOLS_OF_ONE, {})),
    "weigh_experts": (models.FRONTIER["compressed"].layers[2][1], {}),
    **dict.fromkeys(("stream_weights", "read_streams", "write_streams"), (ON_STREAMS, {})),
    **dict.fromkeys(("hash_ngrams", "match_streams"), (WITH_NGRAMS, {})),
    "embed": (models.MLP, {"quantize": "int8"}),
    "quantize": (models.MLP, {"fp8": "rowwise"}),
}
IN_PLACE = {"penalize", "mask_logits", "filter_logits", "add_noise"}
IN_PLACE |= {"rotate_and_store", "gate", "xielu", "rotate", "store_rows", "write_streams"}
LAUNCH, RECORD = CudaOps.launch, CudaOps.record


@pytest.fixture
def load(monkeypatch, caplog):
    """Requires a right answer, and gives the steps down that led to it."""

    def load(sublayer=models.MLP, **settings):
        is_whole = isinstance(sublayer, ModelConfig)
        config = sublayer if is_whole else replace(models.LLAMA, layers=((sublayer,),))
        checkpoint = models.random_checkpoint(config)
        monkeypatch.setattr("megarun.loader.open_checkpoint", lambda *_, **__: checkpoint)
        settings = SMALL | settings
        prompts = models.random_prompts(*[settings["max_length"] - 3] * SIZE)
        options = megarun.Options(temperature=0, max_tokens=2, logprobs=0, prompt_logprobs=0)
        with megarun.load("random", device="cuda", **settings) as llm:
            results = llm.generate(prompts, options)
        reference = models.run_on(
            ReferenceOps(torch.device("cpu"), torch.bfloat16), checkpoint, **settings
        )
        scores = reference.score([r.prompt_token_ids + r.token_ids for r in results])
        for result, score in zip(results, scores, strict=True):
            found = result.prompt_logprobs[1:] + result.logprobs
            assert found == pytest.approx(score.logprobs[-len(found) :], abs=0.15)
        return re.findall(r"Loading again with (\S+)\.", caplog.text)

    return load


def test_every_kernel_has_a_mutation():
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"launch\(\s*(?:\w+\.)?(\w+),\s", source)) - {"self"}
    assert launched == {name.rpartition(".")[2] for name in [*KERNELS, "add_in_order"]}


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_is_wrong_in_the_last_row_of_one_size(name, load, monkeypatch, caplog):
    def launch(ops, kernel, grid, out, *args, **options):
        num_rows = grid[0] if name in IN_PLACE else len(out)
        size = 1 if name in ("penalize", "mask_logits") else SIZE
        if kernel.fn.__name__ != name.rpartition(".")[2] or num_rows != size:
            LAUNCH(ops, kernel, grid, out, *args, **options)
        elif name in IN_PLACE:
            LAUNCH(ops, kernel, (num_rows - 1, *grid[1:]), out, *args, **options)
        else:
            LAUNCH(ops, kernel, grid, out, *args, **options)
            out[-1] = out[-1] * 0.95 if out.is_floating_point() else out[-1] == 0

    monkeypatch.setattr(CudaOps, "launch", launch)
    sublayer, settings = KERNELS[name]
    assert load(sublayer, dependent_launch=False, **settings) == ["kernels='plain'"]
    assert "differs from the reference" in caplog.text


@pytest.mark.gpu
def test_a_sum_over_ranks_that_leaves_one_out(monkeypatch):
    def launch(ops, kernel, grid, *args):
        LAUNCH(ops, kernel, grid, *args[:-1], args[-1] - 1)

    monkeypatch.setattr(CudaOps, "launch", launch)
    ops = CheckedOps(backends.make_ops("cuda-bfloat16"))
    ops.add_in_order(backends.randn(ops, 3, 5, 40))
    assert ops.failures == ["add_in_order"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int4])
def test_a_tile_that_only_a_smaller_step_would_take(dtype, monkeypatch):
    def launch(ops, kernel, grid, out, *args, **options):
        LAUNCH(ops, kernel, grid, out, *args, **options)
        if options["tile_rows"] == 16:
            out[:, -16:] = 0

    monkeypatch.setattr(CudaOps, "launch", launch)
    ops = CheckedOps(backends.make_ops("cuda-bfloat16"))
    matrices = ops.pack([in_memory(torch.randn(1100, 32))], [], Epilogue(), dtype)
    ops.linear(backends.randn(ops, 200, 32), matrices)
    assert set(ops.failures) == {"linear"}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["sees one block", "caches no values", "fails a crowd's longest"])
def test_attention_that_is_wrong_about_its_cache(fault, load, monkeypatch, caplog):
    def launch(ops, kernel, grid, *args, **options):
        args = list(args)
        if (kernel.fn.__name__, fault) == ("attend", "sees one block"):
            args[7] = args[7].clone()
            args[7][:, 1:] = -1
        if (kernel.fn.__name__, fault) == ("rotate_and_store", "caches no values"):
            args[3].fill_(1)  # so that nothing else shows it
            args[3] = None
        if (kernel.fn.__name__, fault) == ("fold_segments", "fails a crowd's longest") and args[5]:
            args[2] = args[2] + 0.1
        LAUNCH(ops, kernel, grid, *args, **options)

    monkeypatch.setattr(CudaOps, "launch", launch)
    settings = {"max_length": 80, "max_step_tokens": 80, "dependent_launch": False}
    monkeypatch.setattr("megarun.self_check.BUCKETS", (SIZE,))
    assert load(models.ATTENTION, **settings) == ["kernels='plain'"]
    assert "attend differs from the reference" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("size", [SIZE, 2 * SIZE])  # no step decodes as many as the second
def test_a_graph_that_is_wrong_in_its_last_row(size, load, monkeypatch, caplog):
    def record(ops, work):
        first, replay = RECORD(ops, work)

        def wrong():
            result = replay()
            result[-1] = result[0]
            return result

        return first, wrong if len(first) == size else replay

    monkeypatch.setattr(CudaOps, "record", record)
    assert load(dependent_launch=False) == ["graphs=False"]
    assert "an answer changed in a step of" in caplog.text


def fail_when(monkeypatch, is_due, error):
    def launch(ops, *args, **options):
        if is_due(ops):
            raise error
        LAUNCH(ops, *args, **options)

    monkeypatch.setattr(CudaOps, "launch", launch)


@pytest.mark.gpu
def test_a_crash_gives_up_no_more_than_it_must(load, monkeypatch):
    fail_when(monkeypatch, lambda ops: ops.launches_early, RuntimeError("invalid argument"))
    is_hopper = torch.cuda.get_device_capability() >= (9, 0)
    assert load() == ["dependent_launch=False"] * is_hopper


@pytest.mark.gpu
def test_a_lack_of_memory_shrinks_the_cache(load, monkeypatch, caplog):
    error = torch.OutOfMemoryError("CUDA out of memory")
    fail_when(monkeypatch, lambda ops: "Loading again" not in caplog.text, error)
    assert load(cache_tokens=None) == ["memory_fraction=0.75"]


@pytest.mark.gpu
def test_kernels_that_cannot_compile_are_given_up_at_once(load, monkeypatch):
    fail_when(monkeypatch, lambda ops: True, RuntimeError("Failed to find C compiler"))
    assert load() == ["kernels='plain'"]
    with pytest.raises(RuntimeError, match="C compiler"):
        load(kernels="tuned")


@pytest.mark.gpu
@pytest.mark.skipif(not simulated_card.IS_ON, reason="it would ruin this process's context")
def test_an_illegal_access_ends_in_the_flags_to_try(load, monkeypatch):
    def launch(ops, kernel, grid, *args, **options):
        LAUNCH(ops, kernel, (grid[0] + 1, *grid[1:]), *args, **options)

    monkeypatch.setattr(CudaOps, "launch", launch)
    monkeypatch.setattr("support.simulated_card.queue.state.fault", None)  # to be mended after
    with pytest.raises(megarun.EngineError, match="illegal memory access.*--no-graphs"):
        load()


def test_a_card_that_pytorch_cannot_use_is_a_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    megarun.load(LLAMA3.path).close()
    assert "NOT USING THE GPU" in caplog.text


def test_doctor_passes_here_and_fails_with_a_remedy_on_a_wrong_kernel(monkeypatch):
    run = run_megarun("doctor", "--device", "cpu", "--json")
    assert run.status == 0 and json.loads(run.stdout)["ok"]
    monkeypatch.setattr("megarun.ops.cpu.backend.CpuOps.norm", lambda _, x, *a, **k: x.clone())
    run = run_megarun("doctor", "--device", "cpu")
    assert run.status == 1 and "failed  logits" in run.stdout and "remedy:" in run.stdout


def test_a_card_that_is_not_there_is_refused_by_name():
    with pytest.raises(megarun.OptionError, match="cuda:99"):
        megarun.load(LLAMA3.path, device="cuda:99")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["xielu", "by_key.scan"])
def test_a_kernel_that_no_other_card_test_launches_raises_no_alarm(name, load):
    assert load(KERNELS[name][0]) == []
