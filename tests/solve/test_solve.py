import json
import math
import sys
from collections import Counter
from zlib import crc32

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import folder

import looplm
from looplm.cli import main
from looplm.evaluate import Accuracy, grid, sweep
from looplm.solve import solve
from looplm.tasks import Problem
from looplm.util.errors import LooplmError

OURO = str(folder("trained-ouro"))
SHORT = {"max_tokens": 4, "seed": 0, "loops": 1, "temperature": 1}


@pytest.fixture(scope="module")
def llm():
    return looplm.LLM(OURO, "float32")


def digits(llm):
    """Options under which the model writes one of three digits."""
    bias = {llm.tokenizer.encode(digit)[-1]: 100 for digit in "123"}
    return SHORT | {"max_tokens": 1, "logit_bias": bias, "temperature": 5}


def ending(llm):
    """Options under which it writes digits until the first 3."""
    return digits(llm) | {"max_tokens": 30, "stop": "3", "seed": 1}


def kinds(solution):
    return " ".join(step.kind for step in solution.steps)


def test_a_vote_counts_equal_answers_together(llm, monkeypatch):
    spellings = {"1": "1/2", "2": "0.5", "3": "3"}
    monkeypatch.setattr("looplm.solve.work.final_answer", spellings.get)
    (solution,) = solve(llm, "Why?", samples=15, **digits(llm))
    counts = Counter(step.text for step in solution.steps)
    assert len(counts) == 3 and sorted(solution.votes.values()) == sorted([counts["1"] + counts["2"], counts["3"]])


def test_a_vote_takes_the_commonest_answer_whatever_shares_the_batch(llm):
    alone, (_, together) = (solve(llm, each, samples=15, **digits(llm)) for each in ("Why?", ["How?", "Why?"]))
    counts = Counter(step.text for step in together.steps)
    assert len(counts) == 3 and together.votes == counts and counts[together.answer] == max(counts.values())
    assert [step.text for step in alone[0].steps] == [step.text for step in together.steps]


def test_problems_share_the_engines_passes(llm, monkeypatch):
    batches, complete = [], llm.complete
    monkeypatch.setattr(llm, "complete", lambda transcripts: batches.append(len(transcripts)) or complete(transcripts))
    solve(llm, ["a", "b", "c"], samples=4, **SHORT)
    assert batches == [3 * (1 + 4)]


def test_best_of_n_by_a_function_and_by_a_task(llm):
    (best,) = solve(llm, "Why?", "best", verifier=lambda _, text: -abs(int(text) - 2), samples=15, **digits(llm))
    assert best.answer == "2" and not best.verified
    (best,) = solve(llm, Problem("1+2=", "3"), "best", task="addition", samples=15, **digits(llm))
    assert best.answer == "3" and best.verified and best.steps[best.chosen].score == 1


def test_the_models_verdict_is_its_chance_of_yes_against_no(llm):
    (best,) = solve(llm, "Why?", "best", samples=2, **ending(llm))
    model, tokenizer, scores = looplm.load(OURO, device="cpu"), llm.tokenizer, []
    for verdict in best.steps[2:]:
        prompt, chances = tokenizer.encode_chat(verdict.prompt, enable_thinking=False), []
        assert best.steps[verdict.of].text in verdict.prompt[0]["content"]
        for word in ("Yes", "No"):
            ids = torch.tensor(prompt + tokenizer.encode(word)[len(tokenizer.encode("")) :])
            logs = model(ids[None, :-1], loops=1).logits[0].log_softmax(-1).gather(1, ids[1:, None])
            chances.append(math.exp(logs[len(prompt) - 1 :].sum().item()))
        scores.append(chances[0] / sum(chances))
        assert verdict.score == pytest.approx(scores[-1], rel=1e-2)
    assert best.chosen == scores.index(max(scores))


def test_refining_shows_the_feedback_and_stops_when_accepted(llm):
    verdicts = iter([(0, "Too short."), (0.5, "Nearly."), True])
    (solution,) = solve(llm, "Why?", "refine", verifier=lambda *_: next(verdicts), **SHORT)
    assert kinds(solution) == "draft verdict revision verdict revision verdict"
    assert (solution.verified, solution.stopped, solution.chosen) == (True, "verified", 4)
    turns = [message["content"] for message in solution.steps[4].prompt]
    assert turns[:2] == ["Why?", solution.steps[2].text] and "Nearly." in turns[2]
    (solution,) = solve(llm, "Why?", "refine", verifier=lambda *_: False, rounds=2, samples=2, chat=False, **SHORT)
    assert (solution.verified, solution.stopped, kinds(solution).count("revision")) == (False, "rounds", 4)


def test_the_model_must_accept_several_times_in_a_row(llm, monkeypatch):
    signs = iter([1, -1, 1, 1, 1])
    monkeypatch.setattr("looplm.solve.work.math.tanh", lambda _: next(signs))
    (solution,) = solve(llm, "Why?", "refine", passes=3, **ending(llm))
    assert kinds(solution) == "draft" + " critique verdict" * 2 + " revision" + " critique verdict" * 3
    assert solution.verified and solution.steps[3].text.strip() in solution.steps[5].prompt[2]["content"]


def test_the_model_is_not_asked_about_what_was_cut_off(llm):
    (solution,) = solve(llm, "Why?", "refine", rounds=1, ignore_eos=True, **SHORT)
    assert kinds(solution) == "draft verdict revision verdict" and not solution.verified
    assert "cut off" in solution.steps[2].prompt[2]["content"]


@given(st.sampled_from(["vote", "best", "refine"]), st.integers(1, 20), st.none() | st.integers(1, 4))
def test_the_budget_is_never_passed(llm, strategy, budget, samples):
    (solution,) = solve(llm, "Why?", strategy, budget=budget, samples=samples, **ending(llm) | {"max_tokens": 4})
    assert 0 < solution.tokens == sum(step.tokens for step in solution.steps) <= budget
    if not samples and strategy == "vote":
        assert solution.stopped == "budget" and solution.tokens > budget - 4


def test_a_review_that_is_over_the_context_ends_the_work_but_keeps_the_draft(llm):
    model = looplm.build("vanilla", size=1, vocab_size=4096, context=32)
    model.companions = looplm.load(OURO).companions
    (solution,) = solve(looplm.LLM(model), "Why?", "refine", **ending(llm))
    assert (kinds(solution), solution.stopped, solution.verified) == ("draft", "context", False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"strategy": "beam"}, "'vote', 'best' or 'refine'"),
        ({"budget": 0}, "budget"),
        ({"rounds": 2}, "only with the strategy refine"),
        ({"verifier": "model"}, "a vote has no verifier"),
        ({"strategy": "best", "verifier": "task"}, "needs --task"),
        ({"strategy": "best", "task": "addition"}, "give --reference"),
        ({"strategy": "best", "verifier": lambda *_: 1 / 0}, r"raised ZeroDivisionError.* on 'Why\?'"),
    ],
)
def test_refusals(llm, options, words):
    with pytest.raises(LooplmError, match=words):
        solve(llm, "Why?", **SHORT, **options)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["looplm", *map(str, words)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code or 0, *capsys.readouterr()

    return run


def test_the_command_saves_its_trace_and_never_over_a_file(command, tmp_path):
    words = ["solve", OURO, "make 6 from 1 2 3:", "--task", "countdown", "--strategy", "best", "--max-tokens", 3]
    status, out, notes = command(*words, "--samples", 2, "--trace", tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    assert status == 0 and out == trace["text"] + "\n" and "NOT accepted" in notes
    assert [step["kind"] for step in trace["steps"]] == ["draft", "draft", "verdict", "verdict"]
    assert "exists already" in command(*words, "--trace", tmp_path / "trace.json")[2]


def test_eval_scores_each_strategy(monkeypatch):
    monkeypatch.setattr(
        "looplm.tasks.counting.Parity.accepts", lambda *arguments: crc32(repr(arguments[1:]).encode()) % 2 == 0
    )
    settings = grid(OURO, loops=1, strategy=[None, "vote", "best", "refine"], samples=6)
    once, vote, best, refine = sweep(Accuracy("parity", 12, 1, 3), settings)
    assert once["accuracy"] < 0.9 < best["accuracy"] <= refine["accuracy"] == 1
    assert (once["samples"], once["tokens"], vote["tokens"], best["verifier"]) == (None, 12, 72, "task")


def test_eval_sets_loops_beside_samples_at_equal_time(command):
    words = ["eval", OURO, "--task", "parity", "--limit", 3, "--max-tokens", 2, "--loops", "1,4", "--samples", "1,4"]
    reports = [json.loads(line) for line in command(*words, "--device", "cpu", "--json")[1].splitlines()]
    for report in reports:
        within = [each for each in reports if each["seconds"] <= report["seconds"]]
        assert {each["loops"]: each["samples"] for each in report["equal_time"]} == {
            each["loops"]: each["samples"] for each in within
        }
    table = command(*words)[1].partition("At equal time")[2].splitlines()
    assert table[1].split() == ["within", "seconds", "1", "loop", "4", "loops"] and table[-1].count("(x4)") == 2
