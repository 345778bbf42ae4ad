"""Inkling-2-Mini's shape with fewer stored experts, against llama.cpp's own code for it.

The weights are random. Nobody has published how often its early loops agree with its last, so every draft is scripted
to miss: speculation is on, as by default, and can only cost time.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.decode.cases import cold, run
from benchmarks.decode.dory import COLUMNS, PLAIN_TOKENS, PROMPT_TOKENS, peer_turn, report_row
from benchmarks.decode.generation import PRECISIONS, PREFILL_TOKENS
from benchmarks.peers.random_gguf import inkling_file
from benchmarks.peers.timing import NEW_TOKENS
from benchmarks.standins.random_models import random_model
from benchmarks.standins.scripted import script_agreement
from benchmarks.turns import in_own_process, processor, table
from looplm import LLM
from looplm.checkpoint.translation import read_spec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "released-configs" / "Inkling-2-Mini"


def our_turn(llm: LLM, text: list[int], prefill_tokens: int, seed: int) -> dict[str, float]:
    prompt = text[:PROMPT_TOKENS]
    plain = run(cold(llm, speculate=False), prompt, seed, max_tokens=PLAIN_TOKENS)
    prefill = run(cold(llm), text[:prefill_tokens], seed, max_tokens=1)
    script_agreement(cold(llm), text, lambda _position, _loop: False)
    result = run(llm, prompt, seed)
    assert result.token_ids == text[PROMPT_TOKENS : PROMPT_TOKENS + NEW_TOKENS]
    return {
        "decode": result.tokens_per_second,
        "passes": result.passes_per_token,
        "plain": plain.tokens_per_second,
        "prefill": prefill_tokens / prefill.stats.prefill_seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int4")
    parser.add_argument("--experts", type=int, default=32, help="stored in each layer; the release has 128")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prefill-tokens", type=int, default=PREFILL_TOKENS)
    parser.add_argument("--config", type=Path, default=RELEASED, help="the folder of another Inkling's config.json")
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the peer's model")
    args = parser.parse_args()
    spec = read_spec(args.config)
    spec = spec.replace(mlp=spec.mlp.replace(count=args.experts))
    _, settings, (kind,) = PRECISIONS[args.quantize]
    file = inkling_file(spec, kind, args.work)
    llm = LLM(random_model(spec), device="cpu", **settings)
    rounds = []
    for seed in range(args.rounds):
        length = args.prefill_tokens + PROMPT_TOKENS + NEW_TOKENS
        text = np.random.default_rng(seed).integers(1, spec.vocab_size, length).tolist()
        ours = our_turn(llm, text, args.prefill_tokens, seed)
        rounds.append(ours | in_own_process(peer_turn, file, kind, args.work, text[: args.prefill_tokens]))
        print(json.dumps(rounds[-1]), file=sys.stderr)
    print(f"{processor()}, {usable_cores()} threads, {args.quantize} against {kind}, {args.experts} stored experts.\n")
    print(table(COLUMNS, [report_row(spec.loops, rounds)]))
