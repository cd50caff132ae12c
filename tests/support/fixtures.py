"""The real saves in tests/checkpoints, and the public models that slow tests download."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file

ROOT = Path(__file__).parents[1] / "checkpoints"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Fixture:
    name: str

    @property
    def folder(self):
        return ROOT / self.name

    @property
    def path(self):
        """What a user would pass."""
        return next(self.folder.glob("checkpoint*"))

    @cached_property
    def about(self):
        return json.loads((self.folder / "about.json").read_text())

    @cached_property
    def expected(self):
        """From the writer: `input_ids`, their `logits`, and `greedy` after the first 8 ids."""
        return load_file(self.folder / "expected.safetensors")


LLAMA3 = Fixture("megatron-llama3-dist-tp2pp2")
LLAMA2 = Fixture("megatron-llama2-dist-v012")
GPT3 = Fixture("megatron-gpt3-dist-optim-tp2pp2")
QWEN2 = Fixture("megatron-qwen2-torch-tp2pp2")
QWEN2_MOE = Fixture("megatron-qwen2moe-torch-grouped")
QWEN3 = Fixture("megatron-qwen3-dist-v021")
PRECORE = Fixture("megatron-gpt2-precore-tp2pp2")
ZARR = Fixture("megatron-gpt-zarr-tp2pp2")
MIXTRAL = Fixture("megatron-mixtral-torch-ep2-release")
NEMOTRON = Fixture("megatron-nemotron-torch-vpp")
DEEPSEEK = Fixture("megatron-deepseek-dist-pp2ep2")
BRIDGE = Fixture("bridge-llama32-tp2pp2")
ALL_FIXTURES = [Fixture(path.parent.name) for path in sorted(ROOT.glob("*/about.json"))]
MIXES = [Fixture(f"mixes/{path.name}") for path in sorted((ROOT / "mixes").iterdir())]
MODERN = [Fixture(f"modern/{path.name}") for path in sorted((ROOT / "modern").iterdir())]
FRONTIER = [Fixture(f"frontier/{path.name}") for path in sorted((ROOT / "frontier").iterdir())]
MEGATRON_FIXTURES = [fixture for fixture in ALL_FIXTURES if not fixture.name.startswith("nemo")]
