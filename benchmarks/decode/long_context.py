"""Decoding Ouro-1.4B's shape in int8 at a long context, with each kind of cache against llama.cpp's like.

Neither side reads the prompt: its cache is filled with arbitrary numbers. The weights are random, so the drafts'
outcome is scripted, at the rates of the tiny trained Ouro.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.decode.scripted_drafts import RELEASED_CONFIGS
from benchmarks.standins.random_models import decoding_after, random_model
from benchmarks.standins.scripted import script_agreement
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm import LLM, ModelSpec
from looplm.checkpoint.translation import read_spec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_cases import LlamaCppCases

AGREEMENT = 0.86, 0.95, 0.98  # of each early loop with the last
PEER_CACHES = {"bfloat16": "F16", "int8": "Q8_0", "residual": "Q4_0"}
PEER_TOKENS = 4


def our_speed(spec: ModelSpec, cache: str, context: int, tokens: int, seed: int) -> float:
    lossy = None if cache == "bfloat16" else cache
    llm = LLM(random_model(spec), quantize="int8", cache_dtype=lossy, device="cpu", prefix_cache=False)
    random = np.random.default_rng(seed)
    text = random.integers(1, spec.vocab_size, context + tokens + 2 * spec.loops).tolist()
    luck = (random.permutation(tokens) + 0.5) / tokens  # evenly spread, so that a short answer has the very rates
    script_agreement(llm, text, lambda position, loop: luck[position % tokens] < AGREEMENT[loop - 1])
    stream = decoding_after(llm, context, tokens)
    began = perf_counter()
    list(stream)
    return tokens / (perf_counter() - began)


def peer_speed(spec: ModelSpec, cache: str, context: int, work: Path) -> float:
    peer = LlamaCppCases(spec, "Q8_0", usable_cores(), work, cache)
    ways = (False, True) if cache == "F16" else (True,)  # its quantised caches need flash attention
    return max(peer.plain_speed(context, PEER_TOKENS, flash) for flash in ways)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--caches", nargs="+", choices=PEER_CACHES, default=list(PEER_CACHES))
    parser.add_argument("--blocks", type=int, help="fewer in the loop, to save time and memory")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the peer's model")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    spec = read_spec(RELEASED_CONFIGS / "Ouro-1.4B")
    if args.blocks:
        spec = spec.replace(shape=spec.shape.replace(core=args.blocks))

    rows = []
    for cache in args.caches:
        rounds = []
        for seed in range(args.rounds):
            ours = in_own_process(our_speed, spec, cache, args.context, args.tokens, seed)
            rounds.append((ours, in_own_process(peer_speed, spec, PEER_CACHES[cache], args.context, args.work)))
            print(cache, json.dumps(rounds[-1]), file=sys.stderr)
        own, peers = (f"{median(speeds):.2f}" for speeds in zip(*rounds, strict=True))
        rows.append([cache, own, PEER_CACHES[cache], peers, with_spread(ours / theirs for ours, theirs in rounds)])
    print(f"{processor()}, {usable_cores()} threads, a context of {args.context:,}, {spec.visits} visits.\n")
    print(table(["Cache", "Tokens/s", "llama.cpp's cache", "Its tokens/s", "Ratio (range)"], rows))
