import json

import numpy as np
import pytest

from looplm.data import open_grids, read_grids
from looplm.data.grid_files import cell_text
from looplm.util.errors import LooplmError

PUZZLE = "0204300001400003"
SOLUTION = "1234341221434321"
DOTTED = PUZZLE.replace("0", ".")
ROWS = [[int(digit) for digit in PUZZLE[start : start + 4]] for start in range(0, 16, 4)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"source,question,answer,rating\nweb,{DOTTED},{SOLUTION},3\n"),
        ("a.CSV", f"\ufeff\r\n Puzzle ; Solution\r\n\r\n{PUZZLE} ; {SOLUTION}\r\n;\r\n"),
        ("a.tsv", f"input\toutput\n{ROWS}\t{SOLUTION}\n"),
        ("a.tsv", f"input\toutput\n{list(map(int, PUZZLE))}\t{json.dumps(['1234', '3412', '2143', '4321'])}\n"),
        ("a.jsonl", json.dumps({"input": ROWS, "output": ["1234", "3412", "2143", "4321"]})),
        ("a.txt", f"\ufeff# a remark\r\n\r\n00015097c6c3 {DOTTED} {SOLUTION}  7.2\r\n"),
    ],
)
def test_every_form_of_file_gives_the_same_grids(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    grids = read_grids(tmp_path / name)
    assert [cell_text(each) for each in (*grids.inputs, *grids.outputs)] == [PUZZLE, SOLUTION]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (f"input,output\n{PUZZLE},{SOLUTION}\n{PUZZLE},123\n", "line 3: the output has 3 cells"),
        (f"input,output\n{PUZZLE},\n", "line 2: this grid has no output"),
        ("input,output\n1é,12\n", "line 2: a cell is one ASCII character"),
        ("input,output\n[1 0],[1 2]\n", "line 2: 'input' is text, but not JSON"),
        ("input,output\n1,2\n", "line 2: a grid needs at least 2 cells"),
        ("input,output\n", "holds no grids"),
        ("text\nhello\n", "must name the columns"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, content, complaint):
    (tmp_path / "a.csv").write_text(content, encoding="utf-8")
    with pytest.raises(LooplmError, match=complaint):
        read_grids(tmp_path / "a.csv")


@pytest.mark.parametrize(("size", "height"), [(4, 2), (6, 2), (9, 3)])
def test_variants_of_one_sudoku_are_sudokus_with_the_blanks_asked_for(tmp_path, size, height):
    width = size // height
    solution = "".join(
        str((width * (y % height) + y // height + x) % size + 1) for y in range(size) for x in range(size)
    )
    (tmp_path / "one.txt").write_text(f"{'0' * 10}{solution[10:]} {solution}")
    split = open_grids(tmp_path / "one.txt", symmetries=True, blanks=(3, 12)).train
    ids, targets = (part.numpy() for part in split.rows(100, 400)[:2])

    square = targets.reshape(-1, size, size)
    boxes = square.reshape(-1, width, height, height, width).swapaxes(2, 3).reshape(square.shape)
    for units in (square, square.mT, boxes):
        assert (np.sort(units) == np.arange(1, size + 1)).all()
    assert ((ids == targets) | (ids == 0)).all()
    assert set((ids == 0).sum(1)) == set(range(3, 11))
    assert len(set(map(bytes, ids))) > 350
    assert (split.rows(300, 5).ids.numpy() == ids[200:205]).all()


def test_symmetries_refuse_a_stray_symbol_late_in_the_file(tmp_path):
    rows = [f"0{SOLUTION[1:]},{SOLUTION}\n"] * 70 + [f"x{SOLUTION[1:]},{SOLUTION}\n"]
    (tmp_path / "a.csv").write_text("".join(["puzzle,solution\n", *rows]))
    with pytest.raises(LooplmError, match="has 'x' in it"):
        open_grids(tmp_path / "a.csv", symmetries=True)


def test_an_epoch_has_each_grid_once_and_none_that_is_held_out(tmp_path):
    lines = [f"{number:016} {number:016}\n" for number in range(60)]
    (tmp_path / "a.txt").write_text("".join(lines))
    corpus = open_grids(tmp_path / "a.txt", seed=3)
    rows = [*corpus.train.rows(57, 57).ids.tolist(), *corpus.validation.rows(0, 3).ids.tolist()]
    assert sorted(int(cell_text(row)) for row in rows) == list(range(60))
    with pytest.raises(LooplmError, match="nothing is left"):
        open_grids(tmp_path / "a.txt", validation=tmp_path / "a.txt")
    with pytest.raises(LooplmError, match="symmetries are for Sudokus"):
        open_grids(tmp_path / "a.txt", symmetries=True)
