"""Commands between steps, and the salt of cached prefixes."""

import pytest

import megarun
from megarun.checkpoint.saved_settings import Overrides
from megarun.engine import commands
from support.fixtures import LLAMA3

PROMPT, GREEDILY = list(range(70)), {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2, "dp": 2}, marks=pytest.mark.slow)])
def test_a_command_and_its_error_leave_a_stream_alone(layout, tmp_path):
    address = commands.Address(tmp_path / "gone", tmp_path / "gone", "", Overrides())
    with megarun.load(LLAMA3.path, **layout) as llm:
        (expected,) = llm.generate(PROMPT, **GREEDILY)
        token_ids = []
        for delta in llm.stream(PROMPT, **GREEDILY):
            token_ids += delta.token_ids
            llm.driver.control(commands.Wake())
            with pytest.raises(megarun.CheckpointError, match="gone"):
                llm.driver.control(commands.PrepareSave(address, commands.Opened()))
        assert token_ids == expected.token_ids


def test_a_new_salt_hides_what_was_cached():
    with megarun.load(LLAMA3.path) as llm:

        def count_hits():
            before = llm.stats.num_cache_hit_tokens
            llm.generate(PROMPT, **GREEDILY)
            return llm.stats.num_cache_hit_tokens - before

        assert [count_hits(), count_hits()] == [0, 64]
        llm.driver.control(commands.Wake(salt=b"other"))
        assert [count_hits(), count_hits()] == [0, 64]
