"""A Hugging Face hub on loopback, which serves one folder and can be made to fail."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = None
        self.failures = []  # for the next requests: a status, "silence", "gated" or "limit"
        self.is_mirror = False  # which lists only branches, and without sizes
        self.requests = []
        self.bytes_sent = {}
        self.closing = threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        files = {f.name: f.read_bytes() for f in hub.folder.iterdir() if f.is_file()}
        failure = hub.failures.pop(0) if hub.failures else None
        if failure == "silence":
            hub.closing.wait(60)
        elif failure == "gated":
            self._reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif failure == "limit":
            self._reply(429, b"", {"RateLimit": '"api";r=0;t=55'})
        elif failure:
            self._reply(failure, b"")
        elif hub.is_mirror and path.startswith("/api/") and COMMIT in path:
            self._reply(404, b"")
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            self._reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            sizes = {name: None if hub.is_mirror else len(data) for name, data in files.items()}
            siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            about = {"id": "org/tiny", "sha": COMMIT, "siblings": siblings}
            self._reply(200, json.dumps(about).encode())
        else:
            name = path.rpartition("/")[2]
            data, headers = files[name], {"ETag": _digest(files[name]), "X-Repo-Commit": COMMIT}
            if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                data = data[int(part[1]) : int(part[2]) + 1]
            hub.bytes_sent[name] = hub.bytes_sent.get(name, 0) + len(data) * (self.command == "GET")
            self._reply(206 if part else 200, data, headers)

    do_HEAD = do_GET

    def _reply(self, status, data, headers=None):
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(monkeypatch, cache):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("megarun.hub._PAUSES_SECONDS", (0, 0, 0))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
