"""Starts `looplm serve` and talks to it, with as little work as can be: the client shares the server's cores."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from typing import IO

from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, process: subprocess.Popen, url: str) -> None:
        self.process = process
        self.url = url
        self.headers = {"Content-Type": "application/json"}

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection(self.url.removeprefix("http://"), timeout=600))

    def send(self, connection: HTTPConnection, path: str, body: object, headers: dict | None = None) -> None:
        """A GET without a body. A dict is sent as JSON, and anything else as it is."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, self.headers | (headers or {}))

    @contextmanager
    def open(self, path: str, body: object = None, headers: dict | None = None) -> Iterator[HTTPResponse]:
        with self.connect() as connection:
            self.send(connection, path, body, headers)
            with connection.getresponse() as response:
                yield response

    @contextmanager
    def open_narrow(self, path: str, body: dict) -> Iterator[HTTPResponse]:
        """A response whose socket buffers are soon full if it is not read. On loopback they usually hold megabytes."""
        with self.connect() as connection:
            connection.sock = socket.socket()
            connection.sock.settimeout(connection.timeout)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 512)  # the sender's buffer follows this
            connection.sock.connect((connection.host, connection.port))
            self.send(connection, path, body)
            with connection.getresponse() as response:
                yield response

    def call(self, path: str, body: object = None, headers: dict | None = None) -> tuple[int, dict]:
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        """By name, with a label's value after a colon."""
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {":".join([each.name.removeprefix("looplm_"), *each.labels.values()]): each.value for each in samples}


def events(response: HTTPResponse) -> Iterator[dict]:
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    raise ConnectionError(f"the stream broke off (status {response.status})")


@contextmanager
def serving(model: object, *options: object, log: IO | None = None) -> Iterator[Server]:
    command = [sys.executable, "-m", "looplm", "serve", *map(str, [model, "--port", 0, *options])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                raise RuntimeError(f"the server ended with status {process.wait()}")
            yield Server(process, url)
        finally:
            process.kill()
