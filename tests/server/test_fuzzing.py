"""Requests that Schemathesis makes up from /openapi.json."""

import hypothesis
import pytest
import schemathesis
from schemathesis.checks import not_a_server_error

import megarun
from megarun.server.app import Server
from megarun.server.settings import ServerSettings

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def document(reference):
    """The context and queue are short, so that whatever is accepted is also quick."""
    with (
        megarun.load(reference.folder, device="cpu", max_length=32, cache_tokens=4096) as llm,
        Server(llm, ServerSettings(port=0, name="tiny", max_queue=16)) as server,
    ):
        llm.generate("Compile the kernels", max_tokens=2, logprobs=1)
        yield schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def fuzz(operation, mode):
    """The statuses that were seen."""
    statuses = set()

    @hypothesis.settings(max_examples=10, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(operation.as_strategy(generation_mode=mode))
    def check(case):
        if case.path_parameters and case.method == "POST":
            case.path_parameters |= {"name": "tiny", "version": "1"}
        statuses.add(case.call_and_validate(checks=[not_a_server_error], timeout=120).status_code)

    check()
    return statuses


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_no_request_gives_a_server_error(document, mode):
    operations = [result.ok() for result in document.get_all_operations()]
    if mode.is_negative:
        operations = [operation for operation in operations if operation.body]
    statuses = set().union(*(fuzz(operation, mode) for operation in operations))
    assert 400 in statuses and (mode.is_negative or 200 in statuses)
