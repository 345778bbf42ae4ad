"""A server with a key, a short queue and little memory, on a model whose template knows no tools."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack

import openai
import pytest
from support import folder

from benchmarks.serve.client import events, serving
from looplm.plan.cache import cache_bytes

TEXT = "/v1/completions"
LONG = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}
BUDGET = 40_000_000  # holds one such answer, of 33 MB


@pytest.fixture(scope="module")
def small():
    options = ["--threads", 1, "--name", "org/small", "--max-queue", 2, "--cache-bytes", BUDGET, "--temperature", 0]
    options += ["--allow-host", "box.example", "--allow-origin", "https://app.example"]
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOOPLM_API_KEY", "sesame")
            server = stack.enter_context(serving(folder("trained-ouro"), *options))
        server.headers["Authorization"] = "Bearer sesame"
        yield server


def is_idle(server):
    metrics = server.metrics()
    return metrics["running"] == metrics["queued"] == metrics["cache_bytes"] - metrics["prefix_cache_bytes"] == 0


@pytest.mark.parametrize("key", ["", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é"])
def test_all_but_health_and_the_page_need_the_key(small, key):
    for path, status in {"/v1/models": 401, "/metrics": 401, "/openapi.json": 401, "/health": 200, "/": 200}.items():
        with small.open(path, headers={"Authorization": key}) as response:
            assert response.status == status


def test_allowed_hosts_and_origins(small):
    with small.open(
        "/v1/models/org/small", headers={"Host": "Box.example:1", "Origin": "https://app.example"}
    ) as response:
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, "https://app.example")
    assert small.call("/v1/models", headers={"Origin": "https://app.example.org"})[0] == 403


def test_the_name_the_defaults_and_a_forced_call(small, llm):
    with openai.OpenAI(base_url=f"{small.url}/v1", api_key="sesame") as client:
        with pytest.raises(openai.NotFoundError, match="org/small"):
            client.completions.create(model="other", prompt="Once")
        text = client.completions.create(model="org/small", prompt="Once").choices[0].text
        assert text == llm.generate("Once", max_tokens=16, temperature=0)[0].text
        parameters = {"properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
        answer = client.chat.completions.create(
            model="org/small",
            messages=[{"role": "user", "content": "Lights!"}],
            tools=[{"type": "function", "function": {"name": "switch", "parameters": parameters}}],
            tool_choice="required",
            parallel_tool_calls=False,
        )
    assert json.loads(answer.choices[0].message.tool_calls[0].function.arguments) in ({"on": True}, {"on": False})


def test_a_request_that_could_never_fit_is_refused_up_front(small, llm):
    assert cache_bytes(llm.spec, 2, 1, 4000, 4, 128, 0) < BUDGET < cache_bytes(llm.spec, 2, 1, 4000, 8, 128, 0)
    status, body = small.call(TEXT, LONG | {"loops": 8, "stream": True})
    assert status == 400 and "cache memory" in body["error"]["message"] and is_idle(small)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_queue_for_memory_and_those_that_leave_free_it(small, wait_for, stream):
    before = small.metrics().get("answers_total:cancelled", 0)
    with small.connect() as first, small.connect() as second:
        for token, connection in enumerate((first, second), 10):
            crowding = {"prompt": [token] * 2600, "max_tokens": 1400}  # each prompt takes over half of the budget
            small.send(connection, TEXT, LONG | crowding | {"stream": stream})
        wait_for(lambda: small.metrics()["queued"] == small.metrics()["running"] == 1)
        with small.open(TEXT, LONG) as response:
            assert (response.status, json.load(response)["error"]["code"]) == (429, "queue_full")
            assert int(response.headers["Retry-After"]) > 0
        assert 0 < small.metrics()["cache_bytes"] <= BUDGET
    wait_for(lambda: is_idle(small))
    assert small.metrics()["answers_total:cancelled"] == before + 2
    assert small.call(TEXT, {"prompt": "Once", "n": 3})[0] == 200  # more than the queue holds, but it is empty


def test_a_port_in_use_is_named_in_one_line(small):
    port = small.url.rpartition(":")[2]
    ended = subprocess.run(
        [sys.executable, "-m", "looplm", "serve", "demo", "--port", port], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (1, "", 1) and port in ended.stderr


def test_sigterm_lets_running_and_queued_requests_finish(wait_for):
    request = LONG | {"max_tokens": 400, "stream": True}
    with (
        serving(folder("trained-ouro"), "--threads", 1, "--cache-bytes", 4_000_000) as server,
        server.open(TEXT, request) as running,
        server.open(TEXT, request) as queued,
    ):
        server.process.send_signal(signal.SIGTERM)
        assert [len(list(events(response))) for response in (running, queued)] == [401, 401]
        assert server.process.wait(20) == 0
