import numpy as np
import pytest
import torch

import looplm
from looplm.solve import GridSolver
from looplm.tasks.sudoku import refuse_unsolvable
from looplm.tasks.sudoku_rules import broken_cells, is_solution, typed_cells
from looplm.util.errors import LooplmError

IN_PLACE = {"size": 1, "in_place": True, "vocab_size": 10, "loops": 5}
GRIDS = np.random.default_rng(0).integers(10, size=(13, 81))  # more than fit in a pass
PUZZLE = "530070000600195000098000060800060003400803001700020006060000280000419005000080079"
SOLUTION = "534678912672195348198342567859761423426853791713924856961537284287419635345286179"
ROWS = [PUZZLE[start : start + 9] for start in range(0, 81, 9)]


def digits(text):
    return list(map(int, text))


@pytest.mark.parametrize(
    ("preset", "choices", "threshold"),
    [
        ("vanilla", {"carry": "input", "norms": "after-sum", "halting": "solved"}, 0.5),
        ("huginn", {"halting": "entropy"}, 0.16),
        ("tmlt", {"halting": "latent", "conditioning": "step-code"}, 0.3413),
    ],
)
def test_the_kernels_give_the_models_answer_and_each_grid_leaves_on_its_own(preset, choices, threshold):
    model = looplm.build(preset, **IN_PLACE | choices)
    ids = torch.from_numpy(GRIDS)
    if choices["halting"] == "solved":
        halting = model.stages[0].halting
        halting.weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
        halting.bias.data -= halting.pooled(model(ids, keep_states=True).states[1]["halt"]).quantile(0.6) + 1e-3
    expected = model(ids, exit_threshold=threshold)
    solver = GridSolver(model)
    answers = solver.solve(GRIDS, exit_threshold=threshold, guesses=True)

    assert len({answer.loops for answer in answers}) > 1
    assert [[answer.loops] * 81 for answer in answers] == expected.loops.tolist()
    assert [answer.ids for answer in answers] == expected.logits.argmax(-1).tolist()
    probabilities = torch.tensor([answer.guesses[-1].probabilities for answer in answers])
    torch.testing.assert_close(probabilities, expected.logits.softmax(-1).amax(-1), atol=1e-4, rtol=0)
    assert solver.solve(GRIDS[-1:], exit_threshold=threshold, guesses=True) == answers[-1:]
    assert [answer.ids for answer in solver.solve(GRIDS, exit_threshold=threshold)] == [each.ids for each in answers]


def test_each_kind_of_model_is_refused_where_the_other_belongs():
    with pytest.raises(LooplmError, match="answers a whole grid in place"):
        looplm.LLM(looplm.build("vanilla", **IN_PLACE))
    with pytest.raises(LooplmError, match="this model writes text"):
        GridSolver("demo")


def boxed(blank, bar, line):
    rows = [f" {bar} ".join(" ".join(row[start : start + 3]) for start in (0, 3, 6)) for row in ROWS]
    return f"\r\n{line}\r\n".join("\r\n".join(rows[start : start + 3]) for start in (0, 3, 6)).replace("0", blank)


@pytest.mark.parametrize(
    "typed",
    [
        PUZZLE.replace("0", "."),
        PUZZLE.replace("0", "-"),
        "/".join(ROWS),
        "\ufeff" + "\n".join(ROWS).replace("0", "_") + "\n\n",
        str([digits(row) for row in ROWS]),
        boxed(".", "|", "------+-------+------"),
        boxed(".", "|", ".-----.-------.-----."),
        boxed("-", "|", "------+-------+------"),
        boxed(".", "|", "------+-------+------").replace("\r\n", " "),
        boxed("\u00b7", "\u2502", "\u2500\u2500\u253c\u2500\u2500"),
    ],
)
def test_a_grid_is_read_as_people_type_it(typed):
    assert typed_cells(typed) == PUZZLE


def test_an_answer_must_keep_the_clues_and_the_rules():
    assert is_solution(digits(PUZZLE), digits(SOLUTION))
    assert not is_solution(digits(PUZZLE), digits(SOLUTION.translate(str.maketrans("12", "21"))))
    assert not is_solution(digits(PUZZLE), digits(PUZZLE))
    assert broken_cells(digits(PUZZLE), digits("531" + SOLUTION[3:])) == {2, 7, 18, 56}


def test_a_puzzle_without_a_solution_is_refused_though_nothing_repeats():
    refuse_unsolvable(digits(PUZZLE))
    with pytest.raises(LooplmError, match="impossible"):
        refuse_unsolvable(digits("531" + PUZZLE[3:]))
