"""This checkout against earlier commits, in turns: the same tokens to the bit, and each one's speed.

It exits with 1 if the first of those commits generated anything else than this checkout.
"""

import argparse
import json
import sys
from collections import defaultdict
from itertools import pairwise
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks.commits.checkouts import Checkout, checkout_of, this_checkout
from benchmarks.standins.grow import grown
from benchmarks.turns import processor, rotated, table, with_spread
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores

HERE = "this checkout"
SMALL_WORKS = ("presets", "batches", "serving", "training", "reinforcing")  # functions of turn.py
LARGE_WORKS = {
    "ouro-int8": ("Ouro-1.4B", "int8"),
    "ouro-int4": ("Ouro-1.4B", "int4"),
    "nanbeige-int8": ("Nanbeige4.2-3B", "int8"),
    "nanbeige-int4": ("Nanbeige4.2-3B", "int4"),
}


def turn(checkout: Checkout, work: str, seed: int, args: argparse.Namespace) -> dict:
    job = {"work": work, "seed": seed, "is_trial": args.prepare}
    if work in LARGE_WORKS:
        name, quantize = LARGE_WORKS[work]
        job |= {"work": "large", "name": name, "folder": str(grown(name, args.work)), "quantize": quantize}
    return checkout.run("benchmarks.commits.turn", job, args.threads)


def report(speeds: dict[str, dict[str, list[float]]], names: list[str]) -> str:
    pairs = list(pairwise(names))
    rows = []
    for figure, by_commit in speeds.items():
        ratios = [map(truediv, by_commit[later], by_commit[earlier], strict=True) for later, earlier in pairs]
        rows.append([figure, f"{median(by_commit[HERE]):,.1f}", *map(with_spread, ratios)])
    return table(["Work", "Tokens/s", *(f"{later} against {earlier}" for later, earlier in pairs)], rows)


def main() -> None:
    everything = [*SMALL_WORKS, *LARGE_WORKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+", help="the latest first")
    parser.add_argument("--works", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and sources")
    parser.add_argument("--prepare", action="store_true", help="one tiny round, which compiles and quantises")
    args = parser.parse_args()
    checkouts = {HERE: this_checkout(args.work)} | {commit: checkout_of(commit, args.work) for commit in args.commits}

    speeds = defaultdict(lambda: defaultdict(list))  # by figure, then by commit
    differing = set()
    for work in args.works:
        rounds = 1 if args.prepare or work == "presets" else args.rounds
        for seed in range(rounds):
            found = {name: turn(checkouts[name], work, seed, args) for name in rotated(list(checkouts), seed)}
            print(work, seed, json.dumps(found), file=sys.stderr, flush=True)
            for name, result in found.items():
                for figure, speed in result["speeds"].items():
                    speeds[figure][name].append(speed)
            if found[HERE]["digest"] != found[args.commits[0]]["digest"]:
                differing.add(work)

    if not args.prepare:
        print(f"{processor()}, {args.threads} threads.\n")
        print(report(speeds, list(checkouts)))
    if differing:
        sys.exit(f"the tokens differ from those of {args.commits[0]} in: {', '.join(sorted(differing))}")
    print(f"All tokens are those of {args.commits[0]}.")
