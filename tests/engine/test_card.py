"""The whole engine on a card, as users load it. These are short enough for the simulated one."""

import pytest
import torch

import megarun
from megarun import Options, self_check
from megarun.checkpoint.megatron.saved_model import from_sharded
from megarun.checkpoint.storage.dist_checkpoint import read_distributed
from megarun.checkpoint.storage.files import DiskFolder
from megarun.engine.runner.devices import download
from megarun.settings import Settings
from support import backends, simulated_card
from support.adapters import open_with_adapters, read_random_adapters
from support.fixtures import LLAMA3, Fixture
from support.models import ARCHITECTURES, FRONTIER, random_checkpoint, random_prompts, run_on

pytestmark = pytest.mark.gpu

SMALL = {"device": "cuda", "max_batch_size": 4, "max_step_tokens": 4, "cache_tokens": 1024}
PROMPTS, GREEDY = LLAMA3.expected["input_ids"][:2, :8], LLAMA3.expected["greedy"][:2, :3].tolist()
only_simulated = pytest.mark.skipif(not simulated_card.IS_ON, reason="it asks the simulated card")


def greedy(llm):
    results = llm.generate(PROMPTS, temperature=0, max_tokens=3, ignore_eos=True)
    return [result.token_ids for result in results]


def start(checkpoint, **settings):
    return run_on(backends.make_ops("cuda-bfloat16"), checkpoint, **SMALL | settings)


@only_simulated
def test_after_the_self_check_nothing_compiles_or_records(caplog):
    from support.simulated_card.interpreter import variants
    from support.simulated_card.queue import counts

    variants.clear()
    with megarun.load(LLAMA3.path, dtype="float32", max_length=12, **SMALL) as llm:
        assert "self-check" not in caplog.text and "last bits" not in caplog.text
        for _ in "after loading", "after waking":
            before, num_replays = (len(variants), counts["recordings"]), counts["replays"]
            assert greedy(llm) == GREEDY
            llm.generate([[1], [2], [3]], max_tokens=2, presence_penalty=1, allowed_token_ids=[5])
            assert (len(variants), counts["recordings"]) == before
            assert counts["replays"] > num_replays
            llm.sleep(weights=True)
            llm.wake()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("windows", {"quantize": "int4", "max_length": 70, "max_step_tokens": 40}),
        ("latent-experts", {"fp8": "rowwise"}),
        ("hybrid", {"quantize": "int8"}),
        ("gates", {}),
        ("sparse", {"max_length": 30, "max_step_tokens": 30}),
        ("compressed", {"max_length": 30, "max_step_tokens": 30}),
        ("n-grams", {}),
        ("gated-residual", {}),
        ("beside", {}),
        ("shared-cache", {}),
    ],
)
def test_sound_kernels_pass_the_self_check_with_equal_bits(architecture, settings, monkeypatch):
    monkeypatch.setattr(self_check, "BUCKETS", (3,))  # which a graph pads
    settings = SMALL | {"max_length": 6} | settings
    with start(random_checkpoint((ARCHITECTURES | FRONTIER)[architecture]), **settings) as llm:
        assert self_check.check(llm, Settings(**settings))


@pytest.mark.parametrize("architecture", ["windows", "hybrid"])
def test_a_steady_batch_has_the_tokens_of_requests_alone(architecture):
    prompts = random_prompts(62, *[2] * 8)  # the first crosses into another block
    options = [Options(seed=seed, max_tokens=5) for seed in range(len(prompts))]
    settings = {"max_batch_size": 16, "max_step_tokens": 128, "cache_tokens": 4096}
    with start(random_checkpoint(ARCHITECTURES[architecture]), speculate="off", **settings) as llm:
        runner, plans = llm.driver.engine.executor, []
        launch = runner.launch
        runner.launch = lambda plan: plans.append(plan) or launch(plan)
        together = llm.generate(prompts, options)
        assert any(plan.decodes for plan in plans)
        for index in 0, 8:
            (alone,) = llm.generate(prompts[index], options[index])
            assert alone.token_ids == together[index].token_ids


@pytest.mark.parametrize("proposer", ["mtp", "itself"])
def test_drafts_change_no_answer(proposer):
    path = (
        Fixture("modern/megatron-deepseek-mtp-dist-pp2").path if proposer == "mtp" else LLAMA3.path
    )
    options = Options(seed=1, max_tokens=5, logprobs=0, ignore_eos=True)
    settings = SMALL | {"self_check": False, "dtype": "bfloat16", "max_length": 32}
    with megarun.load(path, speculate="off", **settings) as llm:
        expected = llm.generate([5, 6, 7], options)
    with megarun.load(path, speculate="mtp" if proposer == "mtp" else path, **settings) as llm:
        assert llm.generate([5, 6, 7], options) == expected
        assert llm.stats.num_drafted_tokens > 0


def test_adapters_beams_and_routes_are_those_of_the_cpu(monkeypatch):
    monkeypatch.setattr("megarun.engine.runner.builder.read_adapters", read_random_adapters)
    checkpoint, prompts = open_with_adapters("latent-experts"), random_prompts(3, 3, 2)
    each = {"adapter": "wide", "logprobs": 0}, {"num_beams": 2}, {"expert_routes": True}
    options = [Options(temperature=0, max_tokens=2, **own) for own in each]
    on_card, on_cpu = (
        run_on(backends.make_ops(backend), checkpoint, adapters={"wide": "unread"}).generate(
            prompts, options
        )
        for backend in ("cuda-float32", "cpu")
    )
    assert [each.token_ids for each in on_card] == [each.token_ids for each in on_cpu]
    assert on_card[0].logprobs == pytest.approx(on_cpu[0].logprobs, abs=1e-4)
    assert on_card[2].expert_routes == on_cpu[2].expert_routes


def test_an_update_takes_a_trainers_tensors_from_the_card():
    save = from_sharded(read_distributed(DiskFolder(next(LLAMA3.path.glob("iter_*")))))
    tensors = {name: tensor.read().cuda() for name, tensor in save.tensors.items()}
    with megarun.load(LLAMA3.path, dtype="float32", self_check=False, **SMALL) as llm:
        llm.update({name: tensor.flip(-1) for name, tensor in tensors.items()})
        assert greedy(llm) != GREEDY
        llm.update(iter(tensors.items()))
        assert greedy(llm) == GREEDY


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["tp", "pp", "cp"])
def test_two_cards_pass_the_self_check_and_give_the_writers_tokens(axis, caplog):
    settings = SMALL | {axis: 2, "max_batch_size": 2, "max_step_tokens": 2, "max_length": 12}
    with megarun.load(LLAMA3.path, dtype="float32", **settings) as llm:
        assert greedy(llm) == GREEDY
    assert "self-check" not in caplog.text and "last bits" not in caplog.text


@only_simulated
@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda ops, x: x + torch.ones(8), "same device"),
        (lambda ops, x: ops.record(lambda: x * float(x.sum())), "capturing"),
        (lambda ops, x: ops.record(lambda: torch.ones(2).to(x.device)), "host's memory"),
        (lambda ops, x: ops.argmax(x.cpu()), "is on cpu"),
        (lambda ops, x: ops.record(lambda y=[x + 1]: y[0] * 2)[1](), "freed"),
    ],
)
def test_the_simulated_card_refuses(misuse, words):
    with pytest.raises((RuntimeError, AssertionError), match=words):
        misuse(backends.make_ops("cuda-float32"), torch.ones(2, 8, device="cuda"))


@only_simulated
def test_on_the_simulated_card_a_download_is_poison_until_its_fence():
    host, fence = download(torch.ones(2, device="cuda")), torch.Event("cuda")
    fence.record()
    assert host.isnan().all()
    fence.synchronize()
    assert host.tolist() == [1, 1]
