"""Many mixed requests from many clients, some of which stall, leave or send rubbish. Exits with 1 on any fault.

Each answer must equal what the Python API gives for that request alone, without speculation or the prefix cache.
The cache is so small that requests are pre-empted.

The requests come in waves. Before each, some readers ask for a long stream and read none of it. After the wave the
engine must fall idle, since they have given up their places; then they read on, and must get the right tokens.
Other readers, after the last wave, never read at all. They stay through SIGTERM, and the server must still exit with 0.
"""

import argparse
import json
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException, HTTPResponse
from itertools import batched
from random import Random
from tempfile import TemporaryFile

import psutil

from benchmarks.serve.client import Server, serving
from benchmarks.serve.soak_clients import KINDS, is_answered, is_right_stream, long_case, mixed_case
from looplm import LLM, LooplmWarning
from looplm.serve.process import DRAIN_SECONDS

STALLED = "stalled, then read on"
DISTINCT_REQUESTS = 400
WAVE_REQUESTS = 500  # a wave must end before the server closes the connections that have stalled
STALLING_READERS = 3  # in each wave
ABSENT_READERS = 2
CACHE_BYTES = 8_000_000  # under 1,000 of demo's tokens
MAX_MEMORY_GROWTH = 1.05
IDLE_TIMEOUT = 45  # seconds


class Clients:
    def __init__(self, llm: LLM, distinct_requests: int) -> None:
        self.outcomes = Counter[str]()  # by the kind of client, or "wrong" or "lost"
        self.resumed_tokens = 0  # generated only once a reader had read on
        self.long_case = long_case(llm)
        self._cases = [mixed_case(llm, seed) for seed in range(distinct_requests)]

    def run_wave(self, server: Server, pool: ThreadPoolExecutor, seeds: tuple[int, ...]) -> None:
        case = self.long_case
        with ExitStack() as stack:
            stalled = [stack.enter_context(server.open_narrow(case.path, case.body)) for _ in range(STALLING_READERS)]
            self.outcomes.update(pool.map(partial(self._request, server), seeds))
            paused = metrics_when_idle(server)
            self.outcomes.update(pool.map(self._read_on, stalled))
        self.resumed_tokens += int(server.metrics()["generated_tokens_total"] - paused["generated_tokens_total"])

    def _request(self, server: Server, seed: int) -> str:
        chance = Random(seed)
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        return _outcome(kind, partial(is_answered, server, kind, chance.choice(self._cases), chance))

    def _read_on(self, response: HTTPResponse) -> str:
        return _outcome(STALLED, partial(is_right_stream, response, self.long_case))


def _outcome(kind: str, is_right: Callable[[], bool]) -> str:
    try:
        return kind if is_right() else "wrong"
    except (OSError, HTTPException, KeyError, ValueError) as error:
        print(f"{kind}: {error!r}", file=sys.stderr)
        return "lost"


def metrics_when_idle(server: Server) -> dict[str, float]:
    """Or when the time is up. The gauges are read one by one, so a single idle reading proves nothing."""
    deadline = time.monotonic() + IDLE_TIMEOUT
    idle_readings = 0
    while idle_readings < 3 and time.monotonic() < deadline:
        time.sleep(0.1)
        metrics = server.metrics()
        idle_readings = 0 if metrics["running"] or metrics["queued"] else idle_readings + 1
    return metrics


def soak(model: str, requests: int, clients: int, threads: int) -> dict:
    with warnings.catch_warnings(action="ignore", category=LooplmWarning):
        llm = LLM(model, speculate=False, prefix_cache=False, threads=threads)
        crowd = Clients(llm, min(DISTINCT_REQUESTS, requests // 4))
    waves = list(batched(range(requests), WAVE_REQUESTS, strict=False))
    resident_mb = []
    with (
        TemporaryFile("w+") as log,
        serving(model, "--threads", threads, "--cache-bytes", CACHE_BYTES, log=log) as server,
        ThreadPoolExecutor(clients) as pool,
        ExitStack() as absent_readers,
    ):
        began = time.perf_counter()
        for wave in waves:
            crowd.run_wave(server, pool, wave)
            resident_mb.append(round(psutil.Process(server.process.pid).memory_info().rss / 1e6, 1))
        seconds = time.perf_counter() - began
        endless = crowd.long_case.body | {"n": 16}
        for _ in range(ABSENT_READERS):
            absent_readers.enter_context(server.open_narrow(crowd.long_case.path, endless))
        metrics = metrics_when_idle(server)
        server.process.terminate()
        exit_status = server.process.wait(DRAIN_SECONDS + 20)
        log.seek(0)
        logged = log.read()

    settled_mb = resident_mb[len(resident_mb) // 5]  # the first fifth fills the caches
    faults = {
        "wrong": crowd.outcomes.pop("wrong", 0),
        "lost": crowd.outcomes.pop("lost", 0),
        "still_running": metrics["running"] + metrics["queued"],
        "leaked_cache_bytes": metrics["cache_bytes"] - metrics["prefix_cache_bytes"],
        "tracebacks": logged.count("Traceback"),
        "exit_status": exit_status,
        "memory_grew": resident_mb[-1] > MAX_MEMORY_GROWTH * settled_mb,
        # A run with one of these has not tested what it is meant to.
        "nothing_preempted": not metrics["preemptions"],
        "no_reader_paused": not crowd.resumed_tokens,
        "no_reader_at_the_signal": f"Requests left to finish: {ABSENT_READERS}." not in logged,
    }
    return {
        "seconds": round(seconds, 1),
        "requests": crowd.outcomes,
        "generated_tokens": metrics["generated_tokens_total"],
        "cancelled": metrics.get("answers_total:cancelled", 0),
        "preemptions": metrics["preemptions"],
        "resumed_tokens": crowd.resumed_tokens,
        "resident_mb": resident_mb,
        "faults": faults,
    }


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
