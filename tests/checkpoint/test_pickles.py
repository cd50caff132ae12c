import os
import pickle

import torch

from megarun.checkpoint.storage.files import Blob
from megarun.checkpoint.storage.pickles import read_torch_save, unpickle


def test_a_function_named_in_a_pickle_is_not_called(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    record = unpickle(pickle.dumps(MakesFolder()))
    assert record.label.endswith(".mkdir")
    assert record.args == (str(tmp_path / "made"),)
    assert not (tmp_path / "made").exists()


def test_views_keep_their_offset_and_strides(tmp_path):
    view = torch.randn(6, 10).bfloat16()[1:, 2:9:2].T
    torch.save({"view": torch.nn.Parameter(view), "bytes": b"\xff"}, tmp_path / "saved.pt")
    saved = read_torch_save(Blob.of_file(tmp_path / "saved.pt"))
    assert torch.equal(saved["view"].narrow(1, 2, 3).read(), view[:, 2:5])
    assert saved["bytes"] == b"\xff"
