"""Distillation against its formula, written out on the plain model's logits, and as a user runs it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import lively, random_ids
from torch.utils.flop_counter import FlopCounterMode

import looplm
from looplm import LooplmError, convert
from looplm.cli import app
from looplm.data import NO_LOSS, Batch, train_tokenizer
from looplm.experiments.history import read_history
from looplm.train import Learner, head_loss, train
from looplm.train.methods import Entropy, Final, PerLoop, SelfDistill
from looplm.train.objective import NextToken, Validation
from looplm.train.teacher import Teacher
from looplm.train.trainer import Trainer
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmWarning

IDS = random_ids(3, 10)
TARGETS = random_ids(3, 10, seed=1)
TARGETS[0, :4] = NO_LOSS
COUNTED = TARGETS != NO_LOSS
POSITIONS = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4, 5]).expand(3, 10)
BATCH = Batch(IDS, TARGETS, POSITIONS, None)
TINY = {"size": 1, "batch": 4, "context": 32, "dtype": "float32", "sample": False}

pytestmark = pytest.mark.filterwarnings("ignore:loops=")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, request):
    if "run" not in request.fixturenames:  # 7 rows are no whole number of tokens
        monkeypatch.setattr(head_loss, "logit_rows", lambda *_, **__: 7)


def logits_of(model, loops=None):
    return model(IDS, loops, positions=POSITIONS).logits[COUNTED]


def cross_entropy(logits):
    return F.cross_entropy(logits, TARGETS[COUNTED], reduction="sum")


def divergence(guide, logits, temperature=1):
    logs = [(each / temperature).log_softmax(-1) for each in (logits, guide.detach())]
    return temperature**2 * F.kl_div(*logs, log_target=True, reduction="sum")


def scored(model, method, teacher=None, batch=BATCH):
    return NextToken(method, Unrolling(model.spec.loops), teacher=teacher)(model, (0, batch))


def same_with_gradients(model, got, want):
    torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-5)
    slopes = [torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True) for loss in (got, want)]
    torch.testing.assert_close(*slopes, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize(("share", "temperature", "cap"), [(1, 1, None), (0.3, 2, 1.5)])
def test_a_teachers_loss_is_the_divergence_mixed_with_cross_entropy(share, temperature, cap):
    student = lively("nanbeige", size=1, logit_cap=cap).train()
    teacher = lively("ouro", 1, size=2, logit_cap=cap)
    score = scored(student, Final(), Teacher(teacher, share, temperature))
    own = logits_of(student)
    taught = logits_of(teacher)
    want = (1 - share) * cross_entropy(own) + share * divergence(taught, own, temperature)
    same_with_gradients(student, score.total, want)
    torch.testing.assert_close(score.metrics["loss"], cross_entropy(own))
    torch.testing.assert_close(score.metrics["teacher_loss"], cross_entropy(taught))
    torch.testing.assert_close(
        temperature**2 * score.metrics["teacher_divergence"], divergence(taught, own, temperature)
    )


@pytest.mark.parametrize(("own", "teachers"), [(256, 260), (260, 256)])
def test_a_teacher_guides_every_loop_that_is_read_however_it_is_padded(own, teachers):
    student = lively("vanilla", size=1, loops=3, vocab_size=own).train()
    teacher = lively("vanilla", 1, size=1, vocab_size=teachers)
    shares = logits_of(teacher)[:, :256].softmax(-1).detach()
    logs = [logits_of(student, loops).log_softmax(-1)[:, :256] for loops in (1, 2, 3)]
    want = sum(F.kl_div(each, shares, reduction="sum") for each in logs) / 3
    same_with_gradients(student, scored(student, PerLoop(), Teacher(teacher, 1)).total, want)


def test_a_gate_learns_to_leave_where_the_teacher_is_matched():
    student = lively("ouro", size=1).train()
    teacher = lively("vanilla", 1, size=1)
    shares = logits_of(teacher).softmax(-1).detach()
    logs = [logits_of(student, loops).log_softmax(-1) for loops in range(1, 5)]
    losses = torch.stack([F.kl_div(each, shares, reduction="none").sum(-1) for each in logs], -1)
    want = (student(IDS, positions=POSITIONS).exit_weights[COUNTED] * losses).sum()
    same_with_gradients(student, scored(student, Entropy(beta=0), Teacher(teacher, 1)).total, want)


@pytest.mark.parametrize("is_taught", [False, True])
def test_early_loops_learn_from_the_last_which_does_not_learn_from_them(is_taught):
    model = lively("huginn", size=1, loops=3, initial_state="zeros").train()
    teacher = lively("vanilla", 1, size=1)
    *early, last = (logits_of(model, loops) for loops in (1, 2, 3))
    want = divergence(logits_of(teacher), last) if is_taught else cross_entropy(last)
    want = want + 0.4 / 2 * sum(0.25 * cross_entropy(each) + 0.75 * divergence(last, each) for each in early)
    score = scored(model, SelfDistill(weight=0.4, labels=0.25), Teacher(teacher, 1) if is_taught else None)
    same_with_gradients(model, score.total, want)

    agreement = torch.stack([torch.minimum(each.softmax(-1), last.softmax(-1)).sum() for each in early])
    with torch.no_grad():
        validated = Validation(3, compares_loops=True)(model, (0, BATCH))
    for metrics in (score.metrics, validated.metrics):
        torch.testing.assert_close(metrics["loop_agreement"], agreement)


def test_rows_without_targets_have_the_same_figures():
    """A rank that has run out of rows must still add up with the others."""
    model = lively("vanilla", size=1, loops=2).train()
    empty = BATCH._replace(targets=torch.full_like(TARGETS, NO_LOSS))
    full, idle = (scored(model, SelfDistill(), Teacher(model, 1), batch) for batch in (BATCH, empty))
    assert idle.total == 0
    assert [each.shape for each in idle.metrics.values()] == [each.shape for each in full.metrics.values()]


# Whole runs


@pytest.fixture(scope="module")
def teacher(book, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("looplm.train.logs.Logs.plot", lambda self: None)
        train("vanilla", folder, data=book, steps=60, **TINY)
    return folder


def last_entry(folder):
    return json.loads((folder / "log.jsonl").read_text().splitlines()[-1])


def test_a_taught_model_beats_a_plain_one_that_has_little_data(run, teacher, book, tmp_path):
    little = tmp_path / "little.txt"
    text = Path(book).read_text()
    little.write_text(text[:600])
    unseen = torch.tensor(looplm.LLM(teacher).tokenizer.encode(text[600:])[: 8 * 33]).view(8, 33)
    losses = {}
    for name, settings in {"plain": {"tokenizer": str(teacher)}, "taught": {"teacher": teacher}}.items():
        model = looplm.load(run("nanbeige", name, data=str(little), steps=30, **settings))
        losses[name] = F.cross_entropy(model(unseen[:, :-1]).logits.transpose(1, 2), unseen[:, 1:])
    assert losses["taught"] < losses["plain"] - 0.1


def test_a_budget_in_flops_and_the_runs_history_count_the_teacher(run, teacher, monkeypatch):
    """To within attention's own products, which PyTorch does not count on a CPU."""
    counter = FlopCounterMode(display=False)
    step = Learner.step

    def counted(*arguments):
        with counter:
            return step(*arguments)

    settings = {"teacher": teacher, "optimizer": "adamw", "context": 8}
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", counted)
        (point,) = read_history(run(steps=1, **settings)).points
    assert point.flops == pytest.approx(counter.get_total_flops(), rel=0.02)
    assert last_entry(run(out="budget", steps=None, flops=6 * point.flops, **settings))["step"] == 6


def test_self_distillation_raises_the_first_loops_agreement(run, teacher, book, tmp_path):
    convert.upcycle(teacher).save(tmp_path / "looped")
    ids = torch.tensor([looplm.LLM(teacher).tokenizer.encode(Path(book).read_text()[-1000:])[:128]]).view(4, 32)
    agreements = []
    for objective in ("final", "self-distill"):
        model = looplm.load(run(tmp_path / "looped", objective, objective=objective, steps=20, lr=0.01))
        first, last = (model(ids, loops).logits.softmax(-1) for loops in (1, 2))
        agreements.append(torch.minimum(first, last).sum(-1).mean())
    assert 1 - agreements[1] < 0.9 * (1 - agreements[0])
    assert model.spec.trained_loops == (1, 2)


def test_a_taught_run_resumes_to_the_same_bits_and_only_with_its_teacher(run, teacher, monkeypatch, tmp_path):
    settings = {"objective": "self-distill", "save_every": 2}
    whole = run(out="whole", teacher=teacher, **settings)
    take_step = Trainer._step

    def stopping(self, step, *place):
        if step == 3:
            raise KeyboardInterrupt
        return take_step(self, step, *place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_step", stopping)
        run(teacher=teacher, **settings)
    for other in ({"teacher": whole}, {"tokenizer": str(teacher)}):
        with pytest.raises(LooplmError, match=r"different run \(other teacher\)"):
            run(**other, **settings)
    resumed = run(teacher=shutil.copytree(teacher, tmp_path / "moved"), **settings)
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_the_command(run, teacher, book, tmp_path, capsys):
    options = f"--teacher {teacher} --teacher-weight 1 --steps 1 --batch 2 --context 16 --lora 2 --no-sample"
    app(
        ["train", str(teacher), "--data", book, "--out", str(tmp_path / "run"), *options.split()], standalone_mode=False
    )
    entry = last_entry(tmp_path / "run")
    assert entry["objective"] == pytest.approx(0, abs=1e-3)  # the student starts as its teacher
    assert entry["loss"] == pytest.approx(entry["teacher_loss"], abs=1e-3)
    assert f"taught by {teacher}" in capsys.readouterr().err


def test_what_cannot_be_taught_is_refused_before_anything_is_written(run, teacher, chats, tmp_path):
    stranger = lively("vanilla", size=1, vocab_size=4096)
    stranger.save(tmp_path / "bare")
    stranger.companions = train_tokenizer(chats, 300)
    stranger.save(tmp_path / "stranger")
    short = lively("vanilla", size=1, vocab_size=4096, context=16)
    short.companions = looplm.load(teacher).companions
    short.save(tmp_path / "short")
    refusals = [
        (teacher, {"teacher": tmp_path / "stranger"}, r"stranger cannot be used: it has another vocabulary: \d+ of"),
        (teacher, {"teacher": tmp_path / "short"}, "its context is 16"),
        (teacher, {"teacher": tmp_path / "nowhere"}, "the teacher .*nowhere cannot be used"),
        ("ouro", {"teacher": tmp_path / "bare"}, "give --tokenizer"),
        (teacher, {"teacher": teacher, "teacher_weight": 2}, "teacher_weight"),
        (teacher, {"teacher_temperature": 2}, "without a teacher"),
        (teacher, {"objective": "self-distill"}, "at least 2"),
    ]
    for start, settings, message in refusals:
        with pytest.raises(LooplmError, match=message):
            run(start, **settings)
    assert not (tmp_path / "run").exists()


def test_a_stage_that_trains_only_the_gate_goes_without_the_teacher(run, teacher):
    with pytest.warns(LooplmWarning, match="makes no use of the teacher"):
        assert "teacher_loss" not in last_entry(run(teacher=teacher, objective="gate", steps=1))


def test_a_relative_with_other_special_tokens_teaches_with_a_warning(run, teacher, tmp_path):
    relative = looplm.load(teacher)
    relative.companions["tokenizer.json"] = relative.companions["tokenizer.json"].replace(b"<think>", b"<spare>")
    relative.save(tmp_path / "relative")
    with pytest.warns(LooplmWarning, match="1 of the student's special tokens, such as '<think>'"):
        run(teacher, teacher=tmp_path / "relative", steps=1)
