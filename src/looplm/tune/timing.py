"""Times a loaded model, and stops early where it is slow."""

import time
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any

from looplm.llm import LLM
from looplm.llm.results import Result
from looplm.util.errors import LooplmError

_WARM_UP_TOKENS = 8
_PREFILLS = 3


@dataclass(frozen=True)
class Decoding:
    tokens: int  # after each answer's first
    tokens_per_second: float
    passes_per_token: float

    @classmethod
    def of(cls, results: list[Result]) -> Decoding:
        tokens = sum(len(result.token_ids) - 1 for result in results)
        if not tokens:
            raise LooplmError(
                "no answer has a second token, so decoding cannot be timed; see max_tokens and ignore_eos"
            )
        seconds = sum(result.stats.decode_seconds for result in results)
        return cls(tokens, tokens / seconds, sum(result.stats.passes for result in results) / tokens)


def decode_alone(llm: LLM, prompts: list[list[int]], options: dict[str, Any], seconds: float) -> list[Result]:
    """One prompt at a time, as in a chat. An answer is cut off when its share of `seconds` is up."""
    streams = [llm.stream(prompt, **options) for prompt in prompts]  # which refuses bad options before any work
    warm_up: dict[str, Any] = {
        "max_tokens": _WARM_UP_TOKENS,
        "cap_tokens": True,
        "ignore_eos": True,
        "cache_salt": "warm-up",
    }
    llm.generate(prompts[0][-1:], **options | warm_up)  # lets the engine time its passes
    for stream in streams:
        with stream:
            for _ in stream:
                if stream.result.stats.decode_seconds > seconds / len(prompts):
                    break
    return [stream.result for stream in streams]


def prefill_speed(llm: LLM, text: list[int], tokens: int, options: dict[str, Any], seconds: float) -> float:
    """Tokens a second, for a prompt that repeats `text`. It is the median of a few tries, as `seconds` allow."""
    prompt = list(islice(cycle(text), tokens))
    taken: list[float] = []
    while len(taken) < _PREFILLS and sum(taken) < seconds:
        # The prefix cache must spare it nothing.
        cold: dict[str, Any] = {"max_tokens": 1, "cache_salt": f"prefill {len(taken)}"}
        began = time.perf_counter()
        llm.generate(prompt, **options | cold)
        taken.append(time.perf_counter() - began)
    return tokens / median(taken)
