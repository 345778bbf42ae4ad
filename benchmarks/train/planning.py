"""How long `looplm plan` takes, and how well `--match` estimates step times."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.turns import processor, table, with_spread

RELEASED = Path(__file__).parents[2] / "tests" / "fixtures" / "released-configs"
MATCH = ["vanilla", "--size", "6", "--match", "--batch", "4", "--context", "128"]


def plan(*arguments: object) -> str:
    command = [sys.executable, "-m", "looplm", "plan", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds(*arguments: object) -> float:
    began = perf_counter()
    plan(*arguments)
    return perf_counter() - began


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    commands = [[folder] for folder in sorted(RELEASED.iterdir())] + [["loopie", "--size", 48], MATCH]
    rows = [[Path(each[0]).name, with_spread((seconds(*each) for _ in range(3)), " s")] for each in commands]
    print(processor(), table(["looplm plan", "Time"], rows), sep="\n\n")

    began = perf_counter()
    measured = json.loads(plan(*MATCH, "--measure", "--json"))
    print(f"--measure took {perf_counter() - began:.0f} s, and chose {measured['best']}\n")
    shapes = {f"{each['width']}x{each['blocks']}": each["step_time"] for each in measured["candidates"]}
    estimated = json.loads(plan(*MATCH, "--json", *(f"--candidate={shape}" for shape in shapes)))
    guesses = {f"{each['width']}x{each['blocks']}": each["step_time"] for each in estimated["candidates"]}
    rows = [[shape, f"{guesses[shape]:.2f}x", f"{time:.2f}x"] for shape, time in shapes.items()]
    print(table(["Width x blocks", "Estimated step time", "Measured"], rows))
    print("Estimated over measured:", with_spread(guesses[shape] / time for shape, time in shapes.items()))
