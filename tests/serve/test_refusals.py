import json

import openai
import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis.checks import not_a_server_error
from support import FIXTURES

from looplm.checkpoint.translation import translate
from looplm.plan.cache import cache_bytes
from looplm.serve.guard import MAX_BODY_BYTES
from looplm.serve.settings import Settings
from looplm.util.errors import LooplmError

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    TEXT: {"prompt": "Hi", "max_tokens": 1},
}
SIZES = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n")
TOOL = {"type": "function", "function": {"name": "f"}}


def said(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"web_search_options": {}}, "web_search_options is not supported"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported: use tools"),
        (CHAT, {"typical_p": 0.9}, "typical_p is not supported"),
        (TEXT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0].type"),
        (CHAT, said("Hi", "wizard"), "messages[0].role"),
        (CHAT, said(None), "messages[0]"),
        (CHAT, said("\ud83d"), "nicode"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"loops": 17}, "at most 16"),
        (CHAT, {"loops": True}, "loops"),
        (CHAT, {"exit_threshold": 1.5}, "exit_threshold"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"logit_bias": {"4096": 1}}, "4096"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [TOOL, TOOL]}, "same name"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
        (CHAT, {"chat_template_kwargs": {"eos_token": ""}}, "eos_token"),
        (CHAT, schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, schema({}) | {"ignore_eos": True}, "ignore_eos"),
        (CHAT, {"chat_template_kwargs": {"a": json.loads("[" * 700 + "]" * 700)}}, "nested too deeply"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "description": "a" * 300_000}}]}, "far more"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [4096]}, "out of range"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "128"),
        (TEXT, {"max_tokens": 0}, "echo"),
        (TEXT, {"prompt": [5] * 2000, "n": 128, "echo": True, "logprobs": 20}, "over 4,000,000 log probabilities"),
        (TEXT, {"n": 128, "max_tokens": 2000, "logprobs": 20}, "over 4,000,000 log probabilities"),
        (CHAT, {"n": 128, "max_tokens": None, "logprobs": True, "top_logprobs": 20}, "over 4,000,000 log prob"),
        (TEXT, {"stop_token_ids": [1] * 1025}, "1024"),
        (TEXT, {"stop": ["a"] * 65}, "at most 64"),
        (TEXT, {"stop_token_ids": [-1]}, "out of range"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_one_line_that_names_the_cause(server, path, fields, cause, stream):
    status, body = server.call(path, GOOD[path] | fields | {"stream": stream})
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert cause in body["error"]["message"] and "\n" not in body["error"]["message"]


def test_fields_that_cannot_change_the_answer_are_taken(server):
    fields = {
        "user": "a",
        "store": True,
        "metadata": {"a": "b"},
        "audio": None,
        "stop": None,
        "tools": [],
        "model": "x",
    }
    status, body = server.call(CHAT, GOOD[CHAT] | fields)
    assert (status, body["model"]) == (200, "tiny")


@pytest.mark.parametrize("fields", [{"prompt": "a " * 5000}, {"prompt": "a" * 300_000}, {"max_tokens": 4096}])
def test_the_context_limit_has_openais_code(client, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(**{"model": "tiny", "prompt": "Hi"} | fields)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (TEXT, b'{"prompt": ', {}, 400),
        (TEXT, b"[]", {}, 400),
        (TEXT, b"\xff\xfe\xff", {}, 400),
        (TEXT, b"[" * 100_000, {}, 400),
        (TEXT, b"\xef\xbb\xbf" + json.dumps(GOOD[TEXT], indent=1).replace("\n", "\r\n").encode(), {}, 200),
        (TEXT, GOOD[TEXT], {"Content-Type": "text/plain"}, 415),
        (TEXT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413),
        (TEXT, [b" " * MAX_BODY_BYTES, b" "], {}, 413),  # chunked
        (TEXT, None, {}, 405),
        ("/v1/embeddings", {}, {}, 404),
        ("/v1/models/other", None, {}, 404),
        ("/v1/models", None, {"Host": "other.example:8000"}, 400),
        ("/v1/models", None, {"Host": "127.0.0.1.other.example"}, 400),
        ("/v1/models", None, {"Host": "[::1]:8000"}, 200),
        (TEXT, GOOD[TEXT], {"Origin": "https://other.example"}, 403),
        (TEXT, GOOD[TEXT], {"Origin": "null"}, 403),
        (TEXT, GOOD[TEXT], {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        (TEXT, GOOD[TEXT], {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bodies_and_headers(server, path, body, headers, status):
    with server.open(path, body, headers) as response:
        assert (response.status, "error" in json.load(response)) == (status, status != 200)
        assert "access-control-allow-origin" not in response.headers


def test_prompts_are_never_logged(server, model):
    for fields in ({}, {"loops": 7}, {"loops": 0}, {"max_tokens": 9999}):
        server.call(TEXT, GOOD[TEXT] | {"prompt": "my secret"} | fields)
    log = (model.parent / "log").read_text()
    assert "loops=7" in log and "secret" not in log and "Traceback" not in log


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "192.0.2.1", "other.example"])
def test_another_address_needs_a_key_or_an_opt_out(host):
    with pytest.raises(LooplmError, match="--api-key"):
        Settings("a", host=host)
    with pytest.raises(LooplmError, match="empty"):
        Settings("a", host=host, api_key="")
    assert Settings("a", host=host, api_key="key").host == Settings("a", host=host, no_auth=True).host == host


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_request_from_the_schema_gives_a_server_error(server, mode):
    statuses = set()
    for found in schemathesis.openapi.from_url(f"{server.url}/openapi.json").get_all_operations():
        operation = found.ok()
        only_counts = operation.path.endswith("_tokens")  # with the body of another route
        if only_counts or (mode.is_negative and operation.method != "post"):
            continue

        @settings(max_examples=40 if operation.path in GOOD else 15)
        @given(operation.as_strategy(mode))
        def check(case):
            if isinstance(body := case.body, dict):  # keeps the answers short
                sizes = [key for key in SIZES if type(body.get(key)) is int]
                case.body = (
                    body | {"max_tokens": body.get("max_tokens") or 3} | {key: min(abs(body[key]), 3) for key in sizes}
                )
            statuses.add((case.method, case.call_and_validate(checks=[not_a_server_error]).status_code))

        check()
    assert ("POST", 400 if mode.is_negative else 200) in statuses


@pytest.mark.parametrize(("name", "size"), [("Nanbeige4.2-3B", 180_224), ("Ouro-1.4B", 786_432)])
def test_the_budget_counts_a_cache_for_every_loop(name, size):
    config = json.loads((FIXTURES / "released-configs" / name / "config.json").read_text())
    assert cache_bytes(translate(config).spec, 2, 1024) == 1024 * size


def test_a_seed_of_minus_one_is_a_fresh_one(server):
    body = GOOD[TEXT] | {"seed": -1, "temperature": 2, "max_tokens": 20, "ignore_eos": True}
    assert server.call(TEXT, body)[1]["choices"] != server.call(TEXT, body)[1]["choices"]
