"""Reading a prompt, against llama.cpp, ik_llama.cpp and an earlier release, on a released shape with random weights."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.commits.checkouts import Checkout, checkout_of, this_checkout
from benchmarks.decode.generation import PRECISIONS
from benchmarks.decode.scripted_drafts import RELEASED_CONFIGS
from benchmarks.peers.programs import ik_speed
from benchmarks.peers.random_gguf import model_gguf, unrolled
from benchmarks.standins.random_models import save_random_model
from benchmarks.turns import in_own_process, processor, rotated, table, with_spread
from looplm import ModelSpec
from looplm.checkpoint.translation import read_spec
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_peer import LlamaCpp

OURS = "looplm"


def llama_cpp_speed(spec: ModelSpec, kind: str, work: Path, prompt: list[int]) -> float:
    return len(prompt) / LlamaCpp(spec, kind, usable_cores(), work).run(prompt, 1).prefill_seconds


def sides(spec: ModelSpec, folder: Path, args: argparse.Namespace) -> dict[str, Callable[[], float]]:
    prompt = Random(0).choices(range(spec.vocab_size), k=args.tokens)
    (kind,) = PRECISIONS[args.quantize][2]

    def looplm_speed(checkout: Checkout) -> float:
        job = {"model": str(folder), "quantize": args.quantize, "prompt": prompt}
        return checkout.run("benchmarks.decode.prefill_turn", job, usable_cores())["speed"]

    def ik_llama_speed() -> float:
        model = model_gguf(unrolled(spec), kind, args.work, overlap=True)
        return ik_speed(args.ik_llama_bench, model, usable_cores(), prompt_tokens=args.tokens)

    found = {
        OURS: lambda: looplm_speed(this_checkout(args.work)),
        "llama.cpp": lambda: in_own_process(llama_cpp_speed, spec, kind, args.work, prompt),
    }
    if args.ik_llama_bench:
        found["ik_llama.cpp"] = ik_llama_speed
    if args.release:
        found[args.release] = lambda: looplm_speed(checkout_of(args.release, args.work))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=RELEASED_CONFIGS / "Ouro-1.4B", help="a model's folder")
    parser.add_argument("--blocks", type=int, help="fewer in the loop, to save time; each does the same work")
    parser.add_argument("--quantize", choices=["int8", "int4"], default="int8")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--release", help="a commit to compare with")
    parser.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and sources")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    spec = read_spec(args.config)
    if args.blocks:
        spec = spec.replace(shape=spec.shape.replace(core=args.blocks))

    rounds = []
    with TemporaryDirectory(dir=args.work) as scratch:
        folder = Path(scratch, "model")
        in_own_process(save_random_model, spec, folder)
        turns = sides(spec, folder, args)
        for number in range(args.rounds):
            rounds.append({name: turns[name]() for name in rotated(list(turns), number)})
            print(json.dumps(rounds[-1]), file=sys.stderr)
    rows = [
        [name, f"{median(each[name] for each in rounds):.1f}", with_spread(each[OURS] / each[name] for each in rounds)]
        for name in turns
    ]
    print(f"{processor()}, {usable_cores()} threads: {args.tokens:,} tokens, {spec.visits} visits, {args.quantize}.\n")
    print(table(["Engine", "Tokens/s", "Our ratio (range)"], rows))
