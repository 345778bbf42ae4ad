"""`looplm serve` in int8 over HTTP: against llama.cpp and the Python API, with early exit, and on a second turn."""

import argparse
import json
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import numpy as np

from benchmarks.prompts import PROSE, QUESTIONS
from benchmarks.serve.client import Server, events, serving
from benchmarks.standins.grow import SOURCES, grown
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm import LLM
from looplm.checkpoint.opening import open_source
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_batch import LlamaCppBatch  # its threads stay out of our turns

CLIENTS = (1, 4, 8)
MEAN_DEPTH = 2.5
HISTORY_TOKENS = 2000
PEER_STEPS = 10
SAMPLING = {"temperature": 0.7, "max_tokens": 128, "ignore_eos": True}


def requests_for(llm: LLM, clients: int, turn: int) -> list[dict]:
    chats = [llm.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in QUESTIONS]
    prose = [llm.tokenizer.encode(text) for text in PROSE]
    prompts = [prose[0], *chats[:2], prose[1], *chats[2:4], prose[2], chats[4]]
    return [SAMPLING | {"prompt": prompts[(turn + i) % 8], "seed": 8 * turn + i} for i in range(clients)]


def over_http(server: Server, requests: list[dict], path: str = "/v1/completions") -> dict:
    """Sends the requests at once, each from its own thread, and notes when each token arrives."""

    def client(request: dict) -> list[tuple[float, dict]]:
        with server.open(path, request | {"stream": True}) as response:
            choices = (event["choices"][0] for event in events(response))
            return [(perf_counter() - began, choice) for choice in choices if choice["loops"]]

    with ThreadPoolExecutor(len(requests)) as pool:
        began = perf_counter()
        streams = list(pool.map(client, requests))
    times = [[time for time, _ in stream] for stream in streams]
    start = max(each[0] for each in times)
    end = max(each[-1] for each in times)
    return {
        "seconds": end,
        "rate": sum(time > start for each in times for time in each) / max(end - start, 1e-9),  # after the last prefill
        "first": [each[0] for each in times],
        "gaps": [later - earlier for each in times for earlier, later in pairwise(each)],
        "depth": mean(choice["loops"][0] for stream in streams for _, choice in stream),
        "texts": ["".join(_text_of(choice) for _, choice in stream) for stream in streams],
    }


def _text_of(choice: dict) -> str:
    return choice.get("text") or choice.get("delta", {}).get("content", "")


def in_python(llm: LLM, requests: list[dict]) -> tuple[float, list[str]]:
    began = perf_counter()
    results = llm.complete([llm.prepare(**request) for request in requests])
    return perf_counter() - began, [result.text for result in results]


def peer_rates(folder: Path, threads: int, work: Path) -> dict[int, float]:
    peer = LlamaCppBatch(folder, "Q8_0", threads, work)
    return {clients: peer.tokens_per_second(clients, PEER_STEPS) for clients in CLIENTS}


def throughput(folder: Path, args: argparse.Namespace) -> str:
    """The prefix cache is off on both sides, since the prompts come round again."""
    llm = LLM(folder, quantize="int8", threads=args.threads, prefix_cache=False)
    found: dict[tuple[int, str], list[float]] = defaultdict(list)
    with serving(folder, "--quantize", "int8", "--threads", args.threads, "--no-prefix-cache") as server:
        warm_up = [request | {"max_tokens": 16} for request in requests_for(llm, CLIENTS[-1], 99)]
        over_http(server, warm_up)
        in_python(llm, warm_up)
        for turn in range(args.rounds):
            peer = in_own_process(peer_rates, folder, args.threads, args.work)
            for clients in CLIENTS:
                requests = requests_for(llm, clients, turn)
                if turn % 2:  # each side goes first in turn
                    seconds, texts = in_python(llm, requests)
                    served = over_http(server, requests)
                else:
                    served = over_http(server, requests)
                    seconds, texts = in_python(llm, requests)
                assert served["texts"] == texts, "the server changed the text"
                figures = {"ours": served["rate"], "peer": peer[clients], "gain": served["rate"] / peer[clients]}
                figures["share"] = 100 * seconds / served["seconds"]
                print(clients, json.dumps(figures), file=sys.stderr)
                for name, value in figures.items():
                    found[clients, name].append(value)
                found[clients, "first"] += served["first"]
                found[clients, "gaps"] += served["gaps"]

    def row(clients: int) -> list[object]:
        rates = [f"{median(found[clients, name]):.1f}" for name in ("ours", "peer")]
        ratios = [with_spread(found[clients, "gain"]), with_spread(found[clients, "share"], "%")]
        waits = [np.percentile(found[clients, name], [50, 99]) * 1000 for name in ("first", "gaps")]
        return [clients, *rates, *ratios, *(f"{usual:.0f} / {worst:.0f}" for usual, worst in waits)]

    header = ["Clients", "Tokens/s", "llama.cpp", "Gain", "HTTP against Python"]
    return table([*header, "First token, ms (median / 99%)", "Between tokens, ms"], map(row, CLIENTS))


def threshold_for(small: LLM, requests: list[dict]) -> float:
    """Found on the small model, which exits as the grown one does."""
    low = 0.0
    high = 1.0
    for _ in range(10):
        middle = (low + high) / 2
        results = small.complete([small.prepare(**request, exit_threshold=middle) for request in requests])
        if mean(loops for result in results for loops in result.loops) > MEAN_DEPTH:
            high = middle
        else:
            low = middle
    return high


def early_exit(folder: Path, args: argparse.Namespace) -> str:
    small = LLM(SOURCES[args.model][0] if args.model in SOURCES else folder, quantize="int8", threads=args.threads)
    options = [folder, "--quantize", "int8", "--threads", args.threads, "--no-prefix-cache"]
    runs = defaultdict(list)
    with serving(*options, "--no-speculate") as plain, serving(*options) as speculating:
        for turn in range(args.rounds):
            full = requests_for(small, CLIENTS[-1], turn)
            threshold = threshold_for(small, full)
            early = [request | {"exit_threshold": threshold} for request in full]
            runs["Full depth, no speculation"].append(over_http(plain, full))
            runs["Early exit, no speculation"].append(over_http(plain, early))
            runs["Early exit and speculation"].append(over_http(speculating, early))
    base = runs["Full depth, no speculation"]

    def row(name: str) -> list[object]:
        gains = [ours["rate"] / theirs["rate"] for ours, theirs in zip(runs[name], base, strict=True)]
        depth = median(run["depth"] for run in runs[name])
        rate = median(run["rate"] for run in runs[name])
        return [name, f"{depth:.2f}", f"{rate:.1f}", with_spread(gains)]

    return table([f"{CLIENTS[-1]} clients", "Mean depth", "Tokens/s", "Gain"], map(row, runs))


def chat(server: Server, messages: list[dict], tokens: int) -> dict:
    request = SAMPLING | {"messages": messages, "max_tokens": tokens, "seed": 0}
    return over_http(server, [request], "/v1/chat/completions")


def second_turn(folder: Path, args: argparse.Namespace) -> str:
    options = [folder, "--quantize", "int8", "--threads", args.threads]
    tokenizer = open_source(folder).tokenizer
    turns = []
    cached = []
    with serving(*options) as server:
        for turn in range(args.rounds):
            first = [{"role": "user", "content": f"Letter {turn}."}]
            while len(tokenizer.encode_chat(first)) < HISTORY_TOKENS - 48:
                first[0]["content"] += " " + (PROSE + QUESTIONS)[len(first[0]["content"]) % 8]
            answer = {"role": "assistant", "content": chat(server, first, 32)["texts"][0]}
            turns.append([*first, answer, {"role": "user", "content": QUESTIONS[turn % len(QUESTIONS)]}])
            cached.append(chat(server, turns[-1], 2))
    with serving(*options, "--no-prefix-cache") as server:
        plain = [chat(server, messages, 2) for messages in turns]
    assert [run["texts"] for run in cached] == [run["texts"] for run in plain], "the prefix cache changed the text"
    ours = [run["first"][0] for run in cached]
    theirs = [run["first"][0] for run in plain]
    tokens = median(len(tokenizer.encode_chat(messages)) for messages in turns)
    row = [f"{tokens:.0f}", f"{median(ours):.2f} s", f"{median(theirs):.2f} s", with_spread(np.divide(theirs, ours))]
    return table(["Tokens in the second turn", "First token", "Without the prefix cache", "Gain"], [row])


PARTS = {"throughput": throughput, "exit": early_exit, "prefix": second_turn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Ouro-1.4B", help=f"a checkpoint folder, or {' or '.join(SOURCES)}")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models")
    args = parser.parse_args()
    folder = in_own_process(grown, args.model, args.work) if args.model in SOURCES else Path(args.model)
    print(f"{args.model} in int8, {args.threads} threads on {processor()}; median and range of {args.rounds} rounds")
    if args.model in SOURCES:
        print("The model is grown: it costs what the released one does, but drafts and exits as the small one does.")
    for part in args.parts:
        print(f"\n{PARTS[part](folder, args)}", end="", flush=True)
