"""moto's S3 server on loopback, which counts what it is asked and can be made to fail."""

import os
import threading
from contextlib import contextmanager

import fsspec
from moto.backends import get_backend
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

SECRET = "a-secret-that-nothing-may-show"
_DENIAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Store:
    def __init__(self):
        self.requests = []  # of (method, path, the number of bytes in its range)
        self.fault = lambda method, path: None  # may act, and may give "deny" or "stall"
        self.closing = threading.Event()
        self._moto = create_backend_app("s3")

    def __call__(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        first, last = map(int, environ.get("HTTP_RANGE", "bytes=1-0")[6:].split("-"))
        self.requests.append((method, path, last + 1 - first))
        if fault := self.fault(method, path):
            self.closing.wait(60 if fault == "stall" else 0)
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [] if method == "HEAD" else [_DENIAL]
        return self._moto(environ, start_response)

    @property
    def client(self):
        return fsspec.filesystem("s3", use_listings_cache=False)

    def put(self, source, url):
        """A file or a folder. A run's tracker goes last, as its trainer writes it."""
        files = [source] if source.is_file() else [f for f in source.rglob("*") if f.is_file()]
        for file in sorted(files, key=lambda file: file.name.startswith("latest_")):
            self.client.pipe_file(url + str(file).removeprefix(str(source)), file.read_bytes())
        return url

    def bytes_read(self, suffix):
        return sum(count for _, path, count in self.requests if path.endswith(suffix))


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextmanager
def mock_s3(monkeypatch):
    """With an empty `s3://runs`. Child processes find it too, and no client looks elsewhere."""
    store = Store()
    server = make_server("127.0.0.1", 0, store, threaded=True, request_handler=_Quiet)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        store.client.mkdir("runs")
        yield store
    finally:
        store.closing.set()
        server.shutdown()
        get_backend("s3").reset()
