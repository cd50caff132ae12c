"""Commands between steps, and the salt of cached prefixes."""

import os
from pathlib import Path

import pytest

import megarun
from megarun.engine.scheduler.messages import Command
from support.controls import fail_on_the_last_rank, where_am_i
from support.fixtures import LLAMA3

PROMPT, GREEDILY = list(range(70)), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [({}, [0]), pytest.param({"pp": 2, "dp": 2}, [0, 1, 0, 1], marks=pytest.mark.slow)],
)
def test_a_command_runs_on_every_rank_between_steps(layout, ranks, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with megarun.load(LLAMA3.path, **layout) as llm:
        (expected,) = llm.generate(PROMPT, **GREEDILY)
        token_ids = []
        for delta in llm.stream(PROMPT, **GREEDILY):
            token_ids += delta.token_ids
            assert llm.driver.control(Command(where_am_i)) == ranks
            with pytest.raises(ValueError, match="planted"):
                llm.driver.control(Command(fail_on_the_last_rank))
        assert token_ids == expected.token_ids


def test_a_new_salt_hides_what_was_cached():
    with megarun.load(LLAMA3.path) as llm:

        def count_hits():
            before = llm.stats.num_cache_hit_tokens
            llm.generate(PROMPT, **GREEDILY)
            return llm.stats.num_cache_hit_tokens - before

        assert [count_hits(), count_hits()] == [0, 64]
        llm.driver.control(Command(where_am_i, salt=b"other"))
        assert [count_hits(), count_hits()] == [0, 64]
