"""A solution, and all that led to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1


@dataclass(eq=False)
class Step:
    index: int
    kind: Literal["draft", "revision", "critique", "verdict"]
    of: int | None  # the index of the draft or revision that it is about
    prompt: Any  # text or messages; None for a verdict that the model was not asked for
    text: str = ""
    reasoning: str = ""
    answer: str | None = None  # what a vote counts
    score: float | None = None  # a verdict's. An attempt has the lowest of its verdicts
    prompt_tokens: int = 0
    tokens: int = 0
    loops: int = 0  # summed over those
    finish_reason: str | None = None


@dataclass
class Solution:
    problem: str
    strategy: str
    seed: int
    answer: str = ""
    text: str = ""  # the chosen response
    chosen: int = 0  # its index in `steps`
    verified: bool | None = None  # whether the verifier accepted it, if there was one
    votes: dict[str, int] = field(default_factory=dict)  # most first
    stopped: Literal["samples", "verified", "rounds", "budget", "context"] = "samples"
    tokens: int = 0  # generated, critiques included
    steps: list[Step] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
