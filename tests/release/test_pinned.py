"""What the first release computed, to the bit. A refactor or a faster kernel may not move it.

`pinned.json` was written by running this file as a script against that release.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import megarun
from megarun.jobs.stored import fingerprint
from support.fixtures import ALL_FIXTURES, MIXES, Fixture

RECORD = Path(__file__).with_name("pinned.json")
PINNED = json.loads(RECORD.read_text()) if RECORD.exists() else {"fixtures": {}}
DRAWS = [
    {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "n": 2},
    {"repetition_penalty": 1.7, "presence_penalty": 0.3, "frequency_penalty": 0.45},
    {"repetition_penalty": 1.3, "divide_only_penalty": True, "logit_bias": {3: 2.5, 7: -1.1}},
    {"frequency_penalty": 0.1, "logit_bias": {3: 4.1}, "min_tokens": 4, "stop_token_ids": [3]},
    {"num_beams": 3, "n": 2, "temperature": 0, "repetition_penalty": 1.2},
]


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def platform_maths():
    """Rotations come from PyTorch's powers and the C library's cosines, which vary by machine."""
    sizes, bases = range(2, 34, 2), (1e4, 5e4, 1e5, 5e5, 1e6)
    powers = torch.cat([b ** (torch.arange(0, n, 2).float() / n) for n in sizes for b in bases])
    return digest(powers.numpy().tobytes() + np.log(powers.double().numpy()).astype("f").tobytes())


def measure(fixture):
    token_ids = fixture.expected["input_ids"]
    with megarun.load(fixture.path, device="cpu") as llm:
        logits = torch.stack([llm.logits(ids) for ids in token_ids])
        options = [megarun.Options(max_tokens=10, seed=5, logprobs=2, **own) for own in DRAWS]
        results = llm.generate([token_ids[0, :8].tolist()] * len(options), options)
        draws = [[choice.to_json() for choice in result.choices] for result in results]
        bits = {
            "logits": digest(logits.numpy().tobytes()),
            "draws": digest(json.dumps(draws).encode()),
        }
        return {"bits": bits, "record": fingerprint(llm.checkpoint, 2)}


@pytest.fixture(scope="module", params=PINNED["fixtures"])
def then_and_now(request):
    return PINNED["fixtures"][request.param], measure(Fixture(request.param))


def test_resume_records_have_the_released_digests(then_and_now):
    then, now = then_and_now
    assert now["record"] == then["record"]


def test_logits_and_draws_have_the_released_bits(then_and_now):
    if platform_maths() != PINNED["platform"]:
        pytest.skip("this machine's maths library rounds differently")
    then, now = then_and_now
    assert now["bits"] == then["bits"]


if __name__ == "__main__":
    whole = [each for each in (*ALL_FIXTURES, *MIXES) if not each.name.endswith("tp1-etp2")]
    fixtures = {fixture.name: measure(fixture) for fixture in whole}
    RECORD.write_text(json.dumps({"platform": platform_maths(), "fixtures": fixtures}, indent=1))
