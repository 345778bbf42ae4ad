"""Faults that no request can cause, put in by hand."""

import pytest
from fastapi.testclient import TestClient

import looplm
from looplm.serve.app import create_app
from looplm.serve.settings import Settings

REQUEST = {"prompt": "Once", "max_tokens": 4, "seed": 0}


def fails_once(monkeypatch, owner, name):
    def broken(*_):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(owner, name, broken)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["pass", "admission", "text"])
def test_a_fault_ends_its_request_and_the_next_is_served(model, monkeypatch, place, stream):
    llm = looplm.LLM(model, threads=1, prefix_cache=False)
    places = {
        "pass": (llm.engine.runner, "advance"),
        "admission": (llm.engine, "_admit"),
        "text": (looplm.text.TextStream, "push"),
    }
    with TestClient(create_app(llm, Settings("tiny")), base_url="http://localhost") as client:
        expected = client.post("/v1/completions", json=REQUEST).json()["choices"]
        fails_once(monkeypatch, *places[place])
        failed = client.post("/v1/completions", json=REQUEST | {"stream": stream})
        assert failed.status_code == (200 if stream else 500) and "server_error" in failed.text
        assert client.post("/v1/completions", json=REQUEST).json()["choices"] == expected
    assert llm.engine.cache.bytes_in_use == 0
