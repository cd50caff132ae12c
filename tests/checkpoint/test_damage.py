"""However a save is damaged, it is refused with a short message or it is still a whole model."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings, strategies

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.jobs.inspect import summarize_checkpoint
from support import saves, twins
from support.fixtures import DEEPSEEK, GPT3, MIXTRAL, PRECORE, QWEN2_MOE, ZARR

pytestmark = pytest.mark.slow

KINDS = {
    "torch_dist": GPT3,
    "zarr": ZARR,
    "per-rank": MIXTRAL,
    "per-rank before torch 1.6": PRECORE,
    "safetensors": None,
}
ODD_VALUES = [None, 0, 1, -1, 3, 0.5, 10**15, float("nan"), "x", True, [], [[1]], {"a": 1}]


def read_everything(path, **options):
    """Each weight, or None if the save is refused."""
    try:
        checkpoint = open_checkpoint(path, **options)
        summarize_checkpoint(checkpoint)
        weights = {name: weight.read() for name, weight in checkpoint.weights.items()}
    except megarun.MegarunError as error:
        assert 0 < len(str(error)) < 1000
        return None
    assert all(weights[name].shape == weight.shape for name, weight in checkpoint.weights.items())
    return weights


@pytest.fixture(scope="module", params=KINDS)
def save(request, tmp_path_factory):
    """A folder, its files, and its weights."""
    folder = tmp_path_factory.mktemp("damaged")
    if fixture := KINDS[request.param]:
        folder = saves.iteration_of(saves.copy_run(fixture, folder))
    else:
        twins.build("qwen2_moe").save_pretrained(folder, max_shard_size="60KB")
    if fixture == PRECORE:
        saves.edit_states(folder, lambda state: None, _use_new_zipfile_serialization=False)
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return folder, files, read_everything(folder)


@contextmanager
def holding(file, content):
    whole = file.read_bytes()
    file.unlink() if content is None else file.write_bytes(content)
    try:
        yield
    finally:
        file.write_bytes(whole)


@settings(max_examples=20)
@given(data=strategies.data())
def test_a_lost_or_shortened_file_never_changes_a_weight(save, data):
    folder, files, expected = save
    file = data.draw(strategies.sampled_from(files))
    length = data.draw(strategies.none() | strategies.integers(0, file.stat().st_size - 1))
    with holding(file, None if length is None else file.read_bytes()[:length]):
        weights = read_everything(folder)
    if weights is not None:
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)


@settings(max_examples=40)
@given(random=strategies.randoms(use_true_random=True))
def test_changed_bytes_give_a_whole_model_or_a_message(save, random):
    folder, files, _ = save
    file = random.choice([file for file in files if not file.name[0].isdigit()])  # zarr's values
    content = bytearray(file.read_bytes())
    # A file's structure is at its two ends.
    at = random.randrange(-min(len(content), 3000), min(len(content), 20_000))
    for index in range(at, min(at + random.choice([1, 1, 4]), len(content))):
        content[index] = random.choice([0, 255, ord("9"), random.randrange(256)])
    with holding(file, content):
        read_everything(folder)


@pytest.fixture(scope="module", params=[DEEPSEEK, QWEN2_MOE], ids=lambda fixture: fixture.name)
def described(request):
    """A save, and the names of the settings that are read from it."""
    return request.param.path, sorted(open_checkpoint(request.param.path).settings.origins)


@settings(max_examples=30)
@given(random=strategies.randoms(use_true_random=True))
def test_any_value_of_any_setting_gives_a_whole_model_or_a_message(described, random):
    path, names = described
    read_everything(path, config={random.choice(names): random.choice(ODD_VALUES)})
