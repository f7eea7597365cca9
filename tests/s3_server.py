"""moto's S3 server on 127.0.0.1, behind a proxy that can fail, cut and delay each request."""

import atexit
import contextlib
import functools
import http.client
import http.server
import logging
import os
import socket
import threading
import uuid
from typing import NamedTuple

import fsspec

KEY, SECRET = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]


class Request(NamedTuple):
    method: str
    path: str
    bytes: int


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, len(body))
        proxy.requests.append(request)
        fault = proxy.rule(request)
        if proxy.delay_secs or fault == "delay":
            threading.Event().wait(proxy.delay_secs or 0.1)
        if fault in ("fail", "deny"):
            status, code = (500, "InternalError") if fault == "fail" else (403, "AccessDenied")
            # Some servers quote the request.
            quoted = f"{self.headers.get('Authorization')} {SECRET}"
            self.answer(status, [], f"<Error><Code>{code}</Code><Message>{quoted}</Message></Error>".encode())
            return
        if fault != "cut":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.moto_port, timeout=120)) as moto:
                moto.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
                response = moto.getresponse()
                content = response.read()
            if fault != "lose the answer":
                self.answer(response.status, response.getheaders(), content, is_cut=fault == "cut the answer")
            if fault not in ("lose the answer", "cut the answer"):
                return
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def answer(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers if name.title() != "Connection"}
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if is_cut else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_any


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client may be killed."""


class S3:
    """`rule` gets each request, and returns None or a fault. `files` reaches the server past the proxy."""

    FAULTS = ("fail", "cut", "lose the answer", "cut the answer", "delay")

    def __init__(self):
        self.requests, self.rule, self.delay_secs = [], lambda request: None, 0
        proxy = _Server(("127.0.0.1", 0), _Handler)
        proxy.proxy, self.url = self, f"http://127.0.0.1:{proxy.server_port}"
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        atexit.register(moto.stop)
        self.moto_port = moto.get_host_and_port()[1]
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        self.files = fsspec.filesystem(
            "s3", endpoint_url=f"http://127.0.0.1:{self.moto_port}", use_listings_cache=False
        )

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.files.mkdir(name)
        return f"s3://{name}"

    @contextlib.contextmanager
    def with_rule(self, rule=lambda request: None):
        """Yields the requests of the block."""
        self.rule, self.requests = rule, []
        try:
            yield self.requests
        finally:
            self.rule, self.requests = lambda request: None, []


_one = functools.cache(S3)


def started():
    """Returns this process's server, and points the environment at it. A test case puts that back when it ends."""
    s3 = _one()
    os.environ.update(AWS_ENDPOINT_URL=s3.url, FSSPEC_S3_ENDPOINT_URL=s3.url)
    fsspec.config.set_conf_env(fsspec.config.conf)
    return s3
