"""Ways to work the web page, and a relay that stands for a server that dies or restarts."""

import select
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium on the PATH"
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


@pytest.fixture
def open_page(browser, server):
    """Checks that no script fails, and that nothing is asked of another host."""
    problems, contexts = [], []

    def open_at(url=server.url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent.url))
        page.goto(url)
        expect(page.get_by_role("tabpanel")).to_be_visible()
        return page

    yield open_at
    for context in contexts:
        context.close()
    assert not problems


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def be_greedy(page, max_tokens):
    field(page, "Greedy").check()
    field(page, "Max new tokens").fill(str(max_tokens))


def generate(page, prompt):
    field(page, "Prompt").fill(prompt)
    button(page, "Generate").click()
    expect(page.locator("#playground .speed")).to_have_attribute("aria-busy", "false")
    expect(button(page, "Clear")).to_be_enabled()
    return field(page, "Output").text_content()


def say(page, message):
    field(page, "Message").fill(message)
    field(page, "Message").press("Enter")
    expect(button(page, "Retry")).to_be_enabled()
    return page.locator(".assistant > .text").last.text_content()


class Relay(socketserver.ThreadingTCPServer):
    """Passes bytes to and from the server at `target`. While that is None, it hangs up."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, client, address):
        if not (target := self.target):
            return
        url = urlsplit(target)
        with suppress(OSError), socket.create_connection((url.hostname, url.port)) as server:
            while True:
                for end in select.select([client, server], [], [], 0.02)[0]:
                    if self.target != target or not (data := end.recv(65536)):
                        return
                    (server if end is client else client).sendall(data)
                if self.target != target:
                    return


@contextmanager
def relaying(target):
    with Relay(target) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield relay
        finally:
            relay.target = None
            relay.shutdown()
