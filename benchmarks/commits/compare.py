"""This checkout against earlier commits, in turns: the same tokens to the bit, and each one's speed.

It exits with 1 if the first of those commits generated anything else than this checkout.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from collections import defaultdict
from io import BytesIO
from pathlib import Path
from statistics import median

from benchmarks.standins.grow import grown
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm.util.files import cache_root

ROOT = Path(__file__).parents[2]
HERE = "this checkout"
SMALL_WORKS = ("presets", "batches", "serving", "training", "reinforcing")  # functions of turn.py
LARGE_WORKS = {
    "ouro-int8": ("Ouro-1.4B", "int8"),
    "ouro-int4": ("Ouro-1.4B", "int4"),
    "nanbeige-int8": ("Nanbeige4.2-3B", "int8"),
    "nanbeige-int4": ("Nanbeige4.2-3B", "int4"),
}


def source_of(commit: str, work: Path) -> Path:
    """It stays between runs, and so do the kernels that it compiles."""
    full = subprocess.check_output(["git", "rev-parse", "--verify", commit], cwd=ROOT, text=True).strip()
    folder = work / f"commit-{full}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", full, "src"], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder)
    return folder / "src"


def turn(source: Path, cache: Path, function: str, seed: int, arguments: list[str]) -> dict:
    command = [sys.executable, str(Path(__file__).with_name("turn.py")), function, str(seed), *arguments]
    environment = os.environ | {"PYTHONPATH": str(source), "LOOPLM_CACHE": str(cache)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function} failed on {source}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    everything = [*SMALL_WORKS, *LARGE_WORKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--works", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and sources")
    args = parser.parse_args()
    sources = {HERE: ROOT / "src"} | {commit: source_of(commit, args.work) for commit in args.commits}

    speeds = defaultdict(lambda: defaultdict(list))  # by figure, then by commit
    differing = set()
    for work in args.works:
        function = work
        arguments = []
        if work in LARGE_WORKS:
            name, quantize = LARGE_WORKS[work]
            function = "large"
            arguments = [name, str(in_own_process(grown, name, args.work)), quantize]
        for seed in range(args.rounds):
            order = list(sources)[seed % len(sources) :] + list(sources)[: seed % len(sources)]  # each goes first
            found = {
                each: turn(sources[each], args.work / f"cache {each}", function, seed, arguments) for each in order
            }
            print(work, seed, json.dumps(found), file=sys.stderr, flush=True)
            for commit, result in found.items():
                for figure, speed in result["speeds"].items():
                    speeds[figure][commit].append(speed)
            if found[HERE]["digest"] != found[args.commits[0]]["digest"]:
                differing.add(work)

    rows = []
    for figure, by_commit in speeds.items():
        ours = by_commit[HERE]
        ratios = [[new / old for new, old in zip(ours, by_commit[each], strict=True)] for each in args.commits]
        rows.append([figure, f"{median(ours):,.1f}", *map(with_spread, ratios)])
    print(f"{processor()}\n")
    print(table(["Work", "Tokens/s", *(f"Against {commit}" for commit in args.commits)], rows))
    if differing:
        sys.exit(f"the tokens differ from those of {args.commits[0]} in: {', '.join(sorted(differing))}")
    print(f"All tokens are those of {args.commits[0]}.")
