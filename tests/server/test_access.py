"""Logins, and the guard against other sites' pages."""

import re

import openai
import pytest
import tritonclient.grpc
from starlette.requests import Request
from tritonclient.utils import InferenceServerException

from megarun.protocols.wire import Refusal
from megarun.server import app
from megarun.server.app import listen
from megarun.server.gate import check_access
from megarun.server.settings import Login, ServerSettings
from support.commands import run_megarun
from support.serving import NAME, PROMPT, Client, error_message, triton_inputs

KEY, USER, PASSWORD = "sesame", "baker", "pâte: à choux"
HEALTH = {"/health", "/v1/health", "/v1/triton_health", "/v2/health/live", "/v2/health/ready"}
UNLISTED = ["/", "/index.html", "/web/main.js", "/openapi.json", "/completions", "/health/../info"]


@pytest.fixture(scope="module")
def server(llm):
    settings = ServerSettings(port=0, grpc_port=0, name=NAME, login=Login(KEY, USER, PASSWORD))
    with app.Server(llm, settings) as started:
        yield started


def test_every_route_but_health_needs_the_login(client):
    paths = client.get("/openapi.json", auth=("", KEY)).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert paths.keys() > HEALTH and len(routes) > 30
    for method, path in [*routes, *(("get", path) for path in UNLISTED), ("post", "/health")]:
        reply = client.request(method, re.sub("{.*?}", "1", path.replace("{name}", NAME)))
        if method == "get" and path in HEALTH:
            assert reply.status_code == 200
        else:
            assert "login" in error_message(reply, 401)
            assert reply.headers["WWW-Authenticate"].startswith("Basic")


@pytest.mark.parametrize(
    ("user", "password", "status"),
    [
        (USER, PASSWORD, 200),
        ("anybody", KEY, 200),
        ("other", PASSWORD, 401),
        (USER, PASSWORD[:-1], 401),
        (USER, "", 401),
    ],
)
def test_passwords(client, user, password, status):
    assert client.get("/", auth=(user.encode(), password.encode())).status_code == status


@pytest.mark.parametrize("header", ["Bearer", f"Bearer {KEY}x", "Bearer é", "Basic", "Basic ="])
def test_a_wrong_header(client, header):
    assert client.get("/v1/models", headers={"Authorization": header}).status_code == 401


def test_openais_client_sends_the_key(server, openai_client):
    with pytest.raises(openai.AuthenticationError):
        openai_client.models.list()
    assert [model.id for model in openai_client.copy(api_key=KEY).models.list()] == [NAME]


def test_grpc_needs_the_login_except_for_health(server):
    inputs = triton_inputs(tritonclient.grpc, prompts=[PROMPT], max_length=[1])
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}") as triton:
        assert triton.is_server_live() and triton.is_server_ready()
        for call, *arguments in [
            (triton.get_server_metadata,),
            (triton.is_model_ready, NAME),
            (triton.get_model_metadata, NAME),
            (triton.get_model_config, NAME),
            (triton.infer, NAME, inputs),
        ]:
            assert call(*arguments, headers={"authorization": f"Bearer {KEY}"})
            for headers in (None, {"authorization": "Bearer wrong"}):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    call(*arguments, headers=headers)


def test_a_page_port_has_a_login_of_its_own(start_server):
    server, client = start_server(page_port=0, page_login=Login(None, USER, "secret"))
    assert client.get("/info").status_code == 200
    with Client(f"http://127.0.0.1:{server.page_port}") as page:
        assert page.get("/info").status_code == 401
        assert page.get("/info", auth=(USER, "secret")).status_code == 200


@pytest.mark.parametrize(
    ("flags", "variable", "named"),
    [
        (["--username", USER], None, "no default"),
        (["--password", "secret"], None, "go together"),
        (["--api-key", ""], None, "api_key is empty"),
        ([], "MEGARUN_API_KEY", "api_key is empty"),
        (["--username", USER], "MEGARUN_PASSWORD", "password is empty"),
        (["--port", 70000], None, "port"),
        (["--port", 8001, "--grpc-port", 8001], None, "twice"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_opened(monkeypatch, flags, variable, named):
    if variable:
        monkeypatch.setenv(variable, "")
    run = run_megarun("serve", "absent", *flags)
    assert run.status == 2 and named in run.stderr


def test_a_port_in_use_is_refused_before_the_model_is_opened(server):
    run = run_megarun("serve", "absent", "--port", server.port)
    assert run.status == 2 and f"cannot listen on 127.0.0.1:{server.port}" in run.stderr


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", KEY, False), (ServerSettings.host, None, False)],
)
def test_a_wide_open_server_warns(start_server, monkeypatch, caplog, host, key, warns):
    monkeypatch.setattr(app, "listen", lambda _, port: listen("127.0.0.1", port))
    monkeypatch.setattr(app, "check_can_listen", lambda _: None)
    start_server(host=host, login=Login(key))
    assert ("anybody who can reach" in caplog.text) == warns
    assert ("MEGARUN_API_KEY" in caplog.text) == warns


def test_other_sites_cannot_drive_a_server(start_server):
    server, client = start_server(allowed_hosts=["Proxy.example"])
    own = f"localhost:{server.port}"
    for host, origin, status in [
        (own, f"http://{own}", 200),
        (own, "https://proxy.example", 200),
        ("proxy.example", None, 200),
        (own, "https://site.example", 403),
        (own, "http://localhost:1", 403),
        (own, "null", 403),
        # A site that has pointed its name at this machine.
        ("site.example", "http://site.example", 403),
        ("site.example", None, 403),
    ]:
        headers = {"Host": host, "Origin": origin, "Content-Type": "text/plain"}
        reply = client.post("/tokenize", data='{"prompt": "a"}', headers=headers)
        assert reply.status_code == status, (host, origin)
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_on_a_network_only_pages_need_a_known_name():
    def request(**headers):
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "path": "/api", "server": ("192.0.2.1", 80)}
        return Request(scope | {"headers": pairs})

    page = {"host": "site.example", "origin": "http://site.example"}
    check_access(request(host="site.example"), Login(), [])
    check_access(request(**page), Login(), ["site.example"])
    check_access(request(**page, authorization=f"Bearer {KEY}"), Login(KEY), [])
    with pytest.raises(Refusal, match="--allow-host"):
        check_access(request(**page), Login(), [])
