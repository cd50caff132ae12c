import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarun import MegarunError
from megarun.jobs.batch import readers
from megarun.jobs.batch.readers import read_rows

ROWS = [{"id": "1", "prompt": "Café, then; tea"}, {"id": "2", "prompt": ' say "hi"\nnow'}]
CLEAN = {
    "in.jsonl": ("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS), ROWS),
    "in.json": (json.dumps(ROWS, indent=1) + "\n", ROWS),
    "one-line.json": (json.dumps(ROWS) + "\n", ROWS),
    "in.csv": ('id,prompt\n1,"Café, then; tea"\n2," say ""hi""\nnow"\n', ROWS),
    "in.txt": ("Café, a\u2028b\n two \n", [{"prompt": "Café, a\u2028b"}, {"prompt": " two "}]),
}
WAYS_OF_SAVING = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n", 1) + "\n\t\n",
    "no last newline": lambda text: text[:-1],
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, *args):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, *args))

    return read


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("way", WAYS_OF_SAVING)
def test_the_way_of_saving_changes_nothing(read, name, way):
    text, expected = CLEAN[name]
    saved, rows = WAYS_OF_SAVING[way](text), [(0, expected[0], None), (1, expected[1], None)]
    assert read(name, saved) == rows
    assert read(f"{name}.gz", gzip.compress(saved.encode())) == rows


def test_an_array_reads_the_same_wherever_a_chunk_ends(read, monkeypatch):
    items = [{"a": [1.5e-7, -12345, True, None, "\\ ] é🌤"], "b": {}}, "text", 123456789, {"a": 1}]
    expected = [items[0], {"prompt": "text"}, {"line": "123456789"}, items[3]]
    for size in range(1, 80):
        monkeypatch.setattr(readers, "_CHUNK_CHARACTERS", size)
        assert [row.fields for row in read("in.json", json.dumps(items))] == expected


def test_a_list_above_json_lines_is_one_bad_row(read):
    bad, good = read("in.jsonl", '[1, 2]\n{"prompt": "a"}\n')
    assert ("one JSON object" in bad.problem, good.fields) == (True, {"prompt": "a"})


@pytest.mark.parametrize(
    "text",
    [
        "id;prompt\n1;a, b\n",
        "id\tprompt\n1\ta, b\n",
        "id|prompt\n1|a, b\n",
        '"id","prompt"\n"1","a, b"\n',
        'id, prompt\n1, "a, b"\n',
        ',,\nid,prompt,,\n,,,\n1,"a, b",,\n',
        "sep=;\nid;prompt\n1;a, b\n",
    ],
)
def test_tables_as_spreadsheets_save_them(read, text):
    assert read("in.CSV", text) == [(0, {"id": "1", "prompt": "a, b"}, None)]


def test_a_column_without_a_name_is_kept(read):
    (row,) = read("in.csv", ",PROMPT \n0,a\n")
    assert row.fields == {"column_1": "0", "PROMPT": "a"}


def test_a_long_cell_is_read_whole(read):
    assert read("in.csv", "prompt\n" + "a" * 200_000)[0].fields == {"prompt": "a" * 200_000}


@given(
    st.lists(st.text(st.sampled_from('ab ,;\t|"\né'), min_size=1).filter(str.strip), max_size=5),
    st.sampled_from(",;\t|"),
)
def test_what_a_csv_writer_wrote_reads_back(tmp_path_factory, prompts, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("n", "prompt"), *enumerate(prompts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert [row.fields["prompt"] for row in read_rows(path)] == prompts


@pytest.mark.parametrize(
    ("name", "middle", "cause"),
    [
        ("in.jsonl", b'{"prompt": "cut', "not valid JSON"),
        ("in.jsonl", b"[1, 2]", "one JSON object"),
        ("in.jsonl", b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ("in.jsonl", b'{"a": ' + b"[" * 200 + b"]" * 200 + b"}", "nested"),
        ("in.jsonl", b"[" * 100_000, "nested"),
        ("in.jsonl", b'{"a": ' + b"9" * 5000 + b"}", "digits"),
        ("in.jsonl", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("in.csv", b"caf\xe9", "not UTF-8"),
        ("in.csv", b"Hello, world", "2 cells, but the header has 1"),
        ("in.txt", b"caf\xe9", "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_spoils_its_own_row_only(read, name, middle, cause):
    good = b'{"prompt": "a"}' if name == "in.jsonl" else b"a"
    header = b"prompt\n" if name == "in.csv" else b""
    before, bad, after = read(name, header + b"\n".join([good, middle, good]))
    assert (before, after) == ((0, {"prompt": "a"}, None), (2, {"prompt": "a"}, None))
    assert cause in bad.problem


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "prompt\na\n".encode("utf-16"), "save it as UTF-8"),
        ("in.txt", "a\n".encode("utf-16-be"), "save it as UTF-8"),
        ("in.csv", "My prompts\nid,prompt\n1,a\n", "starts with 'My prompts'"),
        ("in.csv", "id,question\n1,a\n", "--field"),
        ("in.csv", "id,prompt,id\n1,a,2\n", "two columns named 'id'"),
        ("in.csv", "Prompt,PROMPT\na,b\n", "could each be 'prompt'"),
        ("in.csv", 'prompt\n\na\n"b\nc\n', "line 4"),
        ("in.json", '{\n"prompt": "a"\n}\n', "one JSON object"),
        ("in.json", '[{"prompt": "a"}, {"prompt": "b', "item 1 of the array"),
        ("in.json", '[{"prompt": "a"} {"prompt": "b"}]', "a comma"),
        ("in.json", '[{"prompt": "a"}] [1]', "after the end"),
        ("in.jsonl.gz", gzip.compress(b'{"prompt": "a"}\n' * 99, mtime=0)[:-9], "not a whole gzip"),
        ("in.parquet", b"PAR1\x15\x04", "not a whole Parquet"),
        ("in.xlsx", b"PK\3\4\0", "save the sheet as CSV"),
        ("in.bin", b"\7\0\1\0", "megarun eval"),
        ("in.txt", '{"prompt": "a"}\n', "--format"),
    ],
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(MegarunError, match=re.escape(cause)):
        read(name, content)


def test_the_format_of_another_name_comes_from_the_flag_or_the_first_line(read):
    assert read("in", '{"query": "a"}\n')[0].fields == {"query": "a"}
    assert read("in", "query\n")[0].fields == {"prompt": "query"}
    assert read("in.txt", "query\na\n", "csv")[0].fields == {"query": "a"}
    assert read("in.txt", '{"query": "a"}\n', "lines")[0].fields == {"prompt": '{"query": "a"}'}
