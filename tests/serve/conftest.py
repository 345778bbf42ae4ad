"""Real server processes, on the trained Ouro."""

import shutil
import time
import warnings

import openai
import pytest
from support import FIXTURES, folder

import looplm
from benchmarks.serve.client import serving


@pytest.fixture(autouse=True)
def _completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """With a template that thinks and calls tools. The model knows neither, so grammars and biases lead it."""
    copy = shutil.copytree(folder("trained-ouro"), tmp_path_factory.mktemp("served") / "tiny")
    shutil.copy(FIXTURES / "tool_template.jinja", copy / "chat_template.jinja")
    return copy


@pytest.fixture(scope="session")
def server(model):
    with (model.parent / "log").open("w") as log, serving(model, "--threads", 1, log=log) as started:
        yield started


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="session")
def llm(model):
    """The oracle: no speculation, no prefix cache, and one request at a time."""
    return looplm.LLM(model, speculate=False, prefix_cache=False, threads=1)


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait
