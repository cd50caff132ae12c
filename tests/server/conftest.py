import copy
import shutil
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest

import megarun
from megarun.server.app import Server
from megarun.server.settings import ServerSettings
from support.processes import wait_until
from support.serving import NAME, PROMPT, Client, Reference


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return Reference.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def trained(reference, tmp_path_factory):
    """The reference with other weights."""
    model, folder = copy.deepcopy(reference.model), tmp_path_factory.mktemp("trained")
    model.model.layers[0].mlp.down_proj.weight.neg_()
    model.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    other = replace(reference, folder=folder, model=model)
    assert other.generate(PROMPT, 12) != reference.generate(PROMPT, 12)
    return other


@pytest.fixture
def run(reference, tmp_path):
    """A run whose one save is the reference."""
    return shutil.copytree(reference.folder, tmp_path / "run/checkpoint-1").parent


@pytest.fixture(scope="session")
def llm(reference):
    with megarun.load(reference.folder, device="cpu", cache_tokens=65536) as loaded:
        loaded.generate("Compile the kernels", max_tokens=2, logprobs=1)
        yield loaded


@pytest.fixture(scope="module")
def server(llm):
    with Server(llm, ServerSettings(port=0, grpc_port=0, name=NAME)) as running:
        yield running


@pytest.fixture
def start_server(llm):
    """For a test that needs settings of its own. Gives the server and a client of it."""

    def start(model=llm, **settings):
        chosen = ServerSettings(**{"port": 0, "name": NAME} | settings)
        running = stack.enter_context(Server(model, chosen))
        return running, stack.enter_context(Client(running.url))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def client(server):
    with Client(server.url) as session:
        yield session


@pytest.fixture
def openai_client(server):
    warnings.filterwarnings("ignore", "deprecated")  # its own opinion of `completions`
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as session:
        yield session


@pytest.fixture
def slow_engine(llm, monkeypatch):
    """Makes a long answer outlast any test, and checks that the test leaves nothing running."""
    engine = llm.driver.engine
    step = engine.step

    def slow_step():
        time.sleep(0 if engine.is_idle else 0.05)
        return step()

    monkeypatch.setattr(engine, "step", slow_step)
    yield
    wait_until(lambda: engine.is_idle)
