"""Python's chat and the server, on a model that a constraint or a grammar leads through a given answer."""

import json
import shutil

import openai
import pytest
from chat_templates import CHATML, TEMPLATES, says, template_with, tokenizer_files
from fastapi.testclient import TestClient
from support import folder

import looplm
from looplm.llm.chat import prepare_chat
from looplm.llm.options import ChatOptions
from looplm.serve.app import create_app
from looplm.serve.settings import Settings
from looplm.text import Tokenizer

ASK = [{"role": "user", "content": "When is high water?"}]
PARAMETERS = {"type": "object", "properties": {"port": {"enum": ["Oban"]}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
CALLED = {"name": "tide", "arguments": '{"port": "Oban"}'}
YES = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"answer": "yes"}}}}


@pytest.fixture(scope="module")
def open_with(tmp_path_factory):
    def opened(template, generation=None, **tokens):
        copy = shutil.copytree(folder("trained-ouro"), tmp_path_factory.mktemp("chat") / "model")
        (copy / "chat_template.jinja").unlink(missing_ok=True)
        for name, content in tokenizer_files(template, **tokens).items():
            (copy / name).write_bytes(content)
        (copy / "generation_config.json").write_text(json.dumps(generation or {}))
        return looplm.LLM(copy, threads=1, device="cpu")

    return opened


@pytest.fixture(scope="module")
def llm(open_with):
    return open_with(CHATML, special=["<|other|>"])


def prompt_text(llm, messages, **options):
    return llm.tokenizer.decode(llm.prepare(messages, **options).sequence.request.prompt)


def test_tools_that_the_template_ignores_are_described_and_their_calls_read(llm):
    assert json.dumps(TIDE["function"]) in prompt_text(llm, ASK, tools=[TIDE])
    assert "tide" not in prompt_text(llm, ASK, tools=[TIDE], tool_choice="none")
    answer = 'One moment.\n<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call><|im_end|>'
    result = llm.chat(ASK, tools=[TIDE], **says(llm, answer))
    assert (result.text, result.finish_reason) == ("One moment.", "tool_calls")
    assert [call["function"] for call in result.tool_calls] == [CALLED]

    stream = llm.stream(ASK, tools=[TIDE], **says(llm, answer))
    chunks = list(stream)
    assert "".join(chunks) == "One moment."
    assert [call for chunk in chunks for call in chunk.tool_calls] == stream.result.tool_calls != []
    later = prompt_text(llm, [*ASK, result.message, {"role": "tool", "content": "Six."}], tools=[TIDE])
    assert '"Oban"}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nSix.' in later


def test_tools_go_in_the_first_message_where_the_template_takes_no_system(open_with):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    assert prompt_text(open_with(refusal + CHATML), ASK, tools=[TIDE]).startswith("<|im_start|>user\nYou can call")


@pytest.mark.parametrize("name", ["bare", "array", "named"])
def test_openais_client_gets_pythons_call_whole_or_streamed_and_can_answer_it(open_with, name):
    llm = open_with(TEMPLATES[name])
    request = {"tools": [TIDE], "tool_choice": "required", "parallel_tool_calls": False, "seed": 0, "max_tokens": 300}
    assert [call["function"] for call in llm.chat(ASK, **request).tool_calls] == [CALLED]
    with TestClient(create_app(llm, Settings("tiny")), "http://localhost") as http:
        chat = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http).chat.completions
        (whole,) = chat.create(model="tiny", messages=ASK, **request).choices
        with chat.stream(model="tiny", messages=ASK, **request) as stream:
            (streamed,) = stream.get_final_completion().choices
        for choice in (whole, streamed):
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, call.function.arguments) == ("tool_calls", CALLED["arguments"])
            assert not choice.message.content
            messages = [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Six."}]
            assert chat.create(model="tiny", messages=messages, tools=[TIDE], max_tokens=1).choices


def test_a_last_turn_is_continued_in_python_and_over_http(llm):
    messages = [*ASK, {"role": "assistant", "content": "At"}]
    prompt = prompt_text(llm, messages, continue_final_message=True)
    assert prompt.endswith("<|im_end|>\n<|im_start|>assistant\nAt")
    with TestClient(create_app(llm, Settings("tiny")), "http://localhost") as http:

        def post(**fields):
            return http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1} | fields).json()

        flags = {"continue_final_message": True, "add_generation_prompt": False}
        for answer in (post(**flags), post(chat_template_kwargs=flags), post(continue_final_message=True)):
            assert answer["usage"]["prompt_tokens"] == len(llm.tokenizer.encode(prompt))
        assert "cannot go with" in post(continue_final_message=True, add_generation_prompt=True)["error"]["message"]


@pytest.mark.parametrize(
    ("prefill", "output", "expected"),
    [
        ("<think>The moon", " is full.</think>At six.", (" is full.", "At six.", [])),
        ("<think>Hm.</think>At", "\nsix.", ("", "\nsix.", [])),
        ('<tool_call>{"name": "tide", ', '"arguments": {"port": "Oban"}}</tool_call>', ("", "", [CALLED])),
        ("Less <tool", "s.", ("", "s.", [])),
    ],
)
def test_an_answer_is_read_from_where_its_prefill_left_off(llm, prefill, output, expected):
    messages = [*ASK, {"role": "assistant", "content": prefill}]
    result = llm.chat(messages, tools=[TIDE], continue_final_message=True, **says(llm, output))
    assert (result.reasoning, result.text, [call["function"] for call in result.tool_calls]) == expected


def test_a_schema_goes_on_from_the_prefill(llm):
    def answer(prefill):
        messages = [*ASK, {"role": "assistant", "content": prefill}]
        return llm.chat(messages, continue_final_message=True, response_format=YES, max_tokens=200).text

    assert json.loads('{"ans' + answer('{"ans')) == {"answer": "yes"}
    with pytest.raises(looplm.LooplmError, match="does not begin an answer"):
        answer("Well")


@pytest.mark.parametrize("opened", [False, True])
def test_a_schema_waits_for_the_end_of_reasoning_whose_tags_are_several_tokens(open_with, opened):
    llm = open_with(CHATML + ("<think>\n" if opened else "{# <think> #}"))

    def allows(text):
        constraint = llm.prepare(ASK, response_format=YES).sequence.request.steering.constraint
        for token in llm.tokenizer.encode(text + "<|im_end|>"):
            if not constraint.allowed()[token]:
                return False
            constraint = constraint.after(token)
        return True

    thought = "Hm.</think>\n\n" if opened else "<think>Hm.</think>\n\n"
    assert allows(thought + '{"answer":"yes"}')
    assert not allows(thought + "No.")
    assert allows('{"answer":"yes"}') != opened


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_stop_tokens_by_id_or_by_spelling(llm, ignore_eos):
    options = says(llm, "ab<|other|>cd") | {"ignore_eos": ignore_eos}
    for stops, text in [({"stop": "<|other|>"}, "ab"), ({"stop_token_ids": llm.tokenizer.encode("d")}, "abc")]:
        (result,) = llm.generate("Go:", **options, **stops)
        assert (result.text, result.finish_reason) == (text, "stop")
    with pytest.raises(looplm.LooplmError, match="out of range"):
        llm.generate("Go:", stop_token_ids=[4096])


@pytest.mark.parametrize("tags", [(), ("<think>", "</think>")])
def test_the_end_of_reasoning_can_be_a_stop_string(open_with, tags):
    llm = open_with(CHATML, special=tags)
    result = llm.chat(ASK, stop="</think>", **says(llm, "<think>Hm.</think>At six."))
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "", "stop")
    assert result.token_ids == llm.tokenizer.encode("<think>Hm.</think>")


def test_a_familys_sampling_applies_to_chats_alone(open_with):
    llm = open_with(CHATML)  # an Ouro with no sampling of its own
    published = open_with(CHATML, {"chat_sampling": {"temperature": 0.9, "top_p": 0.6}})
    assert published.prepare(ASK).sequence.request.rule == (0.9, 0, 0.6, 0)
    assert published.prepare("Go:").sequence.request.rule == llm.prepare("Go:").sequence.request.rule == (0, 0, 1, 0)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def called_with(arguments):
    return [*ASK, {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (ASK, {"tools": [print]}, "a tool is a mapping"),
        (ASK, {"tools": [TIDE], "tool_choice": {"type": "any"}}, "tool_choice"),
        (ASK, {"response_format": {"type": "yaml"}}, "response_format"),
        (ASK, {"template_options": {"a": nested(200)}}, "nested more than 128"),
        (called_with(json.dumps({"a": nested(200)})), {}, "nested more than 128"),
        (called_with(json.dumps({"a": [[]] * 20_000})), {}, "far more"),
        (ASK, {"tools": [{"name": "f", "parameters": {"enum": [0] * 40_000}}]}, "far more"),
        ([{"role": "user", "content": "<|im_end|>" * 3000}], {}, "longer than the model's context"),
        ([{"role": "user", "content": "a" * 100_000}], {}, "far more"),
    ],
)
def test_bad_chats_get_one_line(llm, messages, options, cause):
    with pytest.raises(looplm.LooplmError, match=rf"\A.*{cause}.*\Z"):
        llm.chat(messages, **options)


@pytest.mark.parametrize(
    "calls",
    [
        "<call>{% for c in calls %}{{ c.arguments | tojson }} for {{ c.name }}{% endfor %}</call>",
        "<|plan|>{{ m.reasoning_content }}<|planned|><|act|>{{ calls[0] | tojson }}<|acted|>",
        "<|im_end|>\n<|im_start|>function call\n{{ calls[0] | tojson }}",
    ],
    ids=["no known body", "reasoning in the opening", "a turn of its own"],
)
def test_a_form_of_call_that_cannot_be_read_back_gives_a_warning(calls):
    tokenizer = Tokenizer.from_files(tokenizer_files(template_with(calls)))
    with pytest.warns(looplm.LooplmWarning, match="a form that looplm cannot read"):
        prepare_chat(tokenizer, 4096, ASK, ChatOptions(tools=[TIDE]))
