import re
from functools import cache
from itertools import combinations, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from looplm import LooplmError
from looplm.tasks import TASKS, Problem, open_task

SMALL = ["parity:length=8", "addition:length=2", "edit-distance:length=4,letters=3", "countdown:largest=6"]


@pytest.mark.parametrize("name", [*TASKS, "countdown:numbers=6,largest=100,target=999", "addition:shortest=1"])
def test_a_reference_answer_is_accepted_and_another_problems_is_not(name):
    task = open_task(name)
    problems = task.problems("test", 0, 30)
    assert problems == task.problems("test", 0, 30) != task.problems("test", 1, 30)
    assert len({problem.prompt for problem in problems}) == 30
    assert open_task(str(task)) == task
    for problem in problems:
        assert len(problem.answer) <= task.answer_length
        assert task.check(problem, problem.answer)
        assert task.check(problem, f"<think>\n1\n</think>\n {problem.answer}.\nand more")
        other = next(each for each in problems if each.answer != problem.answer)
        assert not any(task.check(problem, wrong) for wrong in (other.answer, problem.answer + "0", ""))


@pytest.mark.parametrize("name", [*SMALL, "sudoku:size=4,blanks=1"])
def test_no_seed_trains_on_a_held_out_problem(name):
    task = open_task(name)
    train, validation, test = (
        {task.identity(task.problem(part, seed, index)) for seed in range(3) for index in range(count)}
        for part, count in (("train", 300), ("validation", 20), ("test", 50))
    )
    assert not (train & test or train & validation or validation & test)


def test_order_does_not_make_a_new_problem():
    for name, prompts in [
        ("addition", ("12+7=", "7+12=")),
        ("countdown", ("make 6 from 1 2 3:", "make 6 from 3 1 2:")),
        ("lcs", ("lcs a b | c d =", "lcs c d | a b =")),
    ]:
        assert len({open_task(name).identity(Problem(prompt, "")) for prompt in prompts}) == 1


def test_a_small_task_gives_the_problems_that_it_has():
    assert 10 < len(open_task("parity:length=8").problems("test", 0, 1000)) < 64


def test_parity_and_sums():
    for prompt, answer in open_task("parity:length=9,shortest=2").problems("train", 0, 50):
        assert int(answer) == prompt.count("1") % 2
    for prompt, answer in open_task("addition:length=30").problems("train", 0, 50):
        assert int(answer) == sum(map(int, re.fullmatch(r"(\d{30})\+(\d{30})=", prompt).groups()))


def strings(problem):
    return ["".join(part.split()) for part in problem.prompt.split(" ", 1)[1][:-1].split("|")]


def test_edit_distance_equals_its_recursive_definition():
    @cache
    def distance(a, b):
        if not a or not b:
            return 2 * len(a + b)
        return min(distance(a[1:], b) + 2, distance(a, b[1:]) + 2, distance(a[1:], b[1:]) + 3 * (a[0] != b[0]))

    for problem in open_task("edit-distance").problems("train", 0, 100):
        first, second = strings(problem)
        assert int(problem.answer) == distance(first, second) > 0
        assert 7 <= len(first) <= len(second) <= 12


def test_strings_keep_to_their_alphabet():
    problems = open_task("edit-distance:alphabet=4").problems("train", 0, 50)
    assert {letter for problem in problems for word in strings(problem) for letter in word} == set("abcd")


@given(st.integers(1, 20), st.integers(2, 26), st.integers(1, 20), st.integers(0, 99))
def test_recall_asks_for_a_keys_latest_digit_at_the_distance_given(earlier, keys, distance, index):
    task = open_task(f"recall:length={earlier + distance},keys={keys},distance={distance}")
    prompt, answer = task.problem("train", 0, index)
    *pairs, (asked, _) = prompt.split()[1:]
    assert len(pairs) == earlier + distance
    assert dict(pairs)[asked] == answer
    assert [key for key, _ in reversed(pairs)].index(asked) == distance - 1


def test_lcs_equals_a_search_of_all_subsequences():
    for problem in open_task("lcs:length=6").problems("train", 0, 100):
        first, second = ({c for n in range(10) for c in combinations(word, n)} for word in strings(problem))
        assert int(problem.answer) == max(map(len, first & second))


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        ("8/(3-8/3)", True),
        ("8 \u00f7 (3 - 8/3) = 24", True),
        ("8/3=8/3, 3-8/3", False),  # a fraction written out is a division, and those numbers are used up
        ("8*3=24", False),  # leaves numbers unused
        ("8*3*(3/3)", False),
        ("8*3+8-8", False),
        ("24", False),
        ("8*3=24,8*3=24", False),
        ("8/(3-3)*8", False),
        ("8**3**8**3", False),
        ("__import__('os')", False),
        ("(" * 60 + ")" * 60, False),
        ("8(3)", False),
    ],
)
def test_countdown_checks_the_arithmetic(answer, right):
    assert open_task("countdown").check(Problem("make 24 from 3 3 8 8:", ""), answer) == right


def test_countdown_accepts_exactly_the_solutions():
    task, problem = open_task("countdown"), Problem("make 6 from 2 4 8:", "")
    verdicts = []
    for a, b, c, first, second in product(*["248"] * 3, *["+-*"] * 2):
        step = eval(f"{a}{first}{b}")
        right = len({a, b, c}) == 3 and eval(f"{c}{second}({step})") == 6
        assert task.check(problem, f"{c}{second}({a}{first}{b})") == right
        assert task.check(problem, f"{a}{first}{b}={step}, {c}{second}({step})=6") == right
        assert not task.check(problem, f"{a}{first}{b}={step + 1}, {c}{second}({step})=6")
        verdicts.append(right)
    assert sum(verdicts) > 2


@given(st.sampled_from(list(TASKS)), st.text("0123456789+-*/()=, x\n\0", max_size=30) | st.text())
def test_any_response_gets_a_verdict(name, response):
    task = open_task(name)
    assert task.check(task.problem("train", 0, 0), response) in (True, False)


@pytest.mark.parametrize(("size", "height", "blanks"), [(4, 2, 11), (6, 2, 24), (9, 3, 40)])
def test_a_sudoku_has_one_solution_and_it_is_the_answer(size, height, blanks):
    places, width = [divmod(cell, size) for cell in range(size**2)], size // height
    peers = [
        [
            i
            for i, (v, u) in enumerate(places)
            if y == v or x == u or (y // height, x // width) == (v // height, u // width)
        ]
        for y, x in places
    ]

    def solutions(grid):
        if (cell := grid.find("0")) < 0:
            return [grid]
        free = set("123456789"[:size]) - {grid[peer] for peer in peers[cell]}
        return [found for digit in free for found in solutions(grid[:cell] + digit + grid[cell + 1 :])]

    for prompt, answer in open_task(f"sudoku:size={size},blanks={blanks}").problems("test", 0, 10):
        assert prompt.count("0") == blanks
        assert solutions(prompt[7:-1]) == [answer]
        assert all([answer[peer] for peer in peers[cell]].count(digit) == 1 for cell, digit in enumerate(answer))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parrity", "unknown task 'parrity'; the generated tasks are parity, "),
        ("parity:bits=3", "unknown setting 'bits'; it has length, shortest"),
        ("parity:length=many", "length: Input should be a valid integer"),
        ("addition:shortest=9", "shortest is more than length"),
        ("recall:distance=13", "distance is more than length"),
        ("sudoku:size=5", "size must be 4, 6 or 9"),
        ("sudoku:blanks=70", "at most 55 blanks"),
        ("parity:length=1", "too few problems"),
    ],
)
def test_bad_settings_are_named(text, message):
    with pytest.raises(LooplmError, match=message):
        open_task(text).problem("validation", 0, 0)
