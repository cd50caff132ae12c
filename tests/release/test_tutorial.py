"""The tutorial's server and client. `test_manual.py` runs its other commands."""

import json
import re
import shlex
from pathlib import Path

import pytest

from support.serving import megarun_serve

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_server_answers_the_client_with_a_valid_call(tmp_path, capsys):
    page = (ROOT / "docs/tutorial.md").read_text()
    run, *flags = shlex.split(re.search(r"^megarun serve (.*)", page, re.MULTILINE)[1])
    client = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    with megarun_serve(tmp_path / "log", ROOT / run, *flags) as served:
        address = re.search(r"http://\S+", served.log.read_text())[0]
        exec(client.replace("http://127.0.0.1:8000", address), {})
    assert json.loads(capsys.readouterr().out) in ({"sea": "calm"}, {"sea": "stormy"})
