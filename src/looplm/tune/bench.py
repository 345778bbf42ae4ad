"""`looplm bench`: how fast a model runs on this machine, in about a minute."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from looplm.llm import LLM, Prompt
from looplm.llm.results import Result
from looplm.plan.cache import kv_bytes_per_token
from looplm.tune.predictions import depths_of, log_probabilities
from looplm.tune.texts import own_texts
from looplm.tune.timing import Decoding, decode_alone, prefill_speed
from looplm.util.errors import LooplmWarning

_DEFAULTS = {"temperature": 0.7, "seed": 0}  # greedy text repeats itself, which flatters speculation
_NEW_TOKENS = 128
_PREFILL_TOKENS = 256
_PREFILL_SECONDS = 4  # after which no further prefill starts
_DECODE_SECONDS = 15  # for all prompts together, unless max_tokens is given
_COMPARED_TOKENS = 64  # of each answer, for the agreement between loops


@dataclass(frozen=True)
class Bench:
    running_on: str
    temperature: float
    prefill_tokens: int
    prefill_tokens_per_second: float
    decode_tokens: int
    decode_tokens_per_second: float
    passes_per_token: float
    without_speculation: Decoding | None  # None where speculation was off anyway
    same_tokens: bool | None  # with and without it, as far as both runs went
    agreement_by_loop: dict[int, float]  # the share of tokens at which a loop has the last loop's favourite
    weight_bytes: int  # a drafter's too
    cache_bytes_per_token: int
    process_bytes: int  # resident in the host's memory, after decoding


def bench(
    open_model: Callable[[bool], LLM],
    speculate: bool,
    prompt: Prompt | None,
    sampling: dict[str, Any],
    progress: Callable[[str], None],
) -> Bench:
    """`open_model` is told whether to speculate. Only one such model is open at a time."""
    options = _DEFAULTS | {name: value for name, value in sampling.items() if value is not None}
    with open_model(speculate) as llm:
        prompts = _prompts(llm, prompt, options)
        progress("decoding")
        results = _decode(llm, prompts, options)
        decoding = Decoding.of(results)
        process_bytes = psutil.Process().memory_info().rss
        progress("prefilling")
        prefill_tokens = min(_PREFILL_TOKENS, llm.spec.context - 1)
        prefill = prefill_speed(llm, prompts[0], prefill_tokens, options, _PREFILL_SECONDS)
        progress("comparing the loops")
        agreement = _agreement(llm, prompts, results, options)
        cache_bytes_per_token = kv_bytes_per_token(llm.spec, llm.engine.cache_number_bytes)
    plain = None
    if speculate:
        progress("decoding without speculation")
        with open_model(False) as plain_llm:
            plain = _decode(plain_llm, prompts, options)
    return Bench(
        running_on=llm.running_on,
        temperature=options["temperature"],
        prefill_tokens=prefill_tokens,
        prefill_tokens_per_second=prefill,
        decode_tokens=decoding.tokens,
        decode_tokens_per_second=decoding.tokens_per_second,
        passes_per_token=decoding.passes_per_token,
        without_speculation=Decoding.of(plain) if plain else None,
        same_tokens=all(map(_start_alike, results, plain, strict=True)) if plain else None,
        agreement_by_loop=agreement,
        weight_bytes=llm.weight_bytes,
        cache_bytes_per_token=cache_bytes_per_token,
        process_bytes=process_bytes,
    )


def _prompts(llm: LLM, given: Prompt | None, options: dict[str, Any]) -> list[list[int]]:
    """By default a question each in prose, maths and code, which no drafter of `tune`'s was fitted on."""
    if given is not None:
        one_token: dict[str, Any] = options | {"max_tokens": 1}
        return [llm.prepare(given, **one_token).sequence.request.prompt]
    room = min(_NEW_TOKENS, llm.spec.context // 2)
    return own_texts(llm.spec, llm.tokenizer, room).prompts[:6:2]


def _decode(llm: LLM, prompts: list[list[int]], options: dict[str, Any]) -> list[Result]:
    if "max_tokens" in options:
        return decode_alone(llm, prompts, options, math.inf)
    return decode_alone(llm, prompts, options | {"max_tokens": _NEW_TOKENS, "cap_tokens": True}, _DECODE_SECONDS)


def _start_alike(one: Result, other: Result) -> bool:
    shared = min(len(one.token_ids), len(other.token_ids))
    return one.token_ids[:shared] == other.token_ids[:shared]


def _agreement(llm: LLM, prompts: list[list[int]], results: list[Result], options: dict[str, Any]) -> dict[int, float]:
    depths = depths_of(options.get("loops", llm.spec.loops))
    if len(depths) == 1:
        return {}
    answers = [result.token_ids[:_COMPARED_TOKENS] for result in results]
    with warnings.catch_warnings(action="ignore", category=LooplmWarning):  # of a depth that was not trained
        predicted = log_probabilities(llm, prompts, answers, depths, torch.float16, options.get("exit_threshold"))
    favourites = predicted.argmax(-1)
    shares = (favourites[:-1] == favourites[-1]).double().mean(1)
    return dict(zip(depths[:-1], shares.tolist(), strict=True))
