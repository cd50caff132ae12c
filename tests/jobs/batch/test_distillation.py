"""A teacher's likeliest tokens, from Megatron's tokenised data to Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.batches import run_batch
from support.evaluating import write_indexed
from support.fixtures import LLAMA3

FLAGS = "--task", "score", "--prompt-logprobs", "3", "--dtype", "float32"


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_the_top_tokens_are_the_writers_as_typed_arrays(suffix, tmp_path):
    documents = LLAMA3.expected["input_ids"].tolist()
    documents[0] = documents[0][:9]
    write_indexed(tmp_path / "data", [*documents, [10**6]], "int32", code=4)
    run_batch(tmp_path / f"data{suffix}", tmp_path / "top.parquet", *FLAGS)
    table = pq.read_table(tmp_path / "top.parquet")
    for name, kind in (("top_token_ids", pa.int32()), ("top_logprobs", pa.float32())):
        assert table.schema.field(name).type == pa.list_(pa.list_(kind))
    *rows, bad = table.to_pylist()
    assert "1000000" in bad["error"] and bad["top_token_ids"] is None
    for row, document, logits in zip(rows, documents, LLAMA3.expected["logits"], strict=True):
        top = logits[: len(document) - 1].log_softmax(-1).topk(3)
        assert row["token_ids"] == document
        assert row["top_token_ids"] == [None, *top.indices.tolist()]
        assert row["top_logprobs"][1:] == pytest.approx(top.values.numpy(), abs=2e-4)


def test_a_document_past_the_context_is_scored_in_windows(tmp_path):
    document, logits = LLAMA3.expected["input_ids"][0].tolist(), LLAMA3.expected["logits"][0]
    write_indexed(tmp_path / "data", [document])
    flags = *FLAGS, "--max-length", "16", "--stride", "8"
    run_batch(tmp_path / "data", tmp_path / "top.parquet", *flags)
    (row,) = pq.read_table(tmp_path / "top.parquet").to_pylist()
    assert row["token_ids"] == document and len(row["top_token_ids"]) == len(document) > 16
    assert row["top_token_ids"][1:16] == logits[:15].topk(3).indices.tolist()
