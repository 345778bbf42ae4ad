"""Responses and Messages against their makers' types, and against chat completions."""

import json
import logging

import anthropic
import openai
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from looplm.serve import load
from looplm.serve.responses import kept

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT = "/v1/messages/count_tokens"
ASK = [{"role": "user", "content": "When?"}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {"name": "tide", "description": "High water.", "parameters": PORT}
PLAIN = {CHAT: {"messages": ASK}, RESPONSES: {"input": ASK}, MESSAGES: {"messages": ASK}, COUNT: {"messages": ASK}}
WITH_TOOL = {
    CHAT: PLAIN[CHAT] | {"tools": [{"type": "function", "function": TIDE}]},
    RESPONSES: PLAIN[RESPONSES] | {"tools": [{"type": "function", **TIDE}]},
    MESSAGES: PLAIN[MESSAGES] | {"tools": [{"name": "tide", "description": "High water.", "input_schema": PORT}]},
}
EVENTS = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}


def raw_events(server, path, body):
    with server.open(path, body | {"stream": True}) as response:
        assert response.status == 200
        frames = [frame.split("\n") for frame in response.read().decode().removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def streamed(server, path, body):
    events = [event for event in raw_events(server, path, body) if event["type"] != "ping"]
    return [EVENTS[path].validate_python(event, strict=True) for event in events]


def whole(server, path, body):
    status, answer = server.call(path, body)
    assert status == 200, answer
    return (Response if path == RESPONSES else Message).model_validate(answer, strict=True)


def without_ids(blocks):
    return [block.model_dump(exclude={"id", "call_id"}, exclude_none=True) for block in blocks]


@pytest.mark.parametrize(("limit", "status"), [(4096, "completed"), (2, "incomplete")])
def test_a_response_is_the_same_whole_and_streamed(server, actor, limit, status):
    actor.says = f"Wait, é.\n{actor.call('tide', port='Oban')}\n{actor.call('tide', port='Mull')}"
    body = WITH_TOOL[RESPONSES] | {"max_output_tokens": limit}
    response = whole(server, RESPONSES, body)
    kinds = ["reasoning", "message", "function_call", "function_call"] if limit > 2 else ["reasoning"]
    assert (response.status, response.output[-1].status) == (status, status)
    assert [item.type for item in response.output] == kinds

    events = streamed(server, RESPONSES, body)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{status}")
    final = events[-1].response
    assert without_ids(final.output) == without_ids(response.output)
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for item in final.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    assert (
        final.usage.output_tokens
        == response.usage.output_tokens
        >= final.usage.output_tokens_details.reasoning_tokens
        > 0
    )


@pytest.mark.parametrize(
    ("fields", "kinds", "ending"),
    [
        ({}, ["thinking", "text", "tool_use"], ("tool_use", None)),
        ({"thinking": {"type": "disabled"}}, ["text", "tool_use"], ("tool_use", None)),
        ({"max_tokens": 2}, ["thinking"], ("max_tokens", None)),
        ({"stop_sequences": ["never", "it."]}, ["thinking", "text"], ("stop_sequence", "it.")),
        ({"stop_sequences": ["Wait"]}, ["thinking", "text"], ("stop_sequence", "Wait")),
    ],
)
def test_a_message_is_the_same_whole_and_streamed(server, claude, actor, fields, kinds, ending):
    body = WITH_TOOL[MESSAGES] | {"model": "tiny", "max_tokens": 32_000} | fields
    message = whole(server, MESSAGES, body)
    assert ([block.type for block in message.content], (message.stop_reason, message.stop_sequence)) == (kinds, ending)
    assert streamed(server, MESSAGES, body)[-1].type == "message_stop"
    with claude.messages.stream(**body) as stream:
        final = stream.get_final_message()
    assert without_ids(final.content) == without_ids(message.content)
    assert (final.stop_reason, final.stop_sequence) == ending
    counted = server.call(COUNT, body)[1]["input_tokens"]
    assert final.usage.input_tokens + final.usage.cache_read_input_tokens == counted
    assert final.usage.cache_read_input_tokens > 0


def test_all_protocols_show_the_model_the_same_conversation(server, actor):
    """The second is written as Codex writes one, and the third as Claude Code does."""
    actor.says = ""
    arguments = {"port": "Oban"}
    called = {"name": "tide", "arguments": json.dumps(arguments)}
    cached = {"cache_control": {"type": "ephemeral"}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        *ASK,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [{"function": called}]},
        {"role": "tool", "content": "Six."},
        {"role": "system", "content": "Hurry."},
    ]
    codex = {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]},
            *ASK,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}], "phase": "commentary"},
            {"type": "function_call", "call_id": "a", **called},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Six."}]},
            {"role": "developer", "content": "Hurry."},
        ],
        "tools": [{"type": "function", "strict": False, **TIDE}, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {},
    }
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "a"},
        {"type": "redacted_thinking", "data": "a"},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "tide", "input": arguments},
    ]
    system = ["x-anthropic-billing-header: cch=1;", "Be brief.", "Be kind."]
    claude_code = {
        "system": [{"type": "text", "text": text, **cached} for text in system],
        "messages": [
            *ASK,
            {"role": "assistant", "content": said},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Six.", **cached}]},
            {"role": "system", "content": "Hurry."},
        ],
        "max_tokens": 64_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
    }
    usage = server.call(CHAT, WITH_TOOL[CHAT] | {"messages": chat})[1]["usage"]
    assert whole(server, RESPONSES, codex).usage.input_tokens == usage["prompt_tokens"]
    whole(server, f"{MESSAGES}?beta=true", WITH_TOOL[MESSAGES] | claude_code)
    assert actor.prompts == [actor.prompts[0]] * 3
    assert "system\nBe brief.\n\nBe kind.\n" in actor.prompts[0] and "Six.\n\nHurry.\n" in actor.prompts[0]
    assert server.call(f"{RESPONSES}/input_tokens", codex)[1]["input_tokens"] == usage["prompt_tokens"]


def test_custom_tools_and_namespaces_come_back_as_they_were_declared(server, actor):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"},
    }
    sea = {"type": "namespace", "name": "sea", "description": "", "tools": [{"type": "function", **TIDE}]}
    actor.says = actor.call("patch", input='+a "b"\n-c') + "\n" + actor.call("sea__tide", port="Oban")
    body = {"input": ASK, "tools": [patch, sea], "reasoning": {"effort": "none"}}
    custom, function = streamed(server, RESPONSES, body)[-1].response.output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+a "b"\n-c')
    assert (function.namespace, function.name, function.arguments) == ("sea", "tide", '{"port": "Oban"}')
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."}
    whole(server, RESPONSES, body | {"input": [*ASK, custom.to_dict(), function.to_dict(), result]})
    assert actor.says in actor.prompts[-1] and "[+-].*" in actor.prompts[-1]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"tool_choice": "required"}),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "tide"}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "name": "a", "schema": PORT}}}),
        (MESSAGES, {"tool_choice": {"type": "any"}}),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "tide"}}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": PORT}}}),
    ],
)
def test_a_forced_call_or_a_schema_allows_nothing_else(server, actor, path, fields):
    """The script fails where the grammar forbids it, so this also shows how a failure ends a stream."""
    actor.says = '{"port": "Oban", "more": 1}'
    events = raw_events(server, path, WITH_TOOL[path] | fields)
    if path == MESSAGES:
        assert ErrorResponse.model_validate(events[-1]).error.type == "api_error"
    else:
        error, failed = map(EVENTS[path].validate_python, events[-2:])
        assert (error.type, failed.response.status, failed.response.error.code) == ("error", "failed", "server_error")


def test_a_last_message_of_the_assistant_is_continued(server, actor):
    actor.says = " six."
    message = whole(server, MESSAGES, {"messages": [*ASK, {"role": "assistant", "content": "At"}]})
    assert actor.prompts[0].endswith("\n\nAt") and [block.text for block in message.content] == [" six."]


def test_an_item_stands_for_its_text_while_it_is_kept(server, actor, monkeypatch):
    def going_on(response, whole_items=False):
        items = [
            item.to_dict() if whole_items else {"type": "item_reference", "id": item.id} for item in response.output
        ]
        return server.call(RESPONSES, {"input": [*ASK, *items, *ASK]})[0]

    actor.says = "At six."
    response = whole(server, RESPONSES, PLAIN[RESPONSES])
    assert going_on(response) == going_on(response, whole_items=True) == 200
    assert actor.prompts[-1] == actor.prompts[-2] and "The moon.\n</think>\n\nAt six." in actor.prompts[-1]
    assert going_on(whole(server, RESPONSES, PLAIN[RESPONSES] | {"store": False})) == 400
    monkeypatch.setattr(kept, "MAX_KEPT_BYTES", 1000)
    newer = whole(server, RESPONSES, PLAIN[RESPONSES])
    assert (going_on(response), going_on(newer)) == (400, 200)


@pytest.mark.parametrize("path", [RESPONSES, f"{RESPONSES}/input_tokens"])
def test_the_items_that_a_request_refers_to_add_to_its_size(server, actor, monkeypatch, path):
    actor.says = "At six."
    reference = {"id": whole(server, RESPONSES, PLAIN[RESPONSES]).output[-1].id}
    large = json.dumps({"role": "user", "content": "a" * (1 << 20)})
    monkeypatch.setattr(kept.KeptItems, "get", lambda *_: large)
    assert server.call(path, {"input": [reference] * 8})[0] == 413
    monkeypatch.setattr("looplm.serve.responses.request._MAX_REFERRED_BYTES", 2 * load.ALLOWANCE)
    assert server.call(path, {"input": [reference] * 65})[0] == 429


def said(*blocks, role="user"):
    return [{"role": role, "content": list(blocks)}]


USE = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}
IMAGE = {"type": "image", "source": {}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id is not supported: this server keeps no"),
        (RESPONSES, {"conversation": "a"}, "conversation is not supported"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format is not supported"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs is not supported"),
        (RESPONSES, {"input": []}, "input is missing or empty"),
        (RESPONSES, {"input": said({"type": "input_image"})}, "input[0].content[0]: the type 'input_image'"),
        (RESPONSES, {"input": [{"type": "a\n" * 999}]}, "input[0]: the type 'a"),
        (RESPONSES, {"input": [{"id": "a"}]}, "not kept here"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search is not supported"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, "tools[0]: the type 'file_search'"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (RESPONSES, {"loops": 17}, "at most 16"),
        (MESSAGES, {"messages": said(IMAGE)}, "messages[0].content[0]: the type 'image'"),
        (MESSAGES, {"messages": said({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})}, "'image'"),
        (MESSAGES, {"messages": said(USE)}, "cannot have a tool_use"),
        (MESSAGES, {"messages": ASK + said(USE, role="assistant")}, "a tool_result must follow"),
        (MESSAGES, {"messages": said()}, "empty"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "web_search_20250305"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers is not supported"),
        (MESSAGES, {"messages": ASK * 10_001}, "10000"),
        (COUNT, {"messages": None}, "messages: Field required"),
    ],
)
def test_what_cannot_be_honoured_gets_one_line_in_the_protocols_shape(server, path, fields, cause):
    status, body = server.call(path, PLAIN[path] | fields | {"stream": True})
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert cause in body["error"]["message"] and "\n" not in body["error"]["message"]
    assert len(body["error"]["message"]) < 300 and ("type" in body) == (path != RESPONSES)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT])
def test_the_guards_hold_on_the_new_paths(server, actor, path):
    def outcome(headers, body=PLAIN[path]):
        status, answer = server.call(path, body, headers)
        assert (answer.get("type") == "error") == (status != 200 and path != RESPONSES)
        return status, answer["error"]["type"] if status != 200 else None

    assert outcome({"x-api-key": "wrong"}) == (401, "authentication_error")
    assert outcome({"x-api-key": "wrong", "Authorization": f"Bearer {server.headers['x-api-key']}"}) == (200, None)
    assert outcome({"Origin": "https://other.example"}) == (403, "permission_error")
    assert outcome({"Content-Length": str(9 << 20)}, b"")[0] == 413


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_salt_keeps_a_prompt_from_other_clients(server, actor, path):
    def cached(salt):
        usage = whole(server, path, WITH_TOOL[path] | {"cache_salt": path + salt, "max_tokens": 1}).usage
        return usage.cache_read_input_tokens if path == MESSAGES else usage.input_tokens_details.cached_tokens

    assert (cached("a"), cached("b")) == (0, 0) and cached("a") >= 32


@pytest.mark.parametrize("words", [5000, 150_000])
def test_a_full_context_has_the_words_that_agents_look_for(gpt, claude, served, words):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "a " * words}]}
    context = served.spec.context
    expected = f"maximum context length is {context} tokens.*exceeds the context window"
    with pytest.raises(openai.BadRequestError, match=expected):
        gpt.chat.completions.create(**request)
    with pytest.raises(openai.BadRequestError, match=expected) as caught:
        gpt.responses.create(model="tiny", input=request["messages"])
    assert caught.value.code == "context_length_exceeded"
    tokens = claude.messages.count_tokens(**request).input_tokens
    numbers = f"{tokens} tokens > {context - 1} maximum" if words == 5000 else ""
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {numbers}"):
        claude.messages.create(**request, max_tokens=1)
    assert tokens > words


def test_a_full_cache_is_a_full_context(server, served, monkeypatch):
    monkeypatch.setattr(served.engine, "bytes_needed", lambda _: served.engine.budget + 1)
    assert server.call(CHAT, PLAIN[CHAT])[1]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("path", "event"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
def test_a_quiet_stream_shows_that_it_is_alive(server, actor, monkeypatch, path, event):
    monkeypatch.setattr("looplm.serve.answer.KEEP_ALIVE_SECONDS", 0.001)
    assert [each["type"] for each in raw_events(server, path, WITH_TOOL[path])].count(event) > 1


def test_the_log_has_a_line_for_each_request_and_names_an_unknown_field_once(server, actor, caplog, wait_for):
    actor.says = "secret"
    neutral = {"typical_p": 1.0, "mirostat": 0, "seed": -1, "n": 1, "functions": [], "new\nfield": "secret"}
    with caplog.at_level(logging.INFO, "looplm.serve"):
        usage = server.call(CHAT, PLAIN[CHAT] | neutral | {"max_tokens": -1})[1]["usage"]
        whole(server, MESSAGES, PLAIN[MESSAGES] | neutral | {"system": "secret"})
        server.call(RESPONSES, {"input": "secret", "loops": "secret"})
        wait_for(lambda: f"{RESPONSES} 400" in caplog.text)
    start = caplog.messages.index(r"ignoring the unknown field 'new\nfield'")
    chat, message, refused = caplog.messages[start + 1 :]
    assert chat.startswith(f"POST {CHAT} 200 seconds=") and chat.endswith("finish=stop")
    assert f"prompt={usage['prompt_tokens']} " in chat and f"generated={usage['completion_tokens']} " in chat
    assert message.startswith(f"POST {MESSAGES} 200") and refused.startswith(f"POST {RESPONSES} 400")
    assert "secret" not in caplog.text


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stalled_reader_is_paused_and_then_leaves_nothing_behind(server, actor, served, monkeypatch, wait_for, path):
    monkeypatch.setattr("looplm.serve.worker.PAUSE_SECONDS", 0.05)
    actor.says = "a " * 3500
    before = server.metrics()

    def grown(name):
        return server.metrics().get(name, 0) - before.get(name, 0)

    with server.open_narrow(path, PLAIN[path] | {"stream": True}):
        wait_for(lambda: served.engine.is_idle and grown("generated_tokens_total") > 0)
        assert grown("generated_tokens_total") < 3500
    wait_for(lambda: grown("answers_total:cancelled") == 1)
    assert served.engine.cache.bytes_in_use == served.engine.prefixes.bytes
