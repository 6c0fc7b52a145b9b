"""The dashboard in headless Chromium."""

import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import missing

WAIT_MS = 120_000
MARKUP = '=1+1 <img src=x onerror=alert(1)> "it\'s" $(id) `id`'
# A browser trusts loopback as it does https, so plain http needs another name for it.
_PLAIN_HOST = "tunery.test"
_FLAGS = [
    *(f"--disable-{it}" for it in ("background-networking", "component-update", "sync", "quic")),
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {_PLAIN_HOST} 127.0.0.1",
]


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


def sign_in(page, stack):
    page.get_by_label("API key").fill(stack.http.headers["authorization"].split()[1])
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Main")).to_be_visible()


@contextmanager
def visits(browser):
    """Yields a function that opens a page and signs in.

    On exit, it asserts that no page had an error or sent a request outside the service.
    """
    contexts, faults = [], []

    def visit(stack, route="", *, refusals=(), url=None):
        url = url or stack.url
        contexts.append(browser.new_context())
        page = contexts[-1].new_page()
        page.set_default_timeout(WAIT_MS)
        key = stack.http.headers["authorization"].split()[1]

        def note_message(message):
            if message.type == "error" and not any(each in message.text for each in refusals):
                faults.append(f"{message.text} {message.location['url']}")

        def note_request(request):
            if not request.url.startswith((f"{url}/", "blob:")) or key in request.url:
                faults.append(request.url)

        page.on("console", note_message)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", note_request)
        page.goto(f"{url}/#/{route}")
        sign_in(page, stack)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def field(page, path):
    return page.locator(f'[data-path="{path}"]').locator("input, select, textarea").first


def drop(page, name, content):
    make = """([name, text]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([text], name));
        return transfer;
    }"""
    files = page.evaluate_handle(make, [name, content.decode()])
    page.locator(".drop-zone").first.dispatch_event("drop", {"dataTransfer": files})


@contextmanager
def prefixing_proxy(stack, prefix):
    """Serves a stack under a path, on plain http. Yields that URL."""

    class Relay(BaseHTTPRequestHandler):
        def relay(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            path, headers = self.path.removeprefix(prefix), dict(self.headers)
            answer = client.request(self.command, path, content=content, headers=headers)
            self.send_response_only(answer.status_code if path != self.path else 404)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = relay

    client = httpx.Client(base_url=stack.url, timeout=120)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{_PLAIN_HOST}:{server.server_port}{prefix}"
        finally:
            server.shutdown()
