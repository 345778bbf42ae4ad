"""A large answer is written away from the event loop, and in pieces, so that other streams go on."""

import json
import threading

import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import looplm
from looplm.serve import encoding
from looplm.serve.app import create_app
from looplm.serve.completions.choices import TextChoice
from looplm.serve.settings import Settings

values = st.recursive(
    st.none() | st.integers() | st.text(), lambda each: st.lists(each) | st.dictionaries(st.text(), each)
)


@given(values)
def test_the_pieces_are_the_same_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_ITEMS_AT_ONCE", 2)
        for each in (value, {"a": [value] * 5, "b": {}}):
            assert encoding.to_json_gently(each) == json.dumps(each, separators=(",", ":"))


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_answers_others_while_it_describes_an_echo(stream, monkeypatch):
    describe, statuses = TextChoice._prompt_rows, []

    def slowly(choice):
        other = threading.Thread(target=lambda: statuses.append(client.get("/health").status_code))
        other.start()
        other.join(10)
        statuses.append("described")
        return describe(choice)

    monkeypatch.setattr(TextChoice, "_prompt_rows", slowly)
    with TestClient(create_app(looplm.LLM("demo"), Settings("demo")), "http://localhost") as client:
        body = {"prompt": "Once upon", "echo": True, "logprobs": 2, "max_tokens": 0, "stream": stream}
        assert '"token_logprobs":[null,-' in client.post("/v1/completions", json=body).text
    assert statuses == [200, "described"]
