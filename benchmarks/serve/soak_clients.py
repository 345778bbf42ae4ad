"""The soak's requests, each with the answer that Python gives for it alone, and the ways in which clients behave."""

import time
from dataclasses import dataclass, field
from http.client import HTTPResponse
from itertools import islice
from random import Random
from typing import NamedTuple

from benchmarks.prompts import PROSE, QUESTIONS
from benchmarks.serve.client import Server, events
from looplm import LLM

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
KINDS = {"whole": 38, "streamed": 38, "left a stream": 7, "left unanswered": 5, "left mid-body": 2, "bad body": 10}  # %
SCHEMA = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}
BAD_BODIES = (
    b'{"prompt": "cut of',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    {"prompt": "a", "loops": 100_000},
    {"prompt": "a", "max_tokens": 10**9, "stream": True},
    {"prompt": [10**9]},
    {"prompt": "a", "mirostat": 2},
    {"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}},
)


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    loops: list[int] = field(default_factory=list)


class Case(NamedTuple):
    path: str
    body: dict
    expected: list[Choice]


def mixed_case(llm: LLM, seed: int) -> Case:
    pick = Random(seed).choice
    text = " ".join(pick(PROSE + QUESTIONS) for _ in range(pick([1, 1, 2, 6])))
    options = {"seed": seed, "max_tokens": pick([1, 8, 16, 40]), "temperature": pick([0, 0.7, 1])}
    options |= pick([{}, {}, {"loops": pick([1, 2, 6])}, {"exit_threshold": pick([0.3, 0.7])}])
    options |= pick([{}, {}, {"stop": [" the", "."]}, {"presence_penalty": 1, "top_k": 20}])
    path, key, prompt = pick([(TEXT, "prompt", text), (CHAT, "messages", [{"role": "user", "content": text}])])
    count = pick([1, 1, 1, 3])
    if path == CHAT and pick(range(5)) == 0:
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    return Case(path, options | {key: prompt, "n": count}, _alone(llm, prompt, options, count))


def long_case(llm: LLM) -> Case:
    """For a reader that stalls. Its log-probabilities fill the socket's buffers when most of it is still to come."""
    messages = [{"role": "user", "content": QUESTIONS[0]}]
    options = {"seed": 0, "max_tokens": 600, "temperature": 1, "ignore_eos": True}
    body = options | {"messages": messages, "n": 3, "stream": True, "logprobs": True, "top_logprobs": 20}
    return Case(CHAT, body, _alone(llm, messages, options, body["n"]))


def _alone(llm: LLM, prompt: str | list[dict], options: dict, count: int) -> list[Choice]:
    choices = []
    for sample in range(count):
        (result,) = llm.complete([llm.prepare(prompt, **options, sample=sample)])
        choices.append(Choice(result.text, result.reasoning, result.loops))
    return choices


def is_answered(server: Server, kind: str, case: Case, chance: Random) -> bool:
    """Act as a client of that kind. Returns whether the server did as it should."""
    if kind == "whole":
        status, answer = server.call(case.path, case.body)
        return status == 200 and _joined(answer["choices"], case) == case.expected
    if kind == "streamed":
        with server.open(case.path, case.body | {"stream": True}) as response:
            return is_right_stream(response, case)
    if kind == "bad body":
        status, answer = server.call(TEXT, chance.choice(BAD_BODIES))
        return status == 400 and "error" in answer
    unwanted = {"prompt": chance.choice(PROSE), "max_tokens": 200, "ignore_eos": True}
    if kind == "left a stream":
        with server.open(TEXT, unwanted | {"stream": True}) as response:
            return all("choices" in event for event in islice(events(response), chance.randrange(8)))
    with server.connect() as connection:
        server.send(connection, TEXT, unwanted, {"Content-Length": "9999"} if kind == "left mid-body" else None)
        time.sleep(chance.random() / 20)
    return True


def is_right_stream(response: HTTPResponse, case: Case) -> bool:
    return _joined([event["choices"][0] for event in events(response)], case) == case.expected


def _joined(parts: list[dict], case: Case) -> list[Choice]:
    """From whole choices, or from the parts of streamed ones."""
    choices = [Choice() for _ in case.expected]
    for part in parts:
        message = part.get("message") or part.get("delta") or {"content": part.get("text", "")}
        choice = choices[part["index"]]
        choice.text += message.get("content") or ""
        choice.reasoning += message.get("reasoning_content") or ""
        choice.loops += part["loops"]
    return choices
