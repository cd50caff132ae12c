"""The commands that listen on ports."""

import re
import sys

import pytest
import tritonclient.http

import megarun
from megarun.compat import megatron_gpt_eval, shared, triton_deploy
from megarun.compat.megatron_gpt_eval import MegatronGPTModel, MegatronServer
from megarun.server.app import Server
from support.fixtures import Fixture
from support.serving import Client, triton_inputs

pytestmark = pytest.mark.slow  # most of these load a model of their own

NEMO1, NEMO2 = Fixture("nemo1-mcore-torchdist-o2"), Fixture("nemo2-llama32-tp2")
PROMPT = "The river carries"


@pytest.fixture
def visit(monkeypatch):
    """Makes a server call the given function instead of waiting for a signal."""
    visited = []

    def set_visitor(visitor):
        def serve(server):
            with server:
                visited.append(visitor(server))

        monkeypatch.setattr(Server, "serve", serve)

    monkeypatch.setattr(shared, "load_isolated", megarun.load)
    yield set_visitor
    assert len(visited) == 1


def check_generate(url, twin):
    with Client(url) as api:
        reply = api.ask("/generate", sentences=[PROMPT], tokens_to_generate=6, greedy=True)
    assert reply["sentences"] == [PROMPT + twin.text(PROMPT, 6)]


@pytest.mark.parametrize("password", [None, "1234"])
def test_the_nemo_1_server_and_its_page(password, visit, run_script, twin_of):
    twin = twin_of(NEMO1)

    @visit
    def as_a_client(server):
        assert sys.stdout.getvalue().count("*" * 27) == 4
        log = sys.stderr.getvalue()
        api_url, page_url = re.findall(r"http://127.0.0.1:\d+", log)
        check_generate(api_url, twin)
        with Client(page_url) as page:
            assert page.get("/", auth=("test", "test2")).status_code == 401
            page.auth = "test", password or re.search(r"password (\S+)", log)[1]
            assert "<html" in page.get("/").text
            defaults = page.get("/info").json()["page"]
        assert (defaults["chat"], defaults["user"], len(defaults["attributes"])) == (True, "Ada", 8)

    keys = "server=True", "web_server=True", "port=0", "web_port=0", "chat=True"
    keys += f"password={password or 'null'}", "chatbot_config.value=True", "chatbot_config.user=Ada"
    assert run_script(megatron_gpt_eval, f"gpt_model_file={NEMO1.path}", *keys).status == 0


def test_megatron_server(visit, twin_of):
    twin = twin_of(NEMO1)
    visit(lambda server: check_generate(server.url, twin))
    MegatronServer(MegatronGPTModel.restore_from(NEMO1.path).cuda()).run("127.0.0.1", port=0)


def test_the_triton_launcher(visit, run_script, twin_of):
    twin = twin_of(NEMO2)

    @visit
    def as_a_client(server):
        with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
            inputs = triton_inputs(tritonclient.http, prompts=[PROMPT] * 2, max_length=[6, 3])
            sentences = client.infer("llama", inputs, "2").as_numpy("sentences")
        assert [row[0].decode() for row in sentences] == [twin.text(PROMPT, n) for n in (6, 3)]

    flags = "-tmn", "llama", "-tmv", 2, "-trp", 0, "-tha", "127.0.0.1", "--grpc_port", 0
    flags += "-ng", 2, "-nn", 1, "-tps", 2, "-pps", 1, "-cps", 1, "-emps", 1, "-mbs", 1
    run = run_script(triton_deploy, "-nc", NEMO2.path, *flags, "-dm", "-fd", "-lc")
    assert run.status == 0
    assert "reduced tp=2 to one process" in run.stderr
    assert "grpc://127.0.0.1" in run.stderr
