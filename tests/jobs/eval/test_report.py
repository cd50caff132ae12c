"""The report in a real browser, the terminal's table, and TensorBoard's events."""

import shutil
import struct
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from pytest import approx
from tensorboardX.proto.event_pb2 import Event

from megarun.jobs.eval.report import write_report
from megarun.jobs.eval.results import new_row
from support.commands import run_megarun
from support.evaluating import STORIES, VALID, megatrons_loss

HOSTILE = '</p></title><script>document.title = "run"</script><img src="//a.invalid/">{{ 1 }}&amp;'


def row_of(run, iteration, loss):
    row = new_row(Path(run), Path(run, f"iter_{iteration}"), iteration, "")
    return row | {
        "consumed_tokens": iteration * 10**9,
        "data": {HOSTILE: {"loss": loss}},
        "samples": [{"prompt": HOSTILE, "text": HOSTILE, "token_ids": []}],
    }


@pytest.mark.slow
def test_the_report_in_a_browser(tmp_path):
    rows = [row_of("/runs/a", i, loss) for i, loss in enumerate([3.0, 2.0, 2.02, 2.6], 1)]
    rows += [row_of("/runs/<b>", 1, 2.5), new_row(Path("/runs/<b>"), Path("x"), 2, "")]
    rows[-1]["error"] = HOSTILE
    write_report(tmp_path / "report.html", rows)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page, asked = browser.new_page(offline=True), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert asked == [page.url]
        expect(page.locator("script, img, b")).to_have_count(0)
        assert page.locator(".answer p, h3, td.error").all_inner_texts() == [HOSTILE] * 7
        expect(page.locator(".findings span")).to_have_text(["a · 2", "a · 4"])
        chart = page.locator("svg:visible")
        expect(chart.locator("polyline")).to_have_count(2)
        expect(chart.get_by_text("jump")).to_have_text(["jump +29%"])
        heights = [
            float(c.get_attribute("cy"))
            for c in chart.locator(".run0 circle:not(.jump, .best)").all()
        ]
        assert (heights[3] - heights[1]) / (heights[0] - heights[1]) == approx(0.6, abs=0.01)
        page.locator("nav").get_by_text("consumed tokens").click()
        expect(chart.get_by_text("4B")).to_be_visible()


@pytest.mark.slow
def test_the_table_and_events_have_each_save_once(tmp_path):
    words = "eval", STORIES / "checkpoint", "--data", STORIES / VALID, "--out", tmp_path
    for chosen in (":100", ":200"):
        run = run_megarun(*words, "--iterations", chosen, "--tensorboard")
    expected = {each: megatrons_loss(STORIES, each)["loss"] for each in (100, 200)}
    lines = [line.split()[:4] for line in run.stdout.splitlines()[-2:]]
    assert lines == [
        ["stories", "100", "51.2k", f"{expected[100]:.4f}"],
        ["stories", "200", "102.4k", f"{expected[200]:.4f}"],
    ]
    assert [line.split()[-1] == "best" for line in run.stdout.splitlines()[-2:]] == [False, True]
    (file,) = (tmp_path / "tensorboard/stories").iterdir()
    data, points = file.read_bytes(), []
    while data:  # a length and its checksum, then an event and its checksum
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        points += [(event.step, v.simple_value) for v in event.summary.value if "/loss" in v.tag]
    assert points == [(step, approx(loss, abs=1e-5)) for step, loss in expected.items()]


def test_a_wrong_path_leaves_no_run_behind(tmp_path):
    (wrong := tmp_path / "stories").mkdir()
    words = "--data", STORIES / VALID, "--out", tmp_path / "out", "--iterations", 100
    assert run_megarun("eval", wrong, *words[:4]).status != 0
    run = run_megarun("eval", STORIES / "checkpoint", *words)
    assert ("failed" in run.stdout, run.stdout.splitlines()[-1].split()[0]) == (False, "stories")
