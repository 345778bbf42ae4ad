"""Turns of typed messages, as Inkling writes them, in Python's chat and in the server."""

import json

import openai
import pytest
from chat_templates import TYPED_MESSAGES, says, tokenizer_files
from fastapi.testclient import TestClient

import looplm
from looplm.serve.app import create_app
from looplm.serve.settings import Settings

ASK = [{"role": "user", "content": "When is high water?"}]
PARAMETERS = {"type": "object", "properties": {"port": {"enum": ["Oban"]}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
CALLED = {"name": "tide", "arguments": '{"port": "Oban"}'}
YES = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"answer": "yes"}}}}
THOUGHT = "<|message_model|><|content_thinking|>Look it up, é.<|end_message|>"
TEXT = "<|message_model|><|content_text|>One moment.<|end_message|>"
CALL = '<|message_model|>tide<|content_invoke_tool_json|>{"name":"tide","args":{"port":"Oban"}}<|end_message|>'
END = "<|content_model_end_sampling|>"


@pytest.fixture(scope="module")
def llm():
    model = looplm.build("vanilla", size=1, vocab_size=300)
    model.companions = tokenizer_files(TYPED_MESSAGES)
    return looplm.LLM(model, threads=1, device="cpu")


@pytest.fixture(scope="module")
def client(llm):
    with TestClient(create_app(llm, Settings("model")), base_url="http://localhost") as http:
        yield openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http, max_retries=0)


def prompt(llm, messages, **options):
    return llm.prepare(messages, **options).sequence.request.prompt


def test_a_turn_is_read_and_renders_as_it_was_written(llm):
    options = {"tools": [TIDE], **says(llm, THOUGHT + TEXT + CALL + CALL + END)}
    result = llm.chat(ASK, **options)
    assert (result.reasoning, result.text, result.finish_reason) == ("Look it up, é.", "One moment.", "tool_calls")
    assert [call["function"] for call in result.tool_calls] == [CALLED] * 2
    assert result.reasoning_tokens == len("Look it up, é.".encode()) + 2
    chunks = list(llm.stream(ASK, **options))
    assert ("".join(chunk.reasoning for chunk in chunks), "".join(chunks)) == (result.reasoning, result.text)

    so_far = prompt(llm, ASK, tools=[TIDE]) + result.token_ids
    later = prompt(llm, [*ASK, result.message, {"role": "tool", "content": "At noon."}], tools=[TIDE])
    assert later[: len(so_far)] == so_far


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (TEXT + "<|message_model|>ti", "One moment."),
        ("<|message_model|><|content_text|><think>is a tag", "<think>is a tag"),
        (CALL + END, '{"name":"tide","args":{"port":"Oban"}}'),  # no tool was offered
    ],
)
def test_what_is_text(llm, written, text):
    result = llm.chat(ASK, **says(llm, written))
    assert (result.text, result.reasoning, result.tool_calls) == (text, "", [])


def test_thinking_is_switched_off_by_its_effort(llm):
    assert "Effort: low" in llm.tokenizer.decode(prompt(llm, ASK, reasoning_effort="low"))
    assert "Effort: none" in llm.tokenizer.decode(prompt(llm, ASK, enable_thinking=False))


@pytest.mark.parametrize(
    ("options", "written", "is_allowed"),
    [
        ({"tool_choice": "required"}, THOUGHT + CALL + CALL, True),
        ({"tool_choice": "required"}, TEXT, False),
        ({"tool_choice": "required", "enable_thinking": False}, THOUGHT + CALL, False),
        ({"parallel_tool_calls": False}, THOUGHT + TEXT, True),
        ({"parallel_tool_calls": False}, TEXT + CALL, True),
        ({"parallel_tool_calls": False}, CALL + CALL, False),
        ({"parallel_tool_calls": False}, CALL.replace("Oban", "Leith"), False),
        ({"response_format": YES}, THOUGHT + TEXT.replace("One moment.", '{"answer": "yes"}'), True),
        ({"response_format": YES}, THOUGHT, False),
    ],
)
def test_a_grammar_allows_whole_turns(llm, options, written, is_allowed):
    def follows(constraint):
        for token in llm.tokenizer.encode(written + END):
            if not constraint.allowed()[token]:
                return False
            constraint = constraint.after(token)
        return True

    assert follows(llm.prepare(ASK, tools=[TIDE], **options).sequence.request.steering.constraint) == is_allowed


@pytest.mark.parametrize("begun", [{"content": '{"answer"'}, {"content": "", "reasoning_content": "Well"}])
def test_a_grammar_goes_on_from_an_open_message(llm, begun):
    field = list(begun)[-1]
    bias = {llm.tokenizer.message_tokens.end: 50}
    messages = [*ASK, {"role": "assistant", **begun}]
    result = llm.chat(messages, continue_final_message=field, response_format=YES, logit_bias=bias, max_tokens=200)
    assert json.loads(begun["content"] + result.text) == {"answer": "yes"}


def test_the_server_forces_a_call_and_refuses_an_image(llm, client):
    tokens = llm.tokenizer.message_tokens
    bias = {str(tokens.thinking): 50, str(tokens.end): 50}
    reply = client.chat.completions.create(model="model", messages=ASK, tools=[TIDE], tool_choice=TIDE, logit_bias=bias)
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (json.loads(call.function.arguments), choice.finish_reason) == ({"port": "Oban"}, "tool_calls")
    assert not choice.message.content

    seeing = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]
    with pytest.raises(openai.BadRequestError, match="image"):
        client.chat.completions.create(model="model", messages=seeing)
    with pytest.raises(looplm.LooplmError, match=r"not text.*image"):
        llm.chat(seeing)
