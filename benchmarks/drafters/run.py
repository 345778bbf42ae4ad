"""Decoding with a drafter, against llama.cpp, ik_llama.cpp and an earlier release, in turns.

A round has one prompt, of prose, maths or chat, and gives each side a process of its own. On grown models a drafter of
random weights does all its work, and its guesses are held to a real one's acceptance. It exits with 1 if a drafter
changed a token. The rows `huginn` and `tune` have no peer.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.commits.checkouts import this_checkout
from benchmarks.decode import cases
from benchmarks.drafters import rows
from benchmarks.drafters.report import Round, report, speed_in_maths
from benchmarks.drafters.rows import ROWS, Row
from benchmarks.drafters.sides import Sides
from benchmarks.peers.timing import NEW_TOKENS
from benchmarks.prompts import PROMPTS
from benchmarks.standins.grow import grown
from benchmarks.turns import in_own_process, processor, rotated
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores

CONTENDING = 0.8  # a peer's mode under this share of the best one's speed runs in the first round only
TUNE_SECONDS = 600
SAME_TOKENS = {
    rows.DRAFTER: rows.NO_DRAFTER,
    rows.DRAFTER_IN_MATHS: rows.NO_DRAFTER,
    rows.USELESS_DRAFTER: rows.NO_DRAFTER,
    rows.BATCH_DRAFTER: rows.BATCH_NO_DRAFTER,
}


def one_round(sides: Sides, wanted: list[str], seed: int) -> Round:
    """The side with no drafter goes first, since its answer tells which guesses are right."""
    found: Round = {}
    known = None
    for side in dict.fromkeys([rows.NO_DRAFTER, *rotated(wanted, seed)]):
        if sides.can_run(side, seed):
            began = perf_counter()
            found[side] = sides.turn(side, seed, known)
            known = found[rows.NO_DRAFTER]["answers"][0]
            print(f"  {side}: {found[side]['speed']:.1f} tokens/s, in {perf_counter() - began:.0f} s", file=sys.stderr)
    for side, plain in SAME_TOKENS.items():
        if side in found and found[side]["answers"] != found[plain]["answers"]:
            sys.exit(f"the tokens of the side {side!r} differ from those of {plain!r}")
    if rows.RELEASE in found:
        found[rows.RELEASE]["same tokens"] = found[rows.RELEASE]["answers"] == found[rows.NO_DRAFTER]["answers"]
    for figures in found.values():
        figures.pop("answers", None)
    return found


def contenders(row: Row, first: Round) -> list[str]:
    """The row's sides, without those that its first round shows to be far from the fastest."""
    rivals = {side: first[side] for side in row.against if side in first}
    best = max((turn["speed"] for turn in rivals.values()), default=0)
    best_in_maths = max(map(speed_in_maths, rivals.values()), default=0)
    slow = [
        side
        for side, turn in rivals.items()
        if turn["speed"] < CONTENDING * best and speed_in_maths(turn) < CONTENDING * best_in_maths
    ]
    return [side for side in row.sides if side not in slow]


def rounds_of(chosen: list[Row], args: argparse.Namespace) -> list[Round]:
    """For rows of one setting."""
    sides = Sides(chosen[0].model, chosen[0].quantize, args)
    rounds = []
    for seed in range(args.rounds):
        print(f"{chosen[0].setting}, round {seed + 1}", file=sys.stderr)
        first = rounds[0] if rounds else {}
        rounds.append(one_round(sides, [side for row in chosen for side in contenders(row, first)], seed))
    return rounds


def _huginn_figures(work: Path, rounds: int) -> list[cases.Figure]:
    return list(cases.deep(work, rounds))


def huginn(args: argparse.Namespace) -> str:
    return cases.report(in_own_process(_huginn_figures, args.work, args.rounds))


def tune(args: argparse.Namespace) -> str:
    """With an empty cache, where the drafter that it fits cannot reach the other rows."""
    command = [sys.executable, "-m", "looplm", "tune", grown(rows.NANBEIGE, args.work)]
    what = f"`looplm tune` on the shape of {rows.NANBEIGE}"
    with TemporaryDirectory(dir=args.work) as cache:
        environment = this_checkout(args.work)._replace(cache=Path(cache)).environment(args.threads)
        began = perf_counter()
        try:
            subprocess.run(command, env=environment, stdout=sys.stderr, timeout=TUNE_SECONDS, check=True)
        except subprocess.TimeoutExpired:
            return f"{what} was not done after {TUNE_SECONDS} s.\n"
        return f"{what} took {perf_counter() - began:.0f} s.\n"


WITHOUT_PEERS = {"huginn": huginn, "tune": tune}


def arguments() -> argparse.Namespace:
    everything = [*ROWS, *WITHOUT_PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=everything, default=everything)
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's; without it that peer is left out")
    parser.add_argument("--ik-llama-bench", type=Path, help="ik_llama.cpp's llama-bench; likewise")
    parser.add_argument("--release", help="the commit of an earlier release; likewise")
    parser.add_argument("--rounds", type=int, default=len(PROMPTS))
    parser.add_argument("--tokens", type=int, default=NEW_TOKENS, help="a few will do to make and cache all files")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and results")
    parser.add_argument("--out", default="drafters.json", help="the results' file there, written after each model")
    args = parser.parse_args()
    args.work = args.work.resolve()
    return args


def main() -> None:
    args = arguments()
    args.work.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # for Huginn's process
    by_setting: dict[str, list[Row]] = {}
    for name, row in ROWS.items():
        if name in args.rows:
            by_setting.setdefault(row.setting, []).append(row)
    results = {"processor": processor(), "threads": args.threads, "tokens": args.tokens, "release": args.release}
    results["rounds"] = {}
    out = args.work / args.out

    print(f"{processor()}, {args.threads} threads, {args.tokens} new tokens at temperature 0.7.\n", flush=True)
    for setting, chosen in by_setting.items():
        results["rounds"][setting] = rounds_of(chosen, args)
        out.write_text(json.dumps(results, indent=1))
        print(report({setting: results["rounds"][setting]}), file=sys.stderr)
    if by_setting:
        print(report(results["rounds"]), flush=True)
    for name, measure in WITHOUT_PEERS.items():
        if name in args.rows:
            results[name] = measure(args)
            out.write_text(json.dumps(results, indent=1))
            print(results[name], flush=True)
