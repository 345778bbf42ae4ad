"""Decoding and prefill in looplm and llama.cpp, in turns, on one and the same GGUF file.

By default that is a Q4_K_M file of Nanbeige4.2-3B's shape. Its weights are random. Neither side speculates.
"""

import argparse
import sys
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from benchmarks.peers.random_gguf import model_gguf
from benchmarks.peers.timing import STEADY_TOKENS
from benchmarks.standins.grow import FIXTURES
from benchmarks.turns import in_own_process, processor, rotated, table, with_spread
from looplm import LLM
from looplm.checkpoint.translation import read_spec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_cases import LlamaCppCases  # its threads stay out of our turns

PROMPT = list(range(300, 316))
LONG_PROMPT = list(islice(cycle(range(400, 500)), 256))


def looplm_turn(path: Path, threads: int) -> dict[str, float]:
    llm = LLM(path, device="cpu", threads=threads, speculate=False, prefix_cache=False)
    sampled = {"temperature": 0.7, "top_k": 0, "top_p": 1, "seed": 0, "ignore_eos": True}
    llm.generate([PROMPT[:2]], max_tokens=2, **sampled)
    (text,) = llm.generate([PROMPT], max_tokens=STEADY_TOKENS, **sampled)
    (first,) = llm.generate([LONG_PROMPT], max_tokens=1, **sampled)
    return {"decode": text.tokens_per_second, "prefill": len(LONG_PROMPT) / first.stats.prefill_seconds}


def peer_turn(path: Path, threads: int) -> dict[str, float]:
    peer = LlamaCppCases(path, "", threads, path.parent)
    (decode,) = peer.speeds(PROMPT, [], STEADY_TOKENS)
    return {"decode": decode, "prefill": len(LONG_PROMPT) / peer.run(LONG_PROMPT, 1).prefill_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="a GGUF file of your own")
    parser.add_argument("--type", default="Q4_K_M", choices=["Q4_K_M", "Q4_0", "Q8_0"], help="of the random file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the random file")
    args = parser.parse_args()
    path = args.file or model_gguf(read_spec(FIXTURES / "released-configs/Nanbeige4.2-3B"), args.type, args.work)
    rounds = []
    for number in range(args.rounds):
        sides = rotated([looplm_turn, peer_turn], number)
        rounds.append({side: in_own_process(side, path, args.threads) for side in sides})
        print({side.__name__: speeds for side, speeds in rounds[-1].items()}, file=sys.stderr)
    rows = []
    for work in ("decode", "prefill"):
        speeds = [f"{median(each[side][work] for each in rounds):.1f}" for side in (looplm_turn, peer_turn)]
        rows.append([work, *speeds, with_spread(each[looplm_turn][work] / each[peer_turn][work] for each in rounds)])
    print(f"{path.name}, in tokens a second, on {args.threads} threads of {processor()}\n")
    print(table(["Work", "looplm", "llama.cpp", "Ratio"], rows))
