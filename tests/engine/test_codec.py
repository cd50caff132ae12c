"""What crosses between processes is plain data."""

import os
import pickle
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

import megarun
from megarun.checkpoint.loader import open_checkpoint
from megarun.checkpoint.storage.files import IncompleteError
from megarun.engine import commands
from megarun.engine.codec import encode
from megarun.engine.launch.messages import CODEC, Assignment, Ended, Stepped
from megarun.engine.scheduler.messages import LogprobRow, Stats, Update
from megarun.settings import Settings
from megarun.tensors import in_memory
from support.fixtures import LLAMA3


def crossed(message):
    return CODEC.decode(encode(message))


def test_arrays_and_infinities_keep_their_bits():
    row = LogprobRow(-np.inf, {3: -0.1}, [], np.array([0.1, np.nan], np.float32))
    (update,) = crossed(Stepped(0, [Update(1, 0, [5], [row])], Stats())).updates
    assert (update.logprob_rows[0].logprob, update.logprob_rows[0].top) == (-np.inf, {3: -0.1})
    assert update.logprob_rows[0].vocabulary.tobytes() == row.vocabulary.tobytes()


def test_a_tensor_crosses_in_pieces(monkeypatch):
    monkeypatch.setattr("megarun.engine.codec._PIECE_BYTES", 7)
    values = torch.randn(5, 3).bfloat16().T
    command = crossed(commands.TakeTensors(commands.Tensors({"w": in_memory(values)}), salt=b"1"))
    assert torch.equal(command.tensors.tensors["w"].read(), values)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (IncompleteError("cut at \udcff"), IncompleteError),
        (FileNotFoundError("cut at"), OSError),
        (ZeroDivisionError("cut at"), megarun.EngineError),
    ],
)
def test_an_error_becomes_the_nearest_known_class(error, kind):
    received = crossed(Ended(error)).error
    assert (type(received), "cut at" in str(received)) == (kind, True)


def test_a_pickle_is_not_a_message(tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(msgspec.DecodeError):
        CODEC.decode(pickle.dumps(Touching()))
    assert not list(tmp_path.iterdir())


def test_settings_that_hold_objects_reach_a_rank_as_the_caller_read_them():
    config = {"hidden_size": 64, "num_attention_heads": 4, "params_dtype": torch.float32}
    overrides = open_checkpoint(LLAMA3.path, config=config).overrides
    address = commands.Address(LLAMA3.path, LLAMA3.path, "", overrides)
    (layer,) = crossed(commands.PrepareSave(address, commands.Opened())).address.overrides.settings
    assert layer.values == overrides.settings[0].values


def test_settings_can_be_changed_after_they_have_crossed():
    """As a job's other processes do to choose their GPU."""
    settings = crossed(Assignment("shape", Settings(tp=2, graphs=False))).settings
    assert settings.replace(device="cuda:1") == Settings(tp=2, graphs=False, device="cuda:1")


def test_settings_take_any_kind_of_path(tmp_path):
    (tmp_path / "save").mkdir()
    (entry,) = os.scandir(tmp_path)
    settings = crossed(Assignment("", Settings(speculate=entry, adapters={"a": entry}))).settings
    assert settings.speculate == settings.adapters["a"] == str(tmp_path / "save")
