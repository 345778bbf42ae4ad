"""A released shape with random weights against llama.cpp, in turns. The drafts' outcome is scripted."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.decode.cases import cold, run
from benchmarks.decode.generation import PRECISIONS, PREFILL_TOKENS
from benchmarks.peers.timing import NEW_TOKENS
from benchmarks.standins.random_models import random_model
from benchmarks.standins.scripted import script_agreement
from benchmarks.standins.spoil import STILL_MISSED
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm import LLM, ModelSpec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_peer import LlamaCpp  # its threads stay out of our turns

RELEASED_CONFIGS = Path(__file__).parents[2] / "tests" / "fixtures" / "released-configs"
PROMPT_TOKENS = 16
PLAIN_TOKENS = 12

type Case = tuple[
    int, float
]  # loops, and the share of tokens on which the first agrees with the last; at 0 no loop does
type PeerModel = Callable[[int, str], Path | ModelSpec]  # from the loops and the GGUF type


def peer_turn(model: Path | ModelSpec, kind: str, work: Path, prompt: list[int]) -> dict[str, float]:
    peer = LlamaCpp(model, kind, usable_cores(), work)
    decode = (PLAIN_TOKENS - 1) / peer.run(prompt[:PROMPT_TOKENS], PLAIN_TOKENS).decode_seconds
    return {"peer decode": decode, "peer prefill": len(prompt) / peer.run(prompt, 1).prefill_seconds}


def our_turn(
    llm: LLM, loops: int, agreement: float, text: list[int], prefill_tokens: int, seed: int
) -> dict[str, float]:
    first = PROMPT_TOKENS
    missed = min(round((1 - agreement) * NEW_TOKENS), NEW_TOKENS - 1)
    misses = np.random.default_rng(seed).choice(range(first, first + NEW_TOKENS - 1), missed, replace=False)

    def agrees(position: int, loop: int) -> bool:
        return (
            agreement > 0 and position not in misses[: round(missed * STILL_MISSED[min(loop, len(STILL_MISSED)) - 1])]
        )

    plain = run(cold(llm, speculate=False), text[:first], seed, loops=loops, max_tokens=PLAIN_TOKENS)
    prefill = run(cold(llm), text[:prefill_tokens], seed, loops=loops, max_tokens=1)
    script_agreement(cold(llm), text, agrees)
    result = run(llm, text[:first], seed, loops=loops)
    assert result.token_ids == text[first : first + NEW_TOKENS]
    return {
        "decode": result.tokens_per_second,
        "passes": result.passes_per_token,
        "plain": plain.tokens_per_second,
        "prefill": prefill_tokens / prefill.stats.prefill_seconds,
    }


def report_row(case: Case, rounds: list[dict[str, float]]) -> list[object]:
    def middle(name: str) -> str:
        return f"{median(each[name] for each in rounds):.2f}"

    def ratio(name: str) -> str:
        return with_spread(each[name] / each[f"peer {name}"] for each in rounds)

    decoding = [*map(middle, ("decode", "passes", "plain", "peer decode")), ratio("decode")]
    return [*case, *decoding, middle("prefill"), middle("peer prefill"), ratio("prefill")]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prefill-tokens", type=int, default=PREFILL_TOKENS)
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the peer's models")
    return parser


def compare(spec: ModelSpec, cases: list[Case], peer_model: PeerModel, args: argparse.Namespace) -> None:
    _, settings, (kind,) = PRECISIONS[args.quantize]
    llm = LLM(random_model(spec), device="cpu", **settings)
    rows = []
    for loops, agreement in cases:
        rounds = []
        for seed in range(args.rounds):
            length = args.prefill_tokens + PROMPT_TOKENS + NEW_TOKENS
            text = np.random.default_rng(seed).integers(1, spec.vocab_size, length).tolist()
            ours = our_turn(llm, loops, agreement, text, args.prefill_tokens, seed)
            job = peer_model(loops, kind), kind, args.work, text[: args.prefill_tokens]
            rounds.append(ours | in_own_process(peer_turn, *job))
            print(f"{loops} loops, agreement {agreement}: {json.dumps(rounds[-1])}", file=sys.stderr)
        rows.append(report_row((loops, agreement), rounds))
    decoding = ["Tokens/s", "Passes per token", "Without speculation", "llama.cpp", "Ratio (range)"]
    print(f"{processor()}, {usable_cores()} threads, {args.quantize} against {kind}.\n")
    print(table(["Loops", "Agreement", *decoding, "Prefill", "llama.cpp", "Ratio (range)"], rows))
