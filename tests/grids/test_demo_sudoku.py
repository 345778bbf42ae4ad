import html
import json
import re
from pathlib import Path

import pytest

import looplm
from benchmarks.peers.eager_sudoku import EagerSudoku
from looplm.checkpoint.locate import BUNDLED
from looplm.cli import app
from looplm.solve import GridSolver
from looplm.train.recipe import read_recipe
from looplm.util.errors import LooplmError

# The example in Wikipedia's article, which has 51 blanks.
PUZZLE = "53..7....6..195....98....6.8...6...34..8.3..17...2...6.6....28....419..5....8..79"
SOLUTION = "534678912672195348198342567859761423426853791713924856961537284287419635345286179"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        assert not app([str(each) for each in arguments], standalone_mode=False)
        return capsys.readouterr().out.splitlines()

    return run


def test_it_is_its_recipes_model_and_small():
    recipe = read_recipe(Path(__file__).parents[2] / "recipes" / "demo-sudoku.toml", {})
    assert recipe.spec(trained_loops=(1, 64)) == looplm.load("demo-sudoku").spec
    assert sum(file.stat().st_size for file in BUNDLED["demo-sudoku"].iterdir()) < 3e6


def test_solve_ends_with_the_answer_and_says_when_it_is_wrong(run):
    *_, verdict, answer = run("solve", "demo-sudoku", "\n".join(re.findall(".{9}", PUZZLE)))
    assert (verdict.split()[0], answer) == ("Solved", SOLUTION)
    *_, verdict, answer = run("solve", "demo-sudoku", PUZZLE, "--loops", 1)
    assert verdict.startswith("NOT solved") and len(answer) == 81 and answer != SOLUTION


@pytest.mark.parametrize(
    ("grid", "complaint"),
    [("55" + PUZZLE[2:], "row 1 has more than one 5"), ("531" + PUZZLE[3:], "no way"), (PUZZLE[1:], "this one has 80")],
)
def test_an_impossible_grid_is_refused(run, grid, complaint):
    with pytest.raises(LooplmError, match=complaint):
        run("solve", "demo-sudoku", grid)


def test_inspect_draws_every_loop(run, tmp_path):
    (line,) = run("inspect", "demo-sudoku", PUZZLE, "--json", "--out", tmp_path / "a.html")
    cells = html.unescape("".join(re.findall(r"<td[^>]*>(.*?)</td>", (tmp_path / "a.html").read_text())))
    assert len(cells) == 81 * (1 + json.loads(line)["loops"])
    assert (cells[:81], cells[-81:]) == (PUZZLE, SOLUTION)


def test_loops_are_what_solves_a_puzzle(run):
    lines = run("eval", "demo-sudoku", "--task", "sudoku:blanks=45", "--limit", 20, "--loops", "1,64", "--json")
    shallow, deep = map(json.loads, lines)
    assert shallow["accuracy"] <= 0.1 and deep["accuracy"] >= 0.9
    assert deep["mean_depth"] < 16


def test_the_benchmarks_peer_gives_the_same_answer(tmp_path):
    (tmp_path / "a.txt").write_text(f"{PUZZLE} {SOLUTION}")
    model = looplm.load("demo-sudoku")
    ids = looplm.data.open_grids(tmp_path / "a.txt", symmetries=True).train.rows(0, 2).ids
    ours = GridSolver(model).solve(ids.tolist(), loops=2)
    assert EagerSudoku(model).solve(ids, 2, 0.9).tolist() == [answer.ids for answer in ours]
