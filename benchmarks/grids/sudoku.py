"""Training and solving with `demo-sudoku`, against the same model in eager PyTorch on the same threads.

    python -m benchmarks sudoku solve|train|first [--rehearse]

Every run has a process of its own. Eager PyTorch solves in its best batch size and precision, both with halting and,
as the published solvers do, at a fixed depth: that of the slowest puzzle that looplm solves.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

import looplm
from benchmarks.peers.eager_sudoku import EagerSudoku
from benchmarks.turns import in_own_process, processor, with_spread
from looplm.data import open_grids
from looplm.data.grid_files import cell_text
from looplm.data.grids import task_pairs
from looplm.solve import GridSolver
from looplm.tasks.sudoku import Sudoku
from looplm.tasks.sudoku_rules import is_solution
from looplm.train import train
from looplm.train.compiling import gains_from_bfloat16
from looplm.train.recipe import read_recipe
lazy from benchmarks.peers.training_baseline import adamw  # it imports transformers, which every process would wait for

RECIPE = Path(__file__).parents[2] / "recipes" / "demo-sudoku.toml"
DTYPES = ["float32", "bfloat16"] if gains_from_bfloat16(torch.device("cpu")) else ["float32"]
BATCHES = (8, 16, 64)


class Solved(NamedTuple):
    per_second: float
    right: int
    deepest: int = 0  # of those that are right


def we_solve(model: str, puzzles: list[list[int]], quantize: str | None) -> Solved:
    solver = GridSolver(model, quantize=quantize, device="cpu")
    solver.solve(puzzles[:1])
    began = time.perf_counter()
    right = [answer for answer in solver.solve(puzzles) if answer.correct]
    rate = len(puzzles) / (time.perf_counter() - began)
    return Solved(rate, len(right), max((answer.loops for answer in right), default=1))


def eager_solves(model: str, puzzles: list[list[int]], dtype: str, batch: int, depth: int | None) -> Solved:
    peer = EagerSudoku(looplm.load(model, device="cpu"))
    spec = peer.model.spec
    how = (depth, 1.0) if depth else (spec.loops, spec.halting.default_threshold)
    ids = torch.tensor(puzzles)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
        peer.solve(ids[:batch], 1, 1.0)
        began = time.perf_counter()
        answers = torch.cat([peer.solve(part, *how) for part in ids.split(batch)]).tolist()
    rate = len(puzzles) / (time.perf_counter() - began)
    return Solved(rate, sum(map(is_solution, puzzles, answers, strict=True)))


def solving(model: str, puzzles: list[list[int]], turns: int) -> None:
    def eager(dtype: str, batch: int, depth: int | None = None) -> Solved:
        return in_own_process(eager_solves, model, puzzles, dtype, batch, depth)

    best = max(((dtype, batch) for dtype in DTYPES for batch in BATCHES), key=lambda setting: eager(*setting))
    print(f"{len(puzzles)} puzzles; eager PyTorch is fastest in {best[0]}, {best[1]} at a time")
    ratios: dict[str, list[float]] = {}
    for _ in range(turns):
        ours = {
            name: in_own_process(we_solve, model, puzzles, bits) for name, bits in [("looplm", None), ("int8", "int8")]
        }
        theirs = {"eager with halting": eager(*best), "eager at a fixed depth": eager(*best, ours["looplm"].deepest)}
        for name, run in (ours | theirs).items():
            print(f"{name}: {run.per_second:.1f} puzzles/s, {run.right} right", flush=True)
        for name, run in ours.items():
            for peer, other in theirs.items():
                ratios.setdefault(f"{name} against {peer}", []).append(run.per_second / other.per_second)
    for name, values in ratios.items():
        print(f"{name}: {with_spread(values)}")


def we_train(data: str, batch: int, steps: int, compile: bool) -> float:
    """The seconds of a step, as for `eager_trains`."""
    with tempfile.TemporaryDirectory() as folder:
        one_stage = Path(folder, "recipe.toml")
        one_stage.write_text(RECIPE.read_text().partition("[[stages]]")[0])
        settings = {"batch": batch, "steps": steps, "loops": 64, "dtype": DTYPES[-1], "compile": compile}
        train(one_stage, Path(folder, "run"), quiet=True, device="cpu", data=data, **settings)
        log = Path(folder, "run", "log.jsonl").read_text().splitlines()
    return median(json.loads(line)["seconds"] for line in log[1:])


def eager_trains(data: str, batch: int, steps: int, micro_batch: int) -> float:
    recipe = read_recipe(RECIPE, {})
    method = recipe.stages[-1].objective
    peer = EagerSudoku(looplm.build(recipe.spec()))
    optimizer = adamw(peer)
    rows = open_grids(data, symmetries=True).train
    seconds = []
    for step in range(steps):
        began = time.perf_counter()
        ids, targets = (part.split(micro_batch) for part in rows.rows(step * batch, batch)[:2])
        for pair in zip(ids, targets, strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=DTYPES[-1] == "bfloat16"):
                loss = peer.loss(*pair, method.per_step, method.halting_weight)
            (loss / len(ids)).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return median(seconds[1:])


def training(batch: int, steps: int, turns: int, compile: bool) -> None:
    print(f"{batch} puzzles a step, in {DTYPES[-1]}")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "puzzles.txt")
        pairs = task_pairs(Sudoku(blanks=45), "train", 0, 16)  # too few to hold any out, so no time goes to that
        data.write_text("".join(f"{cell_text(pair.input)} {cell_text(pair.output)}\n" for pair in pairs))
        for _ in range(turns):
            sizes = {min(batch, size) for size in BATCHES}
            theirs = min(in_own_process(eager_trains, str(data), batch, steps, size) for size in sizes)
            ours = in_own_process(we_train, str(data), batch, steps, compile)
            print(f"eager: {batch / theirs:.1f} puzzles/s; looplm: {batch / ours:.1f} puzzles/s", flush=True)
            ratios.append(theirs / ours)
    print(f"looplm against eager: {with_spread(ratios)}")


def first_answer(model: str, puzzle: list[int], turns: int) -> None:
    seconds = []
    for _ in range(1 + turns):  # the first may compile the kernels
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "looplm", "solve", model, cell_text(puzzle)], capture_output=True, check=True
        )
        seconds.append(time.perf_counter() - began)
    print(f"from the command to its answer: {with_spread(seconds[1:], ' s')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["solve", "train", "first"])
    parser.add_argument("--model", default="demo-sudoku", help="or another run of its recipe")
    parser.add_argument("--blanks", type=int, default=45)
    parser.add_argument("--puzzles", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true", help="only check the script, at a tiny size")
    args = parser.parse_args()
    turns = 1 if args.rehearse else args.turns
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    pairs = task_pairs(Sudoku(blanks=args.blanks), "test", 0, 2 if args.rehearse else args.puzzles)
    puzzles = [list(pair.input) for pair in pairs]
    if args.part == "solve":
        solving(args.model, puzzles, turns)
    elif args.part == "first":
        first_answer(args.model, puzzles[0], turns)
    elif args.rehearse:
        training(1, 2, turns, compile=False)
    else:
        training(16, 30, turns, compile=True)
