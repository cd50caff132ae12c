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
MEGATRON_FIXTURES = [
    Fixture(path.name) for path in sorted(ROOT.iterdir()) if not path.name.startswith("nemo")
]
ALL_FIXTURES = MEGATRON_FIXTURES
