"""Real clients, at their default settings, finish a loop of tool calls."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "When is high water?"
ANSWER = "Six. Ten."


def tide(port: str) -> str:
    """The time of high water."""
    return {"Oban": "Six.", "Mull": "Ten."}[port]


class Tide(BaseModel):
    port: str


def check_history(actor):
    """The last prompt holds all that the model wrote before, its reasoning included."""
    assert len(actor.prompts) == 3
    first = f"<think>\nThe moon.\n</think>\n\nWait.{actor.call('tide', port='Oban')}<|im_end|>"
    second = f"<think>\nThe moon.\n</think>\n\n{actor.call('tide', port='Mull')}<|im_end|>"
    assert first in actor.prompts[-1] and second in actor.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_openai(gpt, actor, stream):
    request = {"model": "tiny", "input": [{"role": "user", "content": QUESTION}]}
    request["tools"] = [openai.pydantic_function_tool(Tide, name="tide")]
    for _ in range(3):
        if stream:
            with gpt.responses.stream(**request) as events:
                response = events.get_final_response()
        else:
            response = gpt.responses.parse(**request)
        request["input"] += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            output = tide(**json.loads(call.arguments))
            request["input"].append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    assert response.output_text == ANSWER
    check_history(actor)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(claude, actor, stream):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [anthropic.beta_tool(tide)]
    runner = claude.beta.messages.tool_runner(
        model="tiny", max_tokens=8192, messages=messages, tools=tools, stream=stream
    )
    message = runner.until_done()
    assert (message.content[-1].text, message.stop_reason) == (ANSWER, "end_turn")
    check_history(actor)


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk(to_openai, actor, stream):
    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    agent = agents.Agent("pilot", instructions="Be brief.", tools=[agents.function_tool(tide)])

    async def run():
        async with openai.AsyncOpenAI(**to_openai) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == ANSWER
    assert len(actor.prompts) == 3 and "Be brief." in actor.prompts[-1] and "Wait." in actor.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [OpenAIResponsesModel, OpenAIChatModel, AnthropicModel])
def test_pydantic_ai(to_openai, to_anthropic, actor, kind, stream):
    async def drain(_, events):
        async for _ in events:
            pass

    async def run():
        provider = AnthropicProvider(**to_anthropic) if kind is AnthropicModel else OpenAIProvider(**to_openai)
        async with pydantic_ai.Agent(kind("tiny", provider=provider), instructions="Be brief.", tools=[tide]) as agent:
            return await agent.run(QUESTION, event_stream_handler=drain if stream else None)

    assert asyncio.run(run()).output == ANSWER
    assert len(actor.prompts) == 3 and "Be brief." in actor.prompts[-1] and "Wait." in actor.prompts[-1]


def test_structured_output(gpt, claude, actor):
    actor.says = '{"port": "Oban"}'
    messages = [{"role": "user", "content": QUESTION}]
    assert gpt.responses.parse(model="tiny", input=QUESTION, text_format=Tide).output_parsed == Tide(port="Oban")
    message = claude.messages.parse(model="tiny", max_tokens=99, messages=messages, output_format=Tide)
    assert message.parsed_output == Tide(port="Oban")
