"""Schemas and tools, end to end."""

import json
from functools import partial
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from looplm.serve.completions.bodies import ChatBody
from looplm.serve.completions.request import prepare_chat_completion
from looplm.serve.settings import Settings
from looplm.serve.translator import Translator

CHAT = [{"role": "user", "content": "Will it rain in Oslo?"}]
ENDS_THINKING = {4: 4}  # </think>


class Forecast(BaseModel):
    city: Literal["Oslo", "007"]
    days: int = Field(ge=1, le=9)
    metric: bool


class Clock(BaseModel):
    pass


TOOLS = [openai.pydantic_function_tool(Forecast), openai.pydantic_function_tool(Clock)]
FORECAST = {"type": "function", "function": {"name": "Forecast"}}


@pytest.fixture
def request_():
    return {"model": "tiny", "messages": CHAT, "seed": 0, "max_tokens": 600, "logit_bias": ENDS_THINKING}


@pytest.mark.parametrize("thinking", [False, True])
def test_the_answer_obeys_the_schema_with_thinking_on_or_off(client, llm, request_, thinking):
    parse = partial(client.chat.completions.parse, **request_, n=3, extra_body={"enable_thinking": thinking})
    choices = parse(response_format=Forecast).choices
    assert all(isinstance(choice.message.parsed, Forecast) for choice in choices)
    assert any(hasattr(choice.message, "reasoning_content") for choice in choices) == thinking

    wanted = {
        "type": "json_schema",
        "json_schema": {"schema": Forecast.model_json_schema()},
    }
    body = request_ | {"n": 3, "response_format": wanted, "enable_thinking": thinking, "logit_bias": {"4": 4}}
    unspeculated = llm.complete(prepare_chat_completion(ChatBody(**body), Translator(llm, Settings(""))).transcripts)
    assert [choice.message.content for choice in choices] == [result.text for result in unspeculated]


def test_json_object_in_both_endpoints(client, llm):
    closing = dict.fromkeys(llm.tokenizer.encode('"') + llm.tokenizer.encode("}"), 30)
    request = {"model": "tiny", "seed": 0, "max_tokens": 200, "logit_bias": closing}
    request["extra_body"] = {"response_format": {"type": "json_object"}}
    assert isinstance(json.loads(client.completions.create(prompt="A", **request).choices[0].text), dict)
    assert isinstance(
        json.loads(
            client.chat.completions.create(messages=CHAT, reasoning_effort="none", **request).choices[0].message.content
        ),
        dict,
    )


@pytest.mark.parametrize("form", ["xml", "json"])
def test_a_named_tool_is_called_with_typed_arguments_and_the_chat_goes_on(client, request_, form):
    request = request_ | {"tools": TOOLS, "extra_body": {"chat_template_kwargs": {"tool_call_format": form}}}
    forced = request | {"tool_choice": FORECAST}
    answer = client.chat.completions.create(**forced, logprobs=True)
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Forecast")
    assert ("<function=" in "".join(each.token for each in choice.logprobs.content)) == (form == "xml")
    forecast = Forecast.model_validate_json(call.function.arguments, strict=True)

    with client.chat.completions.stream(**forced) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert (streamed.finish_reason, streamed.message.tool_calls[0].function.parsed_arguments) == (
        "tool_calls",
        forecast,
    )

    messages = [*CHAT, streamed.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    later = client.chat.completions.create(**request | {"messages": messages, "max_tokens": 2})
    assert later.usage.prompt_tokens > answer.usage.prompt_tokens + 20


def test_tool_choice(client, request_):
    def names(tool_choice, **changes):
        request = request_ | {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": False, "n": 6}
        choices = client.chat.completions.create(**request | changes, temperature=2).choices
        return [[call.function.name for call in choice.message.tool_calls or []] for choice in choices]

    assert all(called in (["Forecast"], ["Clock"]) for called in names("required"))
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert names(only) == [["Clock"]] * 6
    assert names("none", max_tokens=20) == names("auto", max_tokens=20) == [[]] * 6


def test_a_call_that_is_cut_off_comes_back_as_text(client, request_):
    request = request_ | {"tools": TOOLS, "tool_choice": FORECAST, "max_tokens": 20, "reasoning_effort": "none"}
    (choice,) = client.chat.completions.create(**request).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.strip().startswith("<tool_call>")


def test_tools_and_the_system_message_reach_the_template_as_they_were_sent(llm):
    tool = {"function": {"parameters": {"type": "object"}, "name": "f"}, "type": "function"}
    body = ChatBody(messages=[{"role": "system", "content": "Be brief."}, *CHAT], tools=[tool])
    (transcript,) = prepare_chat_completion(body, Translator(llm, Settings("", append_system=True))).transcripts
    text = llm.tokenizer.decode(transcript.sequence.request.prompt)
    assert f"You are good with tools.\nBe brief.\n# Tools\n<tools>\n{json.dumps(tool)}\n" in text
