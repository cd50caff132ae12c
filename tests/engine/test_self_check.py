"""The self-check and its steps down, on a stand-in for a card that has planted faults."""

import json
import logging

import pytest
import torch

import megarun
from megarun.engine.runner import devices
from megarun.ops.reference import PlainOps, ReferenceOps
from support.commands import run_megarun
from support.fixtures import LLAMA3

pytestmark = pytest.mark.slow

SMALL = {"max_length": 40, "max_batch_size": 4, "max_step_tokens": 64, "device": "cuda"}


class Card(ReferenceOps):
    is_asynchronous = True

    def __init__(self, fault, settings):
        super().__init__(torch.device("cpu"), torch.float32)
        self.fault, self.settings = fault, settings

    def norm(self, x, norm, add=None):
        if self.fault == "compiler":
            raise RuntimeError("no C compiler")
        if self.fault == "memory" and (self.settings.memory_fraction or 1) > 0.7:
            raise torch.OutOfMemoryError("CUDA out of memory")
        is_racing = self.fault == "race" and self.settings.dependent_launch
        return super().norm(x, norm, add) * (0.5 if is_racing or self.fault == "kernel" else 1)

    def record(self, work):
        first = work()
        is_broken = self.fault == "graph" or (self.fault == "decoding" and len(first) == 1)
        return first, (lambda: torch.zeros_like(first)) if is_broken else work


@pytest.fixture
def load_on_card(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "megarun")
    monkeypatch.setattr("megarun.self_check.BUCKETS", (1, 2, 4, 8))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (9, 0))

    def load(fault, **settings):
        def make(settings, dtype):
            is_plain = settings.kernels == "plain"
            return (
                PlainOps(torch.device("cpu"), torch.float32) if is_plain else Card(fault, settings)
            )

        monkeypatch.setattr(devices, "_ops_for_device", make)
        return megarun.load(LLAMA3.path, **SMALL, **settings)

    return load


@pytest.mark.parametrize(
    ("fault", "cause", "last_step"),
    [
        (None, "Running iter_0000010 on 1 GPU", None),
        ("race", "norm differs from the reference", "dependent_launch=False"),
        ("graph", "an answer changed in a step of", "graphs=False"),
        ("decoding", "an answer changed in a step of", "graphs=False"),
        ("kernel", "norm differs from the reference", "kernels='plain'"),
        ("compiler", "no C compiler", "kernels='plain'"),
        ("memory", "out of memory", "memory_fraction=0.6"),
    ],
)
def test_a_fault_ends_in_a_notice_and_the_right_answer(
    fault, cause, last_step, load_on_card, caplog
):
    prompts, greedy = LLAMA3.expected["input_ids"][:, :8], LLAMA3.expected["greedy"]
    with load_on_card(fault) as llm:
        results = llm.generate(prompts, temperature=0, max_tokens=greedy.shape[1], ignore_eos=True)
    assert [result.token_ids for result in results] == greedy.tolist()
    steps = [line.rpartition(" with ")[2] for line in caplog.messages if "Loading again" in line]
    assert cause in caplog.text and steps[-1:] == ([f"{last_step}."] if last_step else [])


def test_tuned_kernels_that_were_asked_for_are_not_given_up(load_on_card):
    with pytest.raises(megarun.EngineError, match="norm differs"):
        load_on_card("kernel", kernels="tuned")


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
