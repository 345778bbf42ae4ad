"""Many mixed requests from many clients, some of which leave or send rubbish. Exits with 1 if anything is amiss.

Each answer must equal what the Python API gives for that request alone, without speculation or the prefix cache.
"""

import argparse
import json
import random
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from tempfile import TemporaryFile

import psutil

from benchmarks.serve.client import Server, events, serving
from benchmarks.serve.serving import PROSE, QUESTIONS
from looplm import LLM, LooplmWarning

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
DISTINCT_REQUESTS, MAX_GROWTH = 400, 1.05
CACHE_BYTES = 16_000_000  # so little that requests queue for it, and the prefix cache is soon full
SCHEMA = {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"], "additionalProperties": False}
SCHEMA |= {"type": "object"}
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
KINDS = {"whole": 38, "streamed": 38, "left a stream": 7, "left unanswered": 5, "left mid-body": 2, "bad body": 10}

Case = tuple[str, dict, list[tuple[str, str, list[int]]]]  # a path, a body, and each choice's text, reasoning and loops


def make_case(llm: LLM, seed: int) -> Case:
    pick = random.Random(seed).choice
    text = " ".join(pick(PROSE + QUESTIONS) for _ in range(pick([1, 1, 2, 6])))
    options = {"seed": seed, "max_tokens": pick([1, 8, 16, 40]), "temperature": pick([0, 0.7, 1])}
    options |= pick([{}, {}, {"loops": pick([1, 2, 6])}, {"exit_threshold": pick([0.3, 0.7])}])
    options |= pick([{}, {}, {"stop": [" the", "."]}, {"presence_penalty": 1, "top_k": 20}])
    path, key, prompt = pick([(TEXT, "prompt", text), (CHAT, "messages", [{"role": "user", "content": text}])])
    body = options | {key: prompt, "n": pick([1, 1, 1, 3])}
    if path == CHAT and not pick(range(5)):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        options["response_format"] = body["response_format"]
    results = [llm.complete([llm.prepare(prompt, **options, sample=index)])[0] for index in range(body["n"])]
    return path, body, [(result.text, result.reasoning, result.loops) for result in results]


def joined(choices: list[dict], count: int) -> list[tuple[str, str, list[int]]]:
    """From whole choices, or from the parts of streamed ones."""
    found = [("", "", []) for _ in range(count)]
    for choice in choices:
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text", "")}
        more = message.get("content", ""), message.get("reasoning_content", ""), choice["loops"]
        found[choice["index"]] = tuple(old + new for old, new in zip(found[choice["index"]], more, strict=True))
    return found


def act(server: Server, kind: str, case: Case, chance: random.Random) -> bool:
    """Whether the server did as it should."""
    path, body, expected = case
    endless = {"prompt": chance.choice(PROSE), "max_tokens": 200, "ignore_eos": True}
    if kind == "whole":
        status, answer = server.call(path, body)
        return status == 200 and joined(answer["choices"], body["n"]) == expected
    if kind == "streamed":
        with server.open(path, body | {"stream": True}) as response:
            return joined([event["choices"][0] for event in events(response)], body["n"]) == expected
    if kind == "bad body":
        status, answer = server.call(TEXT, chance.choice(BAD_BODIES))
        return status == 400 and "error" in answer
    if kind == "left a stream":
        with server.open(TEXT, endless | {"stream": True}) as response:
            return all("choices" in event for event in islice(events(response), chance.randrange(8)))
    with server.connect() as connection:
        server.send(connection, TEXT, endless, {"Content-Length": "9999"} if kind == "left mid-body" else None)
        time.sleep(chance.random() / 20)
    return True


def soak(model: str, requests: int, clients: int, threads: int) -> dict:
    warnings.simplefilter("ignore", LooplmWarning)
    llm = LLM(model, speculate=False, prefix_cache=False, threads=threads)
    cases = [make_case(llm, seed) for seed in range(min(DISTINCT_REQUESTS, requests // 4))]
    with (
        TemporaryFile("w+") as log,
        serving(model, "--threads", threads, "--cache-bytes", CACHE_BYTES, log=log) as server,
    ):
        process, resident, began = psutil.Process(server.process.pid), [], time.perf_counter()

        def one(index: int) -> str:
            chance = random.Random(index)
            (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
            if (index + 1) % (requests // 10) == 0:
                resident.append(round(process.memory_info().rss / 1e6, 1))
            try:
                return kind if act(server, kind, chance.choice(cases), chance) else "wrong"
            except (OSError, KeyError, ValueError) as error:
                print(f"request {index} ({kind}): {error!r}", file=sys.stderr)
                return "lost"

        with ThreadPoolExecutor(clients) as pool:
            outcomes = Counter(pool.map(one, range(requests)))
        seconds = time.perf_counter() - began
        time.sleep(0.5)  # for the last clients that left
        metrics = server.metrics()
        server.process.terminate()
        status = server.process.wait(30)
        log.seek(0)
        tracebacks = log.read().count("Traceback")
    faults = {
        "wrong": outcomes.pop("wrong", 0),
        "lost": outcomes.pop("lost", 0),
        "still_running": metrics["running"] + metrics["queued"],
        "leaked_cache_bytes": metrics["cache_bytes"] - metrics["prefix_cache_bytes"],
        "tracebacks": tracebacks,
        "exit_status": status,
        "memory_grew": resident[-1] > MAX_GROWTH * resident[2],  # the first fifth fills the caches
    }
    counts = {name: metrics.get(name, 0) for name in ("generated_tokens_total", "answers_total:cancelled")}
    return {"seconds": round(seconds, 1), "requests": outcomes, **counts, "resident_mb": resident, "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--threads", type=int, default=1, help="for the engine; the clients need a core too")
    args = parser.parse_args()
    found = soak(args.model, args.requests, args.clients, args.threads)
    print(json.dumps(found))
    sys.exit(any(found["faults"].values()))
