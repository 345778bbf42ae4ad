"""Loops SmolLM2-135M in each way, and reports its loss before, after, and after a short repair run.

    python -m benchmarks converting --train BOOK.txt --test OTHER_BOOK.txt

It runs looplm's own commands. The unconverted model gets the same run, which shows how much is just adapting to books.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.turns import processor, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSIONS = {
    "none": None,
    "repeat": "--method repeat",
    "upcycle": "--method upcycle",
    "retrofit": "--method retrofit --core 11",
    "tie": "--method tie",
}
REPAIR = "--lora 32 --batch 2 --context 256 --no-sample"
SCORING = "--context 256 --limit 12"


def looplm(*arguments: object, options: str) -> dict:
    command = [sys.executable, "-m", "looplm", *map(str, arguments), *options.split(), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--methods", nargs="+", choices=CONVERSIONS, default=list(CONVERSIONS))
    parser.add_argument("--work", type=Path, default=Path("build/converting"), help="finished parts are reused")
    args = parser.parse_args()
    rows = []
    for name in args.methods:
        options = CONVERSIONS[name]
        converted = args.work / name if options else MODEL
        repaired = args.work / f"{name}-{args.steps}"
        if options and not Path(converted).exists():
            data = ("--data", args.train) if name == "repeat" else ()
            looplm("convert", MODEL, "--out", converted, *data, options=options)
        looplm("train", converted, "--data", args.train, "--out", repaired, "--steps", args.steps, options=REPAIR)
        plan = looplm("plan", converted, options="")
        losses = (looplm("eval", each, "--data", args.test, options=SCORING)["loss"] for each in (converted, repaired))
        rows.append([name, f"{plan['parameters']:,}", plan["block_applications"], *(f"{loss:.2f}" for loss in losses)])
    print(processor(), table(["Method", "Parameters", "Block applications", "Loss", "Repaired"], rows), sep="\n\n")
