"""This checkout against earlier commits on one large model, which all keep loaded while they take turns of seconds.

That cancels the drift of a shared machine, which is larger than the differences that `commits` looks for.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.commits.checkouts import ROOT, checkout_of, this_checkout
from benchmarks.commits.compare import HERE, LARGE_WORKS, report
from benchmarks.standins.grow import grown
from benchmarks.turns import processor, rotated
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores


def turn(process: subprocess.Popen, seed: int) -> dict[str, float]:
    print(seed, file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LARGE_WORKS)
    parser.add_argument("commits", nargs="+", help="the latest first")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and sources")
    args = parser.parse_args()
    checkouts = {HERE: this_checkout(args.work)} | {commit: checkout_of(commit, args.work) for commit in args.commits}
    shape, quantize = LARGE_WORKS[args.model]
    command = [sys.executable, "-m", "benchmarks.commits.resident", grown(shape, args.work), quantize]

    speeds = defaultdict(lambda: defaultdict(list))  # by figure, then by commit
    with ExitStack() as stack:
        processes = {}
        for name, checkout in checkouts.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, cwd=ROOT, env=checkout.environment(args.threads), **pipes)
            processes[name] = stack.enter_context(process)
        for process in processes.values():  # untimed, while others may still be loading
            turn(process, args.rounds)
        for seed in range(args.rounds):
            for name in rotated(list(processes), seed):
                for figure, speed in turn(processes[name], seed).items():
                    speeds[f"{shape}, {quantize}, {figure}"][name].append(speed)
    print(f"{processor()}, {args.threads} threads.\n")
    print(report(speeds, list(checkouts)))
