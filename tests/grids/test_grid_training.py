import json

import pytest
import torch

import looplm
from looplm import testing
from looplm.data import Batch
from looplm.train import train
from looplm.train.methods import Segments
from looplm.train.segments import SegmentLoss, stablemax_logs
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError

DESIGN = {"size": 1, "in_place": True, "carry": "input", "norms": "after-sum", "halting": "solved", "vocab_size": 5}
RECIPE = """
size = 1
in_place = true
carry = "input"
norms = "after-sum"
positions = "learned"
halting = "solved"

[train]
data = "task:sudoku:size=4,blanks=3"
batch = 16
loops = 2
objective = { kind = "segments", stablemax = false }
"""


def random_batch(seed):
    ids, targets = torch.randint(5, (2, 3, 16), generator=torch.Generator().manual_seed(seed))
    return Batch(ids, targets, None, None)


def test_the_first_cell_sees_the_last():
    model = looplm.build("vanilla", loops=2, **DESIGN)
    ids = random_batch(0).ids
    other = torch.cat([ids[:, :-1], (ids[:, -1:] + 1) % 5], 1)
    assert (model(ids).logits[:, 0] - model(other).logits[:, 0]).abs().amax(-1).min() > 1e-4


def test_cells_share_the_vector_of_their_column_row_and_box():
    grid = {"kind": "grid", "columns": 4, "box": 2}
    model = looplm.build("vanilla", positions=grid, context=16, **DESIGN)
    assert looplm.plan.parameters(model.spec).total == sum(each.numel() for each in model.parameters())
    table = torch.tensor([0, 1, 2, 3, 0, 10, 20, 30, 0, 100, 200, 300]).unsqueeze(1)
    assert model.spec.positions.vectors(table, 16).view(4, 4).tolist() == [
        [0, 1, 102, 103],
        [10, 11, 112, 113],
        [220, 221, 322, 323],
        [230, 231, 332, 333],
    ]
    with pytest.raises(LooplmError, match="no row or column"):
        looplm.build("trm", positions=grid)


@pytest.mark.parametrize(
    "choice",
    [
        {"kv": "shared"},
        {"halting": "gate"},
        {"in_place": False},
        {"mixers": [{"kind": "deltanet", "heads": 2, "head_dim": 8}]},
    ],
)
def test_choices_that_have_no_meaning_in_place_are_refused(choice):
    with pytest.raises(LooplmError, match=r"in_place|both ways"):
        looplm.build("vanilla", **DESIGN | choice)


@pytest.mark.parametrize("compiled", [False, True], ids=["widened attention", "short attention"])
def test_segments_add_up_to_the_whole_loop_and_then_take_new_puzzles(compiled):
    model = looplm.build("vanilla", loops=4, trained_loops=(1, 4), **DESIGN)
    step = SegmentLoss(Segments(per_step=2, stablemax=False), Unrolling(4, compiled=compiled), 0, 0, {})
    first, unused, third = map(random_batch, range(3))
    for offered, running, loops in [(first, first, 2), (unused, first, 4), (third, third, 2)]:
        logits = model(running.ids, loops).logits
        expected = torch.nn.functional.cross_entropy(logits.mT, running.targets, reduction="sum")
        score = step(model, (0, offered))
        torch.testing.assert_close(score.metrics["loss"], expected)
        score.total.backward()  # which fails if the last step's graph is still attached


def test_a_puzzle_that_halts_is_replaced_unless_it_explores():
    model = looplm.build("vanilla", loops=8, **DESIGN)
    model.stages[0].halting.bias.data.fill_(20)
    for exploration, halted in [(0, 48), (1, 0)]:
        step = SegmentLoss(Segments(per_step=2, exploration=exploration), Unrolling(8), 0, 0, {})
        assert step(model, (0, random_batch(0))).metrics["halted"] == halted


def test_stablemax():
    expected = torch.tensor([1 / 4, 1, 3]) / 4.25
    torch.testing.assert_close(stablemax_logs(torch.tensor([-3.0, 0, 2])).exp(), expected)


def test_a_recipe_learns_and_its_run_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    train(tmp_path / "recipe.toml", tmp_path / "run", steps=30, dtype="float32")
    train(tmp_path / "run", tmp_path / "more", steps=1, data="task:sudoku:size=4,blanks=3", dtype="float32")
    entry = json.loads((tmp_path / "more/log.jsonl").read_text())
    assert entry["targets"] == 16 * 16
    assert entry["validation"]["loss"] < 0.35  # copying the clues and guessing the rest gives 0.26, and chance 1.6
    with pytest.raises(LooplmError, match="'context' is for text"):
        train(tmp_path / "recipe.toml", tmp_path / "other", context=32)


def test_the_demos_parts_pass_the_checks_of_any_design():
    testing.check("ouro", size=1, carry="normed-input", positions={"kind": "grid", "columns": 4, "box": 2})
