"""A server whose model follows a script. All else is real, and the script must keep to the request's grammar."""

import re
import threading
from dataclasses import dataclass, replace
from queue import SimpleQueue

import anthropic
import numpy as np
import openai
import pytest

import looplm
from benchmarks.serve.client import Server
from looplm.engine import Sequence, Steering
from looplm.serve import process
from looplm.serve.settings import Settings

KEY = "sesame"


@dataclass(frozen=True)
class Script:
    ids: tuple[int, ...]
    grammar: object

    def allowed(self):
        if not self.ids:
            return None
        assert self.grammar is None or self.grammar.allowed()[self.ids[0]], "the grammar forbids the script"
        return np.arange(4096) == self.ids[0]

    def after(self, token):
        return Script(self.ids[1:], self.grammar and self.grammar.after(token))


class Actor:
    """By default it asks for the tide at two ports in turn, and then repeats the results that its prompt holds."""

    def __init__(self):
        self.prompts = []
        self.says = None

    @staticmethod
    def call(name, **arguments):
        parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"

    def answer(self, prompt):
        self.prompts.append(prompt)
        results = re.findall(r"<tool_response>\n(.*?)\n</tool_response>", prompt)
        turns = ["Wait.\n" + self.call("tide", port="Oban"), self.call("tide", port="Mull"), " ".join(results)]
        thought = "The moon.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        return f"{thought}{turns[len(results)] if self.says is None else self.says}<|im_end|>"


@pytest.fixture(scope="session")
def stage(model):
    llm = looplm.LLM(model, threads=1, speculate=False)
    actor = Actor()
    prepare = llm.prepare

    def scripted(messages, **options):
        transcript = prepare(messages, **options)
        request = transcript.sequence.request
        ids = llm.tokenizer.encode(actor.answer(llm.tokenizer.decode(request.prompt)))
        script = Script(tuple(ids), request.steering and request.steering.constraint)
        transcript.sequence = Sequence(replace(request, steering=Steering(1, 0, 0, {}, script)))
        return transcript.sibling(0)

    llm.prepare = scripted
    started = SimpleQueue()

    class Noted(process._Server):
        async def startup(self, sockets):
            await super().startup(sockets)
            started.put(self)

    settings = Settings("tiny", port=0, api_key=KEY, defaults={"loops": 1})
    thread = threading.Thread(target=process.run, args=(lambda: llm, settings, started.put, str), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "_Server", Noted)
        thread.start()
        server = Server(None, started.get(timeout=120))
    server.headers["x-api-key"] = KEY
    running = started.get()
    yield server, actor, llm
    running.should_exit = True
    thread.join(20)


@pytest.fixture
def server(stage):
    return stage[0]


@pytest.fixture
def actor(stage):
    stage[1].__init__()
    yield stage[1]
    stage[1].says = None


@pytest.fixture
def served(stage):
    return stage[2]


@pytest.fixture
def to_openai(server):
    return {"base_url": f"{server.url}/v1", "api_key": KEY}


@pytest.fixture
def to_anthropic(server):
    return {"base_url": server.url, "api_key": KEY}


@pytest.fixture
def gpt(to_openai):
    with openai.OpenAI(**to_openai) as opened:
        yield opened


@pytest.fixture
def claude(to_anthropic):
    with anthropic.Anthropic(**to_anthropic) as opened:
        yield opened
