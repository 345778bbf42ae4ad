"""Makes the puzzles for `demo-sudoku.toml`, which takes a few minutes of one core.

python recipes/sudoku_data.py
looplm train recipes/demo-sudoku.toml --out run
"""

from pathlib import Path

from looplm.tasks.sudoku import Sudoku

task = Sudoku(blanks=55)
Path("demo-data").mkdir(exist_ok=True)
with Path("demo-data/sudoku.csv").open("w", encoding="utf-8") as file:
    print("input,output", file=file)
    for problem in task.problems("train", 0, 8192):
        print(*task.grids(problem), sep=",", file=file)
