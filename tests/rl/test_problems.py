"""What a run shows the model, and which problems it draws."""

import json

import pytest

import looplm
from looplm.rl import reinforce
from looplm.rl.problems import open_problems
from looplm.util.errors import LooplmError, LooplmWarning

ASK = {"role": "user", "content": "Which bird?"}
BRIEF = {"role": "system", "content": "Be brief."}
GOLD = {"role": "assistant", "content": "A heron."}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": "{}"}}]}


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(path, numbers):
    return saved(path, [{"prompt": f"Q{n}", "answer": n} for n in numbers])


def noting(asked):
    """A reward that tells responses apart, and adds to `asked` what it is called on."""

    def reward(example, response):
        asked.append(example["prompt"])
        return sum(response.encode())

    return reward


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": [ASK, GOLD]}, [ASK]),
        ({"messages": [ASK, GOLD, ASK, GOLD], "system": "Be brief."}, [BRIEF, ASK, GOLD, ASK]),
        ({"messages": [ASK, CALL, {"role": "tool", "content": "heron"}, GOLD]}, [ASK]),
        ({"conversations": [{"from": "human", "value": "Which bird?"}, {"from": "gpt", "value": "A heron."}]}, [ASK]),
        ({"instruction": "Which bird?", "input": "It is grey.", "output": "A heron."}, "Which bird?\n\nIt is grey."),
    ],
)
def test_the_prompt_is_all_that_was_asked_and_none_of_the_answer(tmp_path, row, prompt):
    assert open_problems(saved(tmp_path / "rows.jsonl", [row])).known[0].prompt == prompt


@pytest.mark.parametrize("chat", [True, False])
def test_the_system_column_reaches_the_model(run, tmp_path, monkeypatch, chat):
    prompts = []
    prepare = looplm.LLM.prepare

    def spy(llm, prompt, **options):
        prompts.append(prompt)
        return prepare(llm, prompt, **options)

    monkeypatch.setattr(looplm.LLM, "prepare", spy)
    task = saved(tmp_path / "rows.jsonl", [{"question": "Which bird?", "system": "Be brief."}])
    run(task=task, chat=chat, steps=1, batch=1, reward=lambda _, text: sum(text.encode()))
    assert prompts[0] == ([BRIEF, ASK] if chat else "Be brief.\n\nWhich bird?")


@pytest.mark.parametrize("part", [{"choices": ["owl", "wren"]}, {"instruction": "Name it."}, {"body": "Ann has 5."}])
def test_a_part_of_the_question_that_is_not_shown_is_named(tmp_path, part):
    shown = {"question": "Ann has 5. Name it. Is it an owl or a wren?"}
    with pytest.warns(LooplmWarning, match=f"line 2: .*'{next(iter(part))}'"):
        open_problems(saved(tmp_path / "rows.jsonl", [shown | part, {"question": "Which?"} | part]))


def test_nothing_that_is_held_out_is_trained_on(run, tmp_path):
    asked = []
    held_out = saved(tmp_path / "held.jsonl", [{"question": f" q {n}\n", "prompt": None} for n in range(6)])
    task = numbered(tmp_path / "task.jsonl", range(8))
    run(task=task, validation=held_out, reward=lambda row, text: "prompt" in row and noting(asked)(row, text))
    assert set(asked) == {"Q6", "Q7"}
    with pytest.raises(LooplmError, match="in both the task and the validation"):
        run("other", task=task, validation=task)


def test_a_generated_task_passes_over_problems_that_are_held_out():
    problems = open_problems("addition")
    first, second = (problems.example(index, 0) for index in range(2))
    problems.hold_out({first.key})
    assert problems.example(0, 0) != first and problems.example(1, 0) == second


def test_an_extension_goes_on_to_new_problems_by_the_same_method(run, tmp_path):
    task = numbered(tmp_path / "task.jsonl", range(40))
    held_out = numbered(tmp_path / "held.jsonl", range(10))
    asked = [[], [], []]
    method = {"batch": 3, "group": 3, "loops": 1, "lr": 1e-5, "validation": held_out, "seed": 5}
    run("0", task=task, reward=noting(asked[0]), steps=2, **method)
    common = {"task": task, "steps": 2, "quiet": True, "dtype": "float32", "device": "cpu"}
    for index in (1, 2, 2):  # the last resumes
        summary = reinforce(tmp_path / str(index - 1), tmp_path / str(index), reward=noting(asked[index]), **common)
    validated = {f"Q{n}" for n in range(10)}
    drawn = [set(each) - validated for each in asked]
    assert min(map(len, drawn)) >= 6 and len(set().union(*drawn)) == sum(map(len, drawn))
    entry = json.loads((tmp_path / "2" / "log.jsonl").read_text().splitlines()[0])
    assert (entry["loops"], entry["responses"]) == (1, 9) and summary.validation_reward is not None
    with pytest.raises(LooplmError, match="from the function 'reward'; give --reward"):
        reinforce(tmp_path / "2", tmp_path / "3", **common)


def test_a_summary_compares_rewards_on_the_same_problems(start, tmp_path, monkeypatch):
    monkeypatch.setattr("looplm.rl.logs.RewardLogs.plot", lambda self: None)
    recipe = ""
    for first in (100, 200):
        task = numbered(tmp_path / f"task{first}.jsonl", [first])
        held_out = numbered(tmp_path / f"held{first}.jsonl", [first + 10])
        recipe += f"[[stages]]\ntask = '{task}'\nvalidation = '{held_out}'\n"
    (tmp_path / "stages.toml").write_text(recipe)

    def reward(row, text):
        return row["answer"] + sum(text.encode()) / 1e4

    small = {"steps": 2, "batch": 1, "group": 4, "max_tokens": 3, "dtype": "float32", "quiet": True}
    summary = reinforce(start, tmp_path / "run", recipe=tmp_path / "stages.toml", reward=reward, **small)
    assert round(summary.start_validation_reward) == round(summary.validation_reward) == 210
    assert round(summary.first_reward) == round(summary.last_reward) == 200


def test_a_run_does_not_write_among_its_problems(run, tmp_path):
    (tmp_path / "run").mkdir()
    numbered(tmp_path / "run" / "task.jsonl", range(4))
    with pytest.raises(LooplmError, match="run"):
        run(task=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["task.jsonl"]
