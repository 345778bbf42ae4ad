"""Fits a checkpoint's drafter on many tokens, and stores it for every later `LLM`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from looplm.engine import Fitter, helpful_maps
from looplm.engine.drafter_file import Fitted, write_drafter
from looplm.llm import LLM
from looplm.llm.results import Transcript
from looplm.util.errors import LooplmError

TOP = (1, 3, 7)
SHORTLIST_WORDS = 16_384
_FEWEST_TOKENS = 64
_SHORTLIST_STATES = 1024
_BATCH = 32
_ROOM_FOR_PROMPTS = 4096
_SHORTEST_ANSWER = 64
_LONGEST_ANSWER = 256


@dataclass(frozen=True)
class LoopAgreement:
    """How often the last loop's favourite is among a loop's top 1, 3 and 7, on text that the fit has not seen."""

    loop: int
    plain: tuple[float, ...]
    mapped: tuple[float, ...] | None  # None where the loop predicts well without a map
    uses_map: bool


@dataclass(frozen=True)
class DrafterReport:
    tokens: int
    loops: list[LoopAgreement]
    shortlist: int  # words; 0 for the whole head
    file: str | None
    note: str  # what was done, in a sentence


def new_fitter(llm: LLM, tokens: int) -> Fitter | None:
    return llm.engine.new_fitter(2 * tokens + _ROOM_FOR_PROMPTS)


def split_rows(rows: Sequence[list[int]]) -> tuple[Sequence[list[int]], Sequence[list[int]]]:
    """Those to fit on, and those to try the fit on."""
    split = len(rows) - max(1, len(rows) // 8)
    return rows[:split], rows[split:]


def fit_drafter(
    llm: LLM, rows: Sequence[list[int]], *, generate: bool = True, tokens: int = 8192, fitter: Fitter | None = None
) -> DrafterReport:
    """Fit on about `tokens` that the model writes after the prompts `rows`, or without `generate` on the rows.

    What a given `fitter` has seen already counts toward them.
    """
    fitter = fitter or new_fitter(llm, tokens)
    if not fitter:
        return DrafterReport(0, [], 0, None, "No drafter: this design has no early loop that one could improve.")
    llm.engine.prefixes.clear()
    to_fit, to_try = split_rows(rows)
    _run(llm, to_fit, generate, max(0, tokens - fitter.tokens), fitter)
    seen = fitter.tokens
    _run(llm, to_try, generate, min(512, tokens // 4), fitter)
    if fitter.tokens < _FEWEST_TOKENS:
        raise LooplmError(f"a drafter needs {_FEWEST_TOKENS} tokens or more, and the text gave {fitter.tokens}")
    trials = fitter.trials(fitter.tokens - seen if 0 < seen < fitter.tokens else fitter.tokens // 8, fitter.tokens)
    maps = helpful_maps(trials)
    loops = [
        LoopAgreement(loop, _shares(each.plain), None if each.mapped is None else _shares(each.mapped), loop in maps)
        for loop, each in trials.items()
    ]
    fitted = Fitted(maps, shortlist(fitter, llm.spec.loops, llm.spec.vocab_size))
    if llm.drafter_file:
        write_drafter(llm.drafter_file, fitted)
    if llm.engine.can_use_drafter:
        llm.use_drafter(fitted)
    note = f"Fitted a drafter for loop {', '.join(map(str, maps))}." if maps else "No loop drafts better with a map."
    file = str(llm.drafter_file) if llm.drafter_file else None
    return DrafterReport(fitter.tokens, loops, len(fitted.shortlist), file, note)


def _run(llm: LLM, rows: Sequence[list[int]], generate: bool, tokens: int, fitter: Fitter) -> None:
    """Add about `tokens` states to the fitter, or all that the user's rows have."""
    wanted = fitter.tokens + tokens
    if not generate:
        for row in rows:
            if (room := wanted - fitter.tokens) > 0:
                _complete(llm, [llm.prepare(row[: min(room + 1, llm.spec.context - 2)], max_tokens=2, seed=0)], fitter)
        return
    for attempt in range(1, _BATCH if rows else 0):  # answers may end early; seed 0 is the calibration's
        if (room := wanted - fitter.tokens) < tokens // 8 + 1:
            break
        count = min(_BATCH, max(2, room // _SHORTEST_ANSWER))  # a pass costs little more with more rows
        prompts = [rows[(attempt * count + index) % len(rows)] for index in range(count)]
        longest = min(_LONGEST_ANSWER, max(8, room // count))
        options: dict[str, Any] = {"max_tokens": longest, "cap_tokens": True, "temperature": 0.7}
        _complete(llm, [llm.prepare(ids, seed=attempt, sample=n, **options) for n, ids in enumerate(prompts)], fitter)


def _complete(llm: LLM, transcripts: list[Transcript], fitter: Fitter) -> None:
    for transcript in transcripts:
        transcript.sequence.tap = fitter
    llm.complete(transcripts)


def _shares(ranks: Tensor) -> tuple[float, ...]:
    return tuple(float((ranks < count).float().mean()) for count in TOP)


def shortlist(fitter: Fitter, loops: int, vocab_size: int) -> Tensor:
    """The words to which the model gives the most probability. A head that it would not halve stays whole."""
    if vocab_size < 2 * SHORTLIST_WORDS:
        return torch.zeros(0, dtype=torch.int64)
    states = fitter.outputs(loops, fitter.tokens)[:: max(1, fitter.tokens // _SHORTLIST_STATES)]
    mass = torch.stack([logits.softmax(1).sum(0) for logits in fitter.logits(states)]).sum(0)
    return mass.topk(SHORTLIST_WORDS).indices.sort().values
