import gzip
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import megarun
from megarun.jobs.batch import job as running
from megarun.jobs.batch.answers import LocalAnswerer
from megarun.jobs.batch.output import Output
from megarun.jobs.batch.source import Source
from megarun.jobs.batch.spec import BatchSpec
from megarun.settings import Settings
from support.batches import (
    count_lines,
    numbered_prompts,
    read_jsonl,
    run_batch,
    wait_for_lines,
    write_jsonl,
)
from support.evaluating import add_save, copy_run
from support.fixtures import LLAMA2, LLAMA3

pytestmark = pytest.mark.slow

FLAGS = ["--max-tokens=4", "--seed=1", "--logit-bias=7=-inf", "--stop=never"]
STORED = Path(__file__).parent / "stored"


class Halfway:
    """A job whose output was cut in its third line."""

    def __init__(self, folder):
        self.source, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.record = folder / "out.jsonl.resume.json"
        self.whole = (folder / "whole").read_bytes()
        self.cut = self.output.read_bytes()

    def resume(self, *flags, **keywords):
        return run_batch(self.source, self.output, *FLAGS, *flags, **keywords)

    def assert_refused(self, cause, *flags, **keywords):
        before = {path: path.read_bytes() for path in self.output.parent.glob("out*")}
        run = self.resume(*flags, **keywords)
        assert run.status == 2
        assert cause in run.stderr
        assert "--overwrite" in run.stderr
        assert {path: path.read_bytes() for path in self.output.parent.glob("out*")} == before


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    output = folder / "out.jsonl"
    run_batch(write_jsonl(folder / "in.jsonl", numbered_prompts(5)), output, *FLAGS)
    shutil.copy(output, folder / "whole")
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3])[:-9])
    return folder


@pytest.fixture
def job(first_run, tmp_path):
    return Halfway(shutil.copytree(first_run, tmp_path / "moved"))


def as_version_1(record):
    stored = json.loads((STORED / "version-1/out.jsonl.resume.json").read_text())
    del record["settings"]
    return record | {"version": 1, "model": stored["model"]}


def test_a_cut_at_any_byte_resumes_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    rows = [{"prompt": "Café", "index": float("nan")}, {"prompt": 7}, {"text": "Why"}]
    job, output = BatchSpec(options=megarun.Options(max_tokens=3)), tmp_path / "out.jsonl"
    source = Source(write_jsonl(tmp_path / "in.jsonl", rows), None, job)
    with megarun.load(LLAMA3.path) as llm:
        answerer = LocalAnswerer(llm, Settings())
        origin = answerer.origin(3)
        answerer.origin = lambda version: origin
        running.run_batch(job, source, output, nullcontext(answerer))
        whole = output.read_bytes()
        for length in range(len(whole) + 1):
            output.write_bytes(whole[:length])
            tally = running.run_batch(job, source, output, nullcontext(answerer))
            assert output.read_bytes() == whole
            assert (tally.num_rows, tally.num_errors) == (3, 1)
            assert tally.num_kept == whole[:length].count(b"\n")


def test_a_killed_run_loses_no_finished_row(tmp_path):
    source, output = write_jsonl(tmp_path / "in.jsonl", numbered_prompts(20)), tmp_path / "out"
    flags = ["--max-tokens=100", "--ignore-eos"]
    command = [sys.executable, "-m", "megarun", "batch", LLAMA3.path, source, output, *flags]
    with subprocess.Popen([*command, "--max-batch-size=1"]) as process:
        try:
            wait_for_lines(output, 5, process)
        finally:
            process.kill()
    num_done = count_lines(output)
    assert num_done < 20
    assert f"{num_done} of them from an earlier run" in run_batch(source, output, *flags).stderr

    seed = json.loads((tmp_path / "out.resume.json").read_text())["seed"]
    run_batch(source, tmp_path / "whole", *flags, f"--seed={seed}")
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()
    assert [row["index"] for row in read_jsonl(output)] == list(range(20))


def test_paths_line_ends_and_batch_size_may_change(job, tmp_path):
    model = shutil.copytree(LLAMA3.folder, tmp_path / "elsewhere") / LLAMA3.path.name
    job.source.write_bytes(b"\xef\xbb\xbf" + job.source.read_bytes().replace(b"\n", b"\r\n\r\n"))
    record = job.record.read_bytes()
    run = job.resume("--max-batch-size=2", model=model)
    assert run.status == 0
    assert "Warning" not in run.stderr
    assert (job.output.read_bytes(), job.record.read_bytes()) == (job.whole, record)


def test_another_input_is_refused(job):
    write_jsonl(job.source, [{"id": 0, "prompt": "other"}, *numbered_prompts(5)[1:]])
    job.assert_refused("another input: its line with index 0")
    write_jsonl(
        job.source, [{"prompt": row["id"], "id": row["prompt"]} for row in numbered_prompts(5)]
    )
    job.assert_refused("another input")
    write_jsonl(
        job.source, [{"id": row["id"], "text": row["prompt"]} for row in numbered_prompts(5)]
    )
    job.assert_refused("another input")
    write_jsonl(job.source, numbered_prompts(1))
    job.assert_refused("line 2 answers none of the input's 1 rows")


def test_rows_may_be_added_and_bad_ones_put_right(job, tmp_path):
    rows = numbered_prompts(7)
    write_jsonl(job.source, [*rows[:3], {"id": 3, "prompt": 7}, rows[4]])
    assert job.resume().status == 1
    write_jsonl(job.source, rows)
    run = job.resume()
    assert (run.status, "7 rows, 4 of them from an earlier run" in run.stderr) == (0, True)
    run_batch(job.source, tmp_path / "whole.jsonl", *FLAGS)
    assert job.output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert job.record.read_bytes() == (tmp_path / "whole.jsonl.resume.json").read_bytes()


@pytest.mark.parametrize(
    ("change", "num_kept"),
    [
        (lambda lines: [lines[0], b"\0" * 9 + lines[1][9:], *lines[2:]], 4),
        (lambda lines: [lines[0][:9] + b"\0" * 99 + lines[2][9:], lines[3], b"\0" * 9], 1),
        (lambda lines: [lines[0][:-9] + b"\n", b"\n", lines[1]], 1),
        (lambda lines: lines[1::2], 2),
        (lambda lines: lines[::-1], 5),
    ],
)
def test_only_damaged_or_missing_lines_are_answered_again(job, change, num_kept):
    job.output.write_bytes(b"".join(change(job.whole.splitlines(keepends=True))))
    job.output.chmod(0o600)
    assert f"{num_kept} of them from an earlier run" in job.resume().stderr
    assert (job.output.read_bytes(), job.output.stat().st_mode & 0o777) == (job.whole, 0o600)


def test_a_kill_while_lines_are_put_right_loses_none(job, monkeypatch):
    job.output.write_bytes(b"\0\n" + b"".join(job.whole.splitlines(keepends=True)[2:]))
    with monkeypatch.context() as patch:
        patch.setattr(Output, "finish", lambda _: sys.exit(137))
        assert job.resume().status == 137
    assert "5 of them from an earlier run" in job.resume().stderr
    assert job.output.read_bytes() == job.whole


@pytest.mark.parametrize("names_the_save", [True, False])
def test_a_job_goes_on_with_the_save_that_began_it(job, tmp_path, names_the_save):
    run_folder = shutil.copytree(LLAMA3.folder, tmp_path / "elsewhere") / LLAMA3.path.name
    other = next(LLAMA2.path.glob("iter_*"))
    shutil.copytree(other, run_folder / "iter_0000099")
    (run_folder / "latest_checkpointed_iteration.txt").write_text("99")
    record = json.loads(job.record.read_text())
    if not names_the_save:  # as version 1 did not
        record = as_version_1(record)
        del record["save"]
    job.record.write_text(json.dumps(record))
    run = job.resume(model=run_folder)
    assert (run.status, job.output.read_bytes()) == (0, job.whole)
    assert "Going on with iter_0000010" in run.stderr


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_an_output_that_is_lost_in_mid_run_is_an_error(job, monkeypatch, change):
    append = Output.append

    def append_and_lose(output, line):
        append(output, line)
        if line.position == 4:
            change(job.output)

    monkeypatch.setattr(Output, "append", append_and_lose)
    run = job.resume()
    assert (run.status, "was deleted, moved or changed" in run.stderr) == (2, True)


def test_what_changes_no_answer_may_change(job):
    run = job.resume("--speculate=off", "--priority=3", "--cache-salt=a", "--no-prefix-cache")
    assert (run.status, "Warning" in run.stderr) == (0, False)
    assert job.output.read_bytes() == job.whole


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--seed=2", "seed was 1 and is now 2"),
        ("--temperature=0.5", "temperature was unset and is now 0.5"),
        ("--max-length=32", "max_length"),
        ("--details", "details"),
        ("--quantize=int8", 'other settings: quantize was unset and is now "int8"'),
        ("--cache-dtype=float16", "other settings: cache_dtype"),
        ("--arithmetic=bfloat16", "other settings: arithmetic"),
        ("--set=rotary_base=1000", "another model, with other settings"),
    ],
)
def test_other_options_are_refused(job, flag, cause):
    job.assert_refused(cause, flag)


def test_another_model_is_refused(job):
    job.assert_refused("another model", model=LLAMA2.path)


def test_another_precision_is_refused(job):
    job.assert_refused("dtype", "--dtype=float32")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:40], "damaged"),
        (lambda text: "[]", "not a resume record"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "has version 4"),
        (lambda text: text.replace('"seed"', '"sown"'), "no seed"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(job, change, cause):
    job.record.write_text(change(job.record.read_text()))
    job.assert_refused(cause)


def test_a_file_without_a_record_is_left_alone(job):
    job.record.unlink()
    job.assert_refused("out.jsonl.resume.json does not")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: [lines[0].replace(b"baker", b"maker")], "index 0 does not answer"),
        (lambda lines: lines + lines, "line 6 repeats row 0"),
        (lambda lines: [b"My notes\n"], "something other than rows"),
    ],
)
def test_an_edited_output_is_refused(job, change, cause):
    job.output.write_bytes(b"".join(change(job.whole.splitlines(keepends=True))))
    job.assert_refused(cause)


def test_overwrite_starts_again_but_only_once_the_model_has_loaded(job):
    assert job.resume("--overwrite", model=job.source).status == 2
    assert job.output.read_bytes() == job.cut
    assert job.resume("--overwrite", "--seed=2").status == 0
    assert count_lines(job.output) == 5
    assert job.output.read_bytes() != job.whole
    job.assert_refused("seed was 2 and is now 1")


def test_two_runs_cannot_write_one_file(job):
    with Output(job.output):
        assert "another run is writing" in job.resume("--overwrite").stderr
    assert job.output.read_bytes() == job.cut


def test_an_input_that_changes_in_mid_run_is_reported(job):
    rows = Source(job.source, None, BatchSpec()).rows()
    next(rows)
    write_jsonl(job.source, numbered_prompts(6))
    with pytest.raises(megarun.MegarunError, match="changed while"):
        list(rows)


def test_an_output_of_record_version_1_still_resumes(tmp_path):
    """Never rewrite these files: they stand for what users have on their disks."""
    folder = shutil.copytree(STORED / "version-1", tmp_path / "job")
    output = folder / "out.jsonl"
    kept = output.read_bytes().rpartition(b"\n")[0]
    flags = ["--max-tokens=6", "--ignore-eos", "--temperature=0.8", "--details"]
    run = run_batch(folder / "in.jsonl", output, *flags)
    assert run.status == 1
    assert "6 rows, 3 of them from an earlier run" in run.stderr
    assert output.read_bytes().startswith(kept)

    # Sums differ in their last bits between CPUs, so the rest is compared with a run on this one,
    # and with Megatron where a row is greedy.
    seed = json.loads((folder / "out.jsonl.resume.json").read_text())["seed"]
    run_batch(folder / "in.jsonl", folder / "whole.jsonl", *flags, f"--seed={seed}")
    rows = read_jsonl(output)
    assert rows[3:] == read_jsonl(folder / "whole.jsonl")[3:]
    assert rows[5]["token_ids"] == LLAMA3.expected["greedy"][0].tolist()[:6]


def test_version_1_goes_on_as_it_began(tmp_path):
    """It wrote JSON Lines under any name, and took an Alpaca row's `input` alone."""
    rows = [{"instruction": "Count", "input": "The baker"}] * 2
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet"
    run_batch(source, tmp_path / "whole", *FLAGS, "--field=input")
    output.write_bytes((tmp_path / "whole").read_bytes()[:-9])
    record = as_version_1(json.loads((tmp_path / "whole.resume.json").read_text()))
    del record["options"]["prompt_field"]
    (tmp_path / "out.parquet.resume.json").write_text(json.dumps(record))
    assert run_batch(source, output, *FLAGS).status == 0
    assert output.read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize("version", [2, 3])
def test_a_parquet_job_of_each_record_version_still_resumes(version, tmp_path):
    """Never rewrite these files. Row 1's line is damaged, and row 4's is cut short."""
    folder = shutil.copytree(STORED / f"version-{version}", tmp_path / "job")
    kept = (folder / "out.parquet.jsonl").read_bytes().splitlines()
    flags = ["--max-tokens=6", "--ignore-eos", "--temperature=0", "--details"]
    run = run_batch(folder / "in.json", folder / "out.parquet", *flags)
    assert (run.status, "5 rows, 3 of them from an earlier run" in run.stderr) == (0, True)
    rows = pq.read_table(folder / "out.parquet").to_pylist()
    for index in (0, 2, 3):
        assert rows[index]["text"] == json.loads(kept[index])["text"]
    for index in (1, 4):
        assert rows[index]["token_ids"] == LLAMA3.expected["greedy"][0].tolist()[:6]


def test_a_finished_container_of_record_version_3_still_takes_more_rows(tmp_path):
    """Never rewrite these files. The rows are in OpenAI's format, whose ids tie them to lines."""
    folder = shutil.copytree(STORED / "version-3-finished", tmp_path / "job")
    source, output = folder / "in.jsonl", folder / "out.jsonl.gz"
    kept, rows = gzip.decompress(output.read_bytes()), read_jsonl(source)
    write_jsonl(source, [*rows, rows[0] | {"custom_id": "new"}])
    flags = ["--max-tokens=3", "--temperature=0"]
    assert 'cache_dtype was "bfloat16"' in run_batch(source, output, *flags).stderr
    run = run_batch(source, output, *flags, "--cache-dtype=bfloat16")
    assert (run.status, "3 rows, 2 of them from an earlier run" in run.stderr) == (0, True)
    added = gzip.decompress(output.read_bytes()).removeprefix(kept)
    assert json.loads(added)["custom_id"] == "new"


def test_a_job_on_a_mean_goes_on_with_the_saves_that_began_it(tmp_path):
    run = copy_run(tmp_path / "run", 100, 200)
    source, output = write_jsonl(tmp_path / "in.jsonl", numbered_prompts(3)), tmp_path / "out"
    flags = "--max-tokens=4", "--logprobs=0", "--average=2"
    run_batch(source, output, *flags, model=run)
    whole = output.read_bytes()
    output.write_bytes(whole[:-9])
    add_save(run, 300)
    assert run_batch(source, output, *flags, model=run).status == 0
    assert output.read_bytes() == whole
