"""One turn of looplm, on any commit's source: a fresh `LLM` answers one prompt, or several at once."""

import json
import sys
from time import perf_counter

from looplm import LLM
lazy from benchmarks.standins.held import Guesses  # it reaches into this checkout's engine

SAMPLED = {"temperature": 0.7, "top_k": 0, "top_p": 1, "ignore_eos": True}


def answer(
    model: str,
    settings: dict,
    prompts: list[list[int]],
    tokens: int,
    seed: int,
    known: list[int] | None = None,
    rates: list[float] | None = None,
) -> dict:
    """`known` is the answer from an earlier turn. The drafter's guesses at it are scored, and held to any `rates`."""
    llm = LLM(model, device="cpu", **settings)
    guesses = Guesses(llm, prompts[0], known) if known else None
    if rates:
        guesses.hold(rates, seed)
    began = perf_counter()
    results = llm.generate(prompts, max_tokens=tokens, seed=seed, **SAMPLED)
    seconds = perf_counter() - began
    first = results[0]
    figures = {
        # In a batch some prompts are read while others are answered, so the time cannot leave them out.
        "speed": first.tokens_per_second if len(results) == 1 else len(results) * tokens / seconds,
        "passes per token": first.passes_per_token,
        "rows per pass": first.stats.rows / max(1, first.stats.passes),
        "answers": [result.token_ids for result in results],
    }
    if guesses:
        figures["acceptance"] = guesses.acceptance()
        figures["share drafted"] = guesses.share_drafted()
    return figures


if __name__ == "__main__":
    print(json.dumps(answer(**json.loads(sys.argv[1]))))
