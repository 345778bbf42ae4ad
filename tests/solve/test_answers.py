import itertools
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from looplm.solve.answers import answer_key, final_answer, usual_spellings

ALIKE = {
    "18": [
        "The answer is 18.",
        "The answer is 18 dollars, not 20",
        "The answer is 18. I checked it 2 times.",
        r"The answer is \(18\)",
        r"So \boxed{18 \text{ dollars}}",
        r"$\boxed{\$18.00}$",
        r"\boxed{\textbf{18}} for 2 hens",
        r"\boxed{x = 18}",
        r"\boxed{18^\circ}",
        r"\boxed{18\,\mathrm{cm}^2}",
        r"I put it in \boxed{}. The answer is 18",
        "**Answer**: 18 eggs, from 2 hens",
        "**Final Answer:** 18 (9 times 2)",
        "### Final Answer\n\n\\[\n18\n\\]\nIt took 3 steps.",
        "#### Step 1\nAdd 9 and 9.\n#### Step 2\nThat gives 18.",
        "9 + 9 = <<9+9=18>>18\n#### 18\n\nQuestion: 4 hens",
        "<answer>18</answer> in 2 steps",
        "The answer is: eighteen.",
        "The answer is 9 * 2 = 18.",
        "The answer is 18 eggs in 2 days",
        "The answer is 18 because 9 + 9 is that",
        "The answer is that she has 18 eggs.",
        "The answer to question 3 is 18; we used 2 hens",
        "The answer is 18. I hope that the answer is correct.",
        "18 is the answer, from 2 hens",
        "The answer is not 20. It is 18.",
        "She has 18, not 20.",
        "She makes **$18** from 9 eggs.",
        "It costs $9 and then $18.",
        "Total:18",
        "So the total is 18 (9 x 2).",
        "The answer is 18; 20 was wrong.",
        '{"answer": 18}',
        '{"answer": "18", "steps": 3}',
        "\u7b54\u6848\u662f 18\u3002",
        "The answer is 18kg!",
        "It is 18!",
        "The answer is $18.00 a day.",
        "The answer is 18 USD. I checked it 2 times.",
        "The answer is 18 and I checked it 2 times",
        "The answer is 18, I think, after 2 tries",
        "Answer: US$18 \u2014 9 and 9 \u2705",
        "The answer is 18 as 9 + 9 = 18",
        "Convert the answer to weeks: 126 days / 7 days/week = 18 weeks",
        "<think>7</think>So 9 + 9 = 18",
        "18",
    ],
    "1200": ["#### 1,200", r"\boxed{1{,}200}", r"\boxed{1,\!200}", "It is 1200.0", "Answer: 1.2 thousand", "1.2e3"],
    "0.5": ["0.50", "Answer: .5", "It is 1/2.", r"So $\frac{1}{2}$.", r"\boxed{\dfrac12}", "The answer is 2/4 cup"],
    "1.5": [r"It is \(\frac{3}{2}\)", "It is 1 1/2 cups", r"\boxed{1\frac{1}{2}}"],
    "-18": ["The answer is \u221218", "It is -$18.", "Answer: negative 18", r"\boxed{-\frac{36}{2}}"],
    "b": ["The answer is (B).", "Answer: B) 18", r"\boxed{\text{B}}", "The answer is option B", "Answer: B. Paris"],
    "paris": ["Final answer: Paris.", "The answer is **Paris**, because it is.", 'The answer is "paris". See page 2.'],
    "yes": ["The answer is yes.", "Answer: Yes, 2 of them are."],
    "x^2+1": [r"\boxed{x^2 + 1}", "The answer is $x^{2}+1$.", "So we get x^2 + 1."],
}
APART = [
    *("18", "-18", "1.8", "180", "18 million", "18 or 20", "18 and 20", "18, 21", "(18, 20)", "(20, 18)", "18/20"),
    *("18x", "18 y", r"18\pi", "18 pi", r"18\sqrt{2}", r"\sqrt{18}", "18^2", "18 squared", "18:30", "18 to 20", "2"),
    *("less than 18", "more than 18", "18 hours and 30 minutes", "18 hours 45 minutes", "3 am", "3 pm", "1 in 18"),
    *("x^2 = 18", "x = 1, y = 18", "x = 2, y = 18", "x > 18", "x < 18", "0101", "101", "St. Paul", "St. Louis", "1"),
    *("18mn", "18h"),
]


@pytest.mark.parametrize("answer", ALIKE)
def test_ordinary_ways_to_say_an_answer_are_one(answer):
    found = {text: final_answer(text) for text in ALIKE[answer]}
    assert {text: said for text, said in found.items() if answer_key(said) != answer_key(answer)} == {}


@pytest.mark.parametrize("form", ["The answer is {}.", "\\boxed{{{}}}"])
def test_different_answers_stay_apart(form):
    keys = {answer: answer_key(final_answer(form.format(answer))) for answer in APART}
    assert [pair for pair in itertools.combinations(APART, 2) if keys[pair[0]] == keys[pair[1]]] == []


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("So \\boxed{\\dfrac{1}{2}} and not 3", "\\frac{1}{2}"),
        ("The answer is **$18.50**.\nCheck 3.", "18.5"),
        ("<think>7</think>It takes 3 steps, and gives -40.", "-40"),
        ("<think>The answer is 7", ""),
        (r"It is $\boxed{1}$ or $\boxed{2}$", "1, 2"),
        (r"First \boxed{1}, but that was wrong: \boxed{2}", "2"),
        (r"\boxed{5!}", "5!"),
        ("", ""),
    ],
)
def test_final_answers(text, answer):
    assert final_answer(text) == answer


def test_equal_answers_take_their_commonest_spelling():
    assert usual_spellings(["0.5", "1/2", "1/2", "2"]) == {"0.5": "1/2", "1/2": "1/2", "2": "2"}


@given(st.integers(-(10**40), 10**40), st.integers(1, 999))
def test_a_number_keeps_its_value(above, below):
    assert answer_key(final_answer(f"The answer is {above:,} eggs.")) == above
    for text in (f"It is {above}/{below}.", rf"\boxed{{\frac{{{above}}}{{{below}}}}}"):
        assert answer_key(final_answer(text)) == Fraction(above, below)


PIECES = [
    "\\boxed{",
    "}",
    "answer is ",
    "####",
    "$",
    "\\frac{1}{0}",
    "/0",
    "1",
    "\u0663",
    "e9",
    "=",
    "\n",
    " ",
    "**",
    ".",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12), st.sampled_from([1, 1, 300]))
def test_any_text_can_be_read(pieces, repeats):
    answer_key(final_answer("".join(piece * repeats for piece in pieces)))
