"""The text that `tune` works on: prompts for the model to continue, or the user's data."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from looplm.checkpoint.source import ModelSource
from looplm.data import Sources
from looplm.data.corpus import tokenised
from looplm.data.encoder import Encoder, Run
from looplm.data.store import Store
from looplm.spec import ModelSpec
from looplm.tasks import Task
from looplm.text import Tokenizer
from looplm.util.errors import LooplmError

HELD_OUT = 8  # texts
_FEWEST_TOKENS = 1024
_ROW_TOKENS = 256
_LONGEST_ROW = 1024
_OPENING_TOKENS = 32
_LONGEST_PROMPT = 128
_QUESTIONS = (
    "Explain why the sky is blue, and why sunsets are red.",
    "A train covers 210 km in 2.5 hours. How far does it get in 4 hours? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper who hears a knock at night.",
    "What should I cook for six people, two of whom eat no meat?",
    "Prove that the square root of 2 is irrational.",
    "Write an email that asks a landlord to repair the heating.",
    "What were the main causes of the French Revolution?",
    "Why does this SQL return no rows? SELECT * FROM users WHERE email = NULL;",
    "Ann is twice as old as Ben. In 6 years their ages add up to 45. How old are they?",
    "Translate into French and German: The library closes early on Fridays.",
    "How do vaccines work?",
    "请用简单的话解释什么是通货膨胀。",
    "Compare renting a flat with buying one, in a table.",
    "Give me a JSON object that describes a book, and explain each field.",
    "Plan three days in Lisbon on a small budget.",
)
_OPENINGS = (
    "It was nearly dark when the two of them reached the bridge, and",
    "The history of the printing press begins",
    'import os\n\n\ndef find_files(folder, suffix):\n    """',
    "Question: A shop sells pens in boxes of 12 for $3. What do 60 pens cost?\nAnswer:",
    "In this paper, we show that",
    "The city council voted on Tuesday to",
    '"I never said that," she replied. "What I said was',
    "Photosynthesis is the process by which",
    "To install the program, first",
    "Theorem. Every bounded sequence of real numbers has",
    "Dear Sir or Madam,\n\nI am writing to",
    "#include <stdio.h>\n\nint main(",
    "La ciudad despertó aquella mañana con",
    "Ingredients:\n- 2 cups of flour\n-",
    "The best thing about this hotel was",
    "Once upon a time there lived",
)


@dataclass(frozen=True)
class Texts:
    rows: list[list[int]]  # to fit and calibrate on
    openings: list[list[int]]  # of the rows, for the model to continue
    prompts: list[list[int]]  # held out, to measure on
    answers: list[list[int]] | None  # what follows those; None where the model writes all that follows any row


def texts_for(source: ModelSource, data: Sources | None, tokens: int, new_tokens: int) -> Texts:
    """Each prompt leaves room for `new_tokens`."""
    if data is None:
        return own_texts(source.spec, source.tokenizer, new_tokens)
    return given_texts(source.spec, data, source.companions, tokens, new_tokens)


def own_texts(spec: ModelSpec, tokenizer: Tokenizer | None, new_tokens: int) -> Texts:
    if tokenizer:
        pairs = zip(_QUESTIONS, _OPENINGS, strict=True)
        prompts = [
            ids for question, opening in pairs for ids in (asked(tokenizer, question), tokenizer.encode(opening))
        ]
    else:
        prompts = np.random.default_rng(0).integers(spec.vocab_size, size=(4 * HELD_OUT, 2)).tolist()
    prompts = [_shortened(prompt, spec, new_tokens) for prompt in prompts]
    return Texts(prompts[HELD_OUT:], prompts[HELD_OUT:], prompts[:HELD_OUT], None)


def asked(tokenizer: Tokenizer, question: str) -> list[int]:
    with suppress(LooplmError):  # a base model has no chat template
        return tokenizer.encode_chat([{"role": "user", "content": question}])
    return tokenizer.encode(question + "\n")


def _shortened(prompt: list[int], spec: ModelSpec, new_tokens: int) -> list[int]:
    return prompt[-min(_LONGEST_PROMPT, spec.context - new_tokens) :]


def given_texts(spec: ModelSpec, data: Sources, companions: Mapping[str, bytes], tokens: int, new_tokens: int) -> Texts:
    """About `tokens` and the held-out texts, from all over each source."""
    encoder = Encoder.from_companions(companions, spec.prefix_lm)
    sources = tokenised(data, encoder)[0]
    runs: list[Run] = []
    count = 0
    wanted = tokens + HELD_OUT * _ROW_TOKENS
    drawn = [_drawn(source, encoder, min(_ROW_TOKENS, spec.context - 2), wanted) for source in sources]
    while drawn and (count < wanted or len(runs) < 4 * HELD_OUT):
        source = drawn.pop(0)  # they take turns
        run = next(source, None)
        if run is not None:
            drawn.append(source)
            if run.length:
                runs.append(run)
            count += min(run.length, _LONGEST_ROW)
    if count < _FEWEST_TOKENS or len(runs) < 2:
        needs = f"{_FEWEST_TOKENS:,} tokens or more, in text or in several examples"
        raise LooplmError(f"tuning needs {needs}, and the data has {count:,}; without data the model writes its own")
    spec.check_tokens(max(int(run.tokens.max()) for run in runs))
    held = min(HELD_OUT, max(1, len(runs) // 4))
    openings = [_shortened(run.tokens[: _answer_start(run)].tolist(), spec, new_tokens) for run in runs]
    return Texts(
        rows=[run.tokens[:_LONGEST_ROW].tolist() for run in runs[held:]],
        openings=openings[held:],
        prompts=openings[:held],
        answers=[run.tokens[_answer_start(run) :][:new_tokens].tolist() for run in runs[:held]],
    )


def _answer_start(run: Run) -> int:
    if run.learned is None:  # a stretch of plain text
        return min(_OPENING_TOKENS, run.length)
    return 1 + int(run.learned[1:].argmax())


def _drawn(source: Store | Task, encoder: Encoder, length: int, most: int) -> Iterator[Run]:
    """Examples and stretches of text, in a fixed random order: enough for `most` tokens."""
    if isinstance(source, Task):
        yield from encoder.completions(source.problems("validation", 0, most // 4))
        return
    stretches = -(-len(source.text) // length)
    count = stretches + source.examples
    for index in np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist():
        if index < stretches:
            yield Run(source.text[index * length : (index + 1) * length])
        else:
            yield source.example(index - stretches, source.facts.longest)
