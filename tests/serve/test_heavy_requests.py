"""A large request is refused before it becomes objects or tokens, and large ones together leave room for the others."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from looplm.serve import guard, load
from looplm.serve.errors import ApiError
from looplm.serve.settings import Settings
from looplm.text import tokenizer as tokenizer_module

TEXT = "/v1/completions"
values = st.recursive(
    st.none() | st.text('[]{},"\\a'), lambda each: st.lists(each) | st.dictionaries(st.text('[,"\\'), each)
)


def emptied(value):
    if isinstance(value, dict):
        return {str(index): emptied(each) for index, each in enumerate(value.values())}
    if isinstance(value, list):
        return list(map(emptied, value))
    return value and ""


@given(values)
def test_what_strings_hold_is_not_taken_for_structure(value):
    assert load.weight_when_parsed(json.dumps(value).encode()) == load.weight_when_parsed(
        json.dumps(emptied(value)).encode()
    )


def test_the_nesting_limit_is_that_of_the_other_readers():
    assert load.weight_when_parsed(b"[" * 128 + b"]" * 127 + b",[]]")
    with pytest.raises(ApiError, match="128"):
        load.weight_when_parsed(b'{"a":' + b"[" * 128 + b"]" * 128 + b"}")


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        ([1], 100_000, "100,000 arrays and objects"),
        ("", 500_000, "500,000 strings"),
        (1, 2_000_002, "2,000,000 values"),
    ],
)
def test_many_tiny_objects(server, item, count, cause):
    status, body = server.call(TEXT, {"prompt": [item] * count})
    assert status == 413 and cause in body["error"]["message"]


def test_a_long_text_is_counted_only_until_it_is_too_long(llm, monkeypatch):
    encode = tokenizer_module.encoded
    sizes = []
    monkeypatch.setattr(
        tokenizer_module, "encoded", lambda backend, text: sizes.append(len(text)) or encode(backend, text)
    )
    assert llm.tokenizer.surely_exceeds("a, b. " * 1_000_000, 50_000)
    assert sum(sizes) < 200_000
    text = "The heron is grey. " * 8000
    assert not llm.tokenizer.surely_exceeds(text, len(llm.tokenizer.encode(text)))


def test_large_bodies_share_an_allowance_that_small_ones_do_not_need(monkeypatch):
    monkeypatch.setattr(load, "ALLOWANCE", 2 * load.LIGHT)
    monkeypatch.setattr(guard, "MAX_BODY_SECONDS", 0.05)

    async def scenario():
        may_answer = asyncio.Event()

        async def app(scope, receive, send):
            if len((await receive())["body"]) > load.LIGHT:
                await may_answer.wait()
            await send({"status": 200})

        async def post(size, more=False):
            messages = asyncio.Queue()
            messages.put_nowait({"type": "http.request", "body": b" " * size, "more_body": more})
            sent = asyncio.Queue()
            scope = {"type": "http", "path": TEXT, "headers": [(b"host", b"localhost")]}
            await guarded(scope, messages.get, sent.put)
            return sent.get_nowait()["status"]

        guarded = guard.Guard(app, Settings("tiny"))
        assert await post(3 * load.LIGHT, more=True) == 408  # and gives its part back
        first = asyncio.create_task(post(3 * load.LIGHT))
        await asyncio.sleep(0)
        assert [await post(2 * load.LIGHT), await post(load.LIGHT)] == [429, 200]
        may_answer.set()
        assert [await first, await post(3 * load.LIGHT)] == [200, 200]

    asyncio.run(scenario())
