"""The README's picture: a Sudoku filling in, and the share of puzzles that `demo-sudoku` solves by each loop.

python -m benchmarks sudoku-picture docs/images/sudoku.png "45 blanks=a.txt" "55 blanks=b.txt"
"""

import argparse

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from looplm.data.grid_files import cell_ids, read_pairs
from looplm.data.sources import open_sources
from looplm.solve import GridAnswer, GridSolver, grid_views
from looplm.tasks.sudoku_rules import is_solution

PUZZLE = "530070000600195000098000060800060003400803001700020006060000280000419005000080079"
FRAMES = 3
FILLS = {"clue": "#e8e8e8", "new": "#c9efd2", "broken": "#f5b5b5"}


def draw_frame(axes: Axes, frame: grid_views.Frame) -> None:
    for place, cell in enumerate(frame.cells):
        row, column = divmod(place, 9)
        axes.add_patch(Rectangle((column, row), 1, 1, fc=FILLS.get(cell.kind, "white"), ec="#cccccc", lw=0.5))
        if cell.kind != "unsure":
            colour = "black" if cell.kind == "clue" else "#1257a6"
            axes.text(column + 0.5, row + 0.55, cell.text, ha="center", va="center", color=colour)
    axes.hlines([3, 6], 0, 9, "black", lw=1)
    axes.vlines([3, 6], 0, 9, "black", lw=1)
    axes.set(title=frame.title, xlim=(0, 9), ylim=(9, 0), xticks=[], yticks=[], aspect="equal")


def solved_by(answers: list[GridAnswer], loops: int) -> float:
    """In %, had the limit been `loops`."""
    outputs = [(each.input, each.guesses[min(loops, each.loops) - 1].output) for each in answers]
    return 100 * sum(is_solution(*map(cell_ids, pair)) for pair in outputs) / len(answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("curves", nargs="+", metavar="LABEL=FILE")
    args = parser.parse_args()
    solver = GridSolver("demo-sudoku")
    figure = Figure((12.5, 2.7), layout="constrained")
    *grids, chart = figure.subplots(1, FRAMES + 2, width_ratios=[1] * (FRAMES + 1) + [1.6])
    for axes, frame in zip(grids, grid_views.frames(solver.solve(PUZZLE, guesses=True)[0], FRAMES), strict=False):
        draw_frame(axes, frame)

    depths = range(1, solver.spec.loops + 1)
    for label, _, file in (curve.partition("=") for curve in args.curves):
        answers = solver.solve([pair.input for pair in read_pairs(open_sources(file)[0][0])], guesses=True)
        shares = [solved_by(answers, loops) for loops in depths]
        chart.plot(depths, shares, label=label)
        mean = sum(answer.loops for answer in answers) / len(answers)
        by_loop = ", ".join(f"{shares[loops - 1]:.1f}% by {loops}" for loops in depths if loops.bit_count() == 1)
        print(f"{label}: {len(answers)} puzzles, {mean:.1f} loops each; {by_loop}", flush=True)
    chart.set(title="puzzles solved, in %", xlabel="loops", xscale="log", ylim=(-3, 103))
    chart.set_xticks(ticks := [loops for loops in depths if loops.bit_count() == 1], map(str, ticks))
    chart.minorticks_off()
    chart.grid(alpha=0.3)
    chart.legend(fontsize=8)
    figure.savefig(args.out, dpi=110)
