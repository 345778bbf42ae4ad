"""Dory1.0-4B's shape at 2 and 4 loops, against llama.cpp on the unrolled Llama of the same sizes.

The weights are random, so the drafts' outcome is scripted: the first loop agrees with the last on 94% of tokens, as is
reported of the real weights. The Llama has no output gates, and so a ninth fewer weights in a block.
"""

import argparse
import json
import sys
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
from looplm.checkpoint.translation import read_spec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_peer import LlamaCpp  # its threads stay out of our turns

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "released-configs" / "Dory1.0-4B"
AGREEMENT = 0.94
PROMPT_TOKENS = 16
PLAIN_TOKENS = 12
COLUMNS = ["Loops", "Tokens/s", "Passes per token", "Without speculation", "llama.cpp", "Ratio (range)"]
COLUMNS += ["Prefill", "llama.cpp", "Ratio (range)"]


def unrolled_llama(spec: ModelSpec, loops: int) -> ModelSpec:
    attention = {name: getattr(spec.mixers[0], name) for name in ("kind", "heads", "kv_heads", "head_dim")}
    return ModelSpec(
        vocab_size=spec.vocab_size,
        width=spec.width,
        context=spec.context,
        shape={"core": spec.replace(loops=loops).visits},
        mixers=[attention],
        mlp={"kind": "swiglu", "width": spec.mlp.width},
    )


def peer_turn(model: ModelSpec | Path, kind: str, work: Path, prompt: list[int]) -> dict[str, float]:
    peer = LlamaCpp(model, kind, usable_cores(), work)
    decode = (PLAIN_TOKENS - 1) / peer.run(prompt[:PROMPT_TOKENS], PLAIN_TOKENS).decode_seconds
    return {"peer decode": decode, "peer prefill": len(prompt) / peer.run(prompt, 1).prefill_seconds}


def our_turn(llm: LLM, loops: int, text: list[int], prefill_tokens: int, seed: int) -> dict[str, float]:
    first = PROMPT_TOKENS
    missed = round((1 - AGREEMENT) * NEW_TOKENS)
    misses = np.random.default_rng(seed).choice(range(first, first + NEW_TOKENS - 1), missed, replace=False)

    def agrees(position: int, loop: int) -> bool:
        return position not in misses[: round(missed * STILL_MISSED[min(loop, len(STILL_MISSED)) - 1])]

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


def report_row(loops: int, rounds: list[dict[str, float]]) -> list[object]:
    def middle(name: str) -> str:
        return f"{median(each[name] for each in rounds):.2f}"

    def ratio(name: str) -> str:
        return with_spread(each[name] / each[f"peer {name}"] for each in rounds)

    decoding = [*map(middle, ("decode", "passes", "plain", "peer decode")), ratio("decode")]
    return [loops, *decoding, middle("prefill"), middle("peer prefill"), ratio("prefill")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int4")
    parser.add_argument("--loops", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prefill-tokens", type=int, default=PREFILL_TOKENS)
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the peer's models")
    args = parser.parse_args()
    spec = read_spec(RELEASED)
    _, settings, (kind,) = PRECISIONS[args.quantize]
    llm = LLM(random_model(spec), device="cpu", **settings)
    rows = []
    for loops in args.loops:
        rounds = []
        for seed in range(args.rounds):
            length = args.prefill_tokens + PROMPT_TOKENS + NEW_TOKENS
            text = np.random.default_rng(seed).integers(1, spec.vocab_size, length).tolist()
            ours = our_turn(llm, loops, text, args.prefill_tokens, seed)
            job = unrolled_llama(spec, loops), kind, args.work, text[: args.prefill_tokens]
            rounds.append(ours | in_own_process(peer_turn, *job))
            print(f"{loops} loops: {json.dumps(rounds[-1])}", file=sys.stderr)
        rows.append(report_row(loops, rounds))
    print(f"{processor()}, {usable_cores()} threads, {args.quantize} against {kind}.\n")
    print(table(COLUMNS, rows))
