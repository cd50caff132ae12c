"""A damaged copy is refused with a message, or the damage made no difference."""

import re
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from megarun.checkpoint.loader import open_checkpoint
from megarun.errors import CheckpointError, MegarunError
from support.nemo import (
    ARCHIVES,
    CORE_DIST,
    GEMMA,
    GPT_2B,
    LIGHTNING,
    LLAMA,
    LORA,
    copy_of,
    edit_yaml,
)

pytestmark = pytest.mark.slow
few = settings(max_examples=25, phases=[Phase.generate])  # a seed does not shrink
RANDOMS = st.randoms(use_true_random=True)
ODD_VALUES = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "text", "${", [], [[1]], {"a": 1}]


def read_whole(fixture, path):
    checkpoint = open_checkpoint(path, base=LLAMA.path if fixture == LORA else None)
    return checkpoint.config, {name: lazy.read() for name, lazy in checkpoint.weights.items()}


@cache
def undamaged(fixture):
    return read_whole(fixture, fixture.path)


@cache
def settings_read(fixture):
    names = sorted(open_checkpoint(fixture.path).settings.origins)
    return [f"config.{n}" if fixture == LORA and "." not in n else n for n in names]


def assert_refused_or_unchanged(fixture, path):
    with suppress(CheckpointError):
        config, weights = read_whole(fixture, path)
        assert config == undamaged(fixture)[0]
        torch.testing.assert_close(weights, undamaged(fixture)[1], atol=0, rtol=0)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@few
@given(fixture=st.sampled_from(ARCHIVES), random=RANDOMS)
def test_a_short_archive(fixture, random):
    data = fixture.path.read_bytes()
    length = random.randrange(len(data))
    with scratch() as folder:
        (folder / "m.nemo").write_bytes(data[: length - length % random.choice([1, 512])])
        assert_refused_or_unchanged(fixture, folder / "m.nemo")


@few
@given(fixture=st.sampled_from(ARCHIVES[::2]), random=RANDOMS)
def test_a_damaged_header(fixture, random):
    data = bytearray(fixture.path.read_bytes())
    start = random.choice([match.start() - 257 for match in re.finditer(b"ustar", data)])
    data[start + random.randrange(512)] ^= random.randrange(1, 256)
    with scratch() as folder:
        (folder / "m.nemo").write_bytes(data)
        assert_refused_or_unchanged(fixture, folder / "m.nemo")


@few
@given(
    fixture=st.sampled_from([*ARCHIVES, LIGHTNING, GEMMA, LORA]),
    random=RANDOMS,
)
def test_a_short_or_missing_file_of_weights(fixture, random):
    with scratch() as folder:
        copy = copy_of(fixture, folder)
        files = [file for file in sorted(copy.rglob("*")) if file.is_file()]
        file = random.choice([f for f in files if re.search("weights|ckpt", str(f))])
        if random.random() < 0.3:
            file.unlink()
        else:
            file.write_bytes(file.read_bytes()[: random.randrange(file.stat().st_size)])
        assert_refused_or_unchanged(fixture, copy)


@pytest.mark.parametrize(
    ("fixture", "name"),
    [(GPT_2B, "model_config.yaml"), (CORE_DIST, "model_config.yaml"), (LORA, "context/model.yaml")],
)
@settings(few, max_examples=12)
@given(random=RANDOMS)
def test_a_setting_of_any_type_gets_a_message_or_a_whole_model(fixture, name, random):
    with scratch() as folder:
        copy = copy_of(fixture, folder)
        edit_yaml(copy / name, {random.choice(settings_read(fixture)): random.choice(ODD_VALUES)})
        with suppress(MegarunError):
            assert read_whole(fixture, copy)[1].keys() == undamaged(fixture)[1].keys()


@few
@given(random=RANDOMS)
def test_a_changed_graph_gets_a_message_or_a_whole_model(random):
    with scratch() as folder:
        context = copy_of(GEMMA, folder) / "context"
        (context / "model.yaml").unlink()
        text = (context / "io.json").read_text()
        word = random.choice([*re.finditer(r'"[^"]*"', text)])
        other = random.choice(["null", "7", "[]", "{}", '"ref"', '"leaf"', '"pyref"'])
        (context / "io.json").write_text(text[: word.start()] + other + text[word.end() :])
        with suppress(MegarunError):
            assert read_whole(GEMMA, context)[1].keys() == undamaged(GEMMA)[1].keys()
