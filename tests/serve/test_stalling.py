"""Clients that stop reading, or stop sending, on a server in this process whose limits are a second or less."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection, IncompleteRead
from queue import SimpleQueue

import pytest
from support import folder

import looplm
from benchmarks.serve.client import Server, events
from looplm.serve import process
from looplm.serve.settings import Settings

TEXT = "/v1/completions"
FLOOD = {"prompt": "a", "n": 16, "max_tokens": 500, "logprobs": 20, "ignore_eos": True, "seed": 0, "loops": 1}


@pytest.fixture
def running(monkeypatch):
    """(a client, the server's LLM, the uvicorn server, its thread)"""
    monkeypatch.setattr("looplm.serve.worker.PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(process, "DRAIN_SECONDS", 0.5)
    servers, urls, bound = [], SimpleQueue(), process._bound

    def with_small_buffers(*address):
        listener = bound(*address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
        return listener

    class Noted(process._Server):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            servers.append(self)

    monkeypatch.setattr(process, "_bound", with_small_buffers)
    monkeypatch.setattr(process, "_Server", Noted)
    llm = looplm.LLM(folder("trained-ouro"), threads=1)
    settings = Settings("tiny", port=0, max_queue=16)
    thread = threading.Thread(target=process.run, args=(lambda: llm, settings, urls.put, lambda _: None), daemon=True)
    thread.start()
    yield Server(None, urls.get(timeout=60)), llm, servers[0], thread
    servers[0].should_exit = True
    thread.join(20)


@contextmanager
def stalled(client, llm, wait_for):
    """A stream that nobody reads, once the server has paused it."""
    with closing(HTTPConnection(client.url.removeprefix("http://"), timeout=60)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        connection.sock.connect((connection.host, connection.port))
        client.send(connection, TEXT, FLOOD | {"stream": True})
        wait_for(lambda: client.metrics()["generated_tokens_total"] > 0 and llm.engine.is_idle)
        assert client.metrics()["generated_tokens_total"] < 16 * 500
        yield connection


def test_a_stalled_reader_gives_up_its_place_and_later_reads_the_same_text(running, wait_for):
    client, llm, _, _ = running
    with stalled(client, llm, wait_for) as connection:
        assert llm.engine.cache.bytes_in_use == llm.engine.prefixes.bytes
        status, whole = client.call(TEXT, FLOOD | {"logprobs": None})
        assert status == 200
        texts = [""] * 16
        for event in events(connection.getresponse()):
            texts[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert texts == [choice["text"] for choice in whole["choices"]]


def test_a_connection_that_takes_nothing_is_closed(running, wait_for, monkeypatch):
    client, llm, _, _ = running
    with stalled(client, llm, wait_for) as connection:
        monkeypatch.setattr(process, "STALLED_SECONDS", 0)
        wait_for(lambda: client.metrics().get("answers_total:cancelled") == 16)
        with pytest.raises((ConnectionError, IncompleteRead, json.JSONDecodeError)):
            list(events(connection.getresponse()))


def test_neither_a_stalled_reader_nor_a_stalled_sender_holds_up_a_shutdown(running, wait_for):
    client, llm, server, thread = running
    with stalled(client, llm, wait_for), client.connect() as sender:
        client.send(sender, TEXT, {"prompt": "a"}, {"Content-Length": "9999"})
        client.metrics()
        server.should_exit = True
        thread.join(20)
        assert not thread.is_alive()


def test_no_count_spells_out_another_clients_prompt(server):
    def cached(prompt):
        return server.call(TEXT, {"prompt": prompt, "max_tokens": 1})[1]["usage"]["prompt_tokens_details"]

    secret = list(range(100, 170))
    cached(secret)
    assert [cached([*secret[:known], 9, 9])["cached_tokens"] for known in (20, 40, 41, 65)] == [0, 32, 32, 64]
