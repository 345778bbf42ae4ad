"""Decoding in int8 away from the headline: drafters, edits, 32 loops, AVX2, no loops, a busy machine."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.decode.real_drafts import real_drafts
from benchmarks.peers.timing import NEW_TOKENS, STEADY_TOKENS
from benchmarks.prompts import EDITS, FITTING, PROMPTS, prompt_ids
from benchmarks.standins import grow_huginn
from benchmarks.standins.drafters import SMOLLM
from benchmarks.standins.grow import grown
from benchmarks.standins.scripted import script_drafts, script_text
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm import LLM, Result
from looplm.checkpoint.opening import open_source
from looplm.engine.drafter_file import read_drafter
from looplm.engine.speculation import Speculator
from looplm.engine.speculation.tree import cache_share
from looplm.tune.drafter import fit_drafter
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_cases import LlamaCppCases  # its threads stay out of our turns

SAMPLED = {"max_tokens": NEW_TOKENS, "temperature": 0.7, "top_k": 0, "top_p": 1, "ignore_eos": True}
LOOKUP = "its n-gram lookup"


class Figure(NamedTuple):
    work: str
    against: str
    speed: float
    other_speed: float
    passes_per_token: float | None


def in_int8(model, **settings) -> LLM:
    return LLM(model, quantize="int8", device="cpu", **settings)


def cold(llm: LLM, speculate: bool = True) -> LLM:
    """As it was just after loading, with no drafter."""
    engine = llm.engine
    fresh = Speculator(engine.backend, cache_share(engine.runner), engine.predictor.head)
    engine.scheduler.speculator = fresh if speculate else None
    engine.reload(llm._loaded.network)
    return llm


def run(llm: LLM, prompt: list[int], seed: int, **options) -> Result:
    return llm.generate([prompt], seed=seed, **SAMPLED | options)[0]


def plain_speed(llm: LLM, prompt: list[int], seed: int, tokens: int = STEADY_TOKENS) -> float:
    return run(cold(llm, speculate=False), prompt, seed, max_tokens=tokens).tokens_per_second


def _peer_turn(folder: Path, work: Path, *arguments) -> list[float]:
    return LlamaCppCases(folder, "Q8_0", usable_cores(), work).speeds(*arguments)


def peer(folder: Path, work: Path, prompt: list[int], answer: list[int], steps: int = STEADY_TOKENS) -> list[float]:
    """Its speed alone, and with its n-gram lookup."""
    return in_own_process(_peer_turn, folder, work, prompt, [answer] if answer else [], steps)


def beside_peer(what: str, result: Result, theirs: list[float]) -> Iterator[Figure]:
    yield figure(what, "llama.cpp", result, theirs[0])
    yield figure(what, LOOKUP, result, theirs[1])


def figure(work: str, against: str, result: Result, other: float) -> Figure:
    return Figure(work, against, result.tokens_per_second, other, result.passes_per_token)


def _from_script(script: list, start: int, position: int, _loop: int) -> tuple[int, list[float]]:
    return script[(start + position) % len(script)]


def tuned(work: Path) -> Iterator[Figure]:
    folder = grown("Nanbeige4.2-3B", work)
    drafts = real_drafts(work)["drafts"]
    llm = in_int8(folder)
    llm.drafter_file = work / llm.drafter_file.name  # other benchmarks time the model as it comes
    if not llm.drafter_file.exists():
        began = perf_counter()
        prompts = [llm.tokenizer.encode_chat([{"role": "user", "content": text}]) for text in FITTING]
        print(fit_drafter(llm, prompts), f"in {perf_counter() - began:.0f} s", file=sys.stderr)
    fitted = read_drafter(llm.drafter_file, llm.spec)
    ways = {  # name -> the drafter, and whose drafts stand for its own
        "after `tune`": (fitted, None),
        "after `tune`, drafts as SmolLM2's": (fitted, list(drafts.values())[-1]),
        "after `tune`, drafts as SmolLM2's, whole head": (
            fitted._replace(shortlist=torch.arange(0)),
            list(drafts.values())[-4],
        ),
        "before `tune`, drafts as SmolLM2's": (None, drafts["no map"]),
    }
    for seed, kind in enumerate(PROMPTS):
        prompt = prompt_ids(llm, kind)
        results = {}
        text = None
        for name, (drafter, script) in ways.items():
            cold(llm)
            if drafter:
                llm.use_drafter(drafter)
            if script:
                script_drafts(llm, prompt + text, partial(_from_script, script, 300 * seed))
            results[name] = run(llm, prompt, seed)
            text = text or results[name].token_ids
            assert results[name].token_ids == text, "speculation changed the tokens"
            if len(results) == 2:  # in the middle, since bandwidth drifts
                theirs = peer(folder, work, prompt, [])
        for name, result in results.items():
            yield figure(f"Nanbeige shape, {name}", "llama.cpp", result, theirs[0])


def editing(work: Path) -> Iterator[Figure]:
    folder = grown("Nanbeige4.2-3B", work)
    llm = in_int8(folder)
    edits = real_drafts(work)["edits"]
    for seed, name in enumerate(EDITS):
        prompt, answer = edits[name]
        script_text(cold(llm), prompt + answer)
        result = run(llm, prompt, seed, max_tokens=len(answer))
        what = "Nanbeige shape, SmolLM2's edits (a projection)"
        assert result.token_ids == answer
        yield figure(what, "our plain decoding", result, plain_speed(llm, prompt, seed))
        yield from beside_peer(what, result, peer(folder, work, prompt, answer))


def _against_peer(what: str, folder: Path, work: Path, steps: int = STEADY_TOKENS) -> Iterator[Figure]:
    llm = in_int8(folder)
    for seed, kind in enumerate(PROMPTS):
        prompt = prompt_ids(llm, kind)
        result = run(cold(llm), prompt, seed)
        yield from beside_peer(what, result, peer(folder, work, prompt, result.token_ids, steps))


def avx2(work: Path) -> Iterator[Figure]:
    assert "avx2 kernels" in in_int8("demo").running_on
    return _against_peer("Ouro shape, both limited to AVX2", grown("Ouro-1.4B", work), work)


def unlooped(work: Path) -> Iterator[Figure]:
    return _against_peer("SmolLM2-135M-Instruct, real weights", open_source(SMOLLM).folder, work, NEW_TOKENS)


def _settling(settles: np.ndarray, position: int, loop: int) -> tuple[int, None]:
    """A draft misses until the loop at which its position settles, and is right from then on."""
    return (99 if loop < settles[position] else 0), None


def deep(_work: Path, rounds: int = len(PROMPTS)) -> Iterator[Figure]:
    llm = in_int8(grow_huginn.grown_huginn(**grow_huginn.RELEASED))
    grow_huginn.check(llm)
    for seed, kind in enumerate(islice(cycle(PROMPTS), rounds)):
        prompt = prompt_ids(llm, kind)[-24:]
        what = "Huginn-0125 shape, 32 loops"
        result = run(cold(llm), prompt, seed)
        plain = plain_speed(llm, prompt[-4:], seed, 6)
        assert max(result.token_ids) < llm.tokenizer.size, "a spare word was sampled"
        yield figure(what, "our plain decoding", result, plain)
        settles = 0.53 / np.random.default_rng(seed).random(len(prompt) + NEW_TOKENS)
        script_drafts(cold(llm), prompt + result.token_ids, partial(_settling, settles))
        yield figure(f"{what}, loop r wrong on 0.53 / r", "our plain decoding", run(llm, prompt, seed), plain)


@contextmanager
def _rival() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def busy(work: Path) -> Iterator[Figure]:
    for name, model in (("Ouro shape", grown("Ouro-1.4B", work)), ("SmolLM2", SMOLLM), ("`demo`", "demo")):
        llm = in_int8(model)
        for seed, kind in enumerate(PROMPTS):
            prompt = prompt_ids(llm, kind)
            quiet = run(cold(llm), prompt, seed).tokens_per_second
            with _rival():
                result = run(cold(llm), prompt, seed)
            yield figure(f"{name}, one other busy process", "the quiet machine", result, quiet)


CASES = {case.__name__: case for case in (tuned, editing, deep, avx2, unlooped, busy)}


def _figures(name: str, work: Path) -> list[Figure]:
    return list(CASES[name](work))


def report(figures: list[Figure]) -> str:
    grouped: dict[tuple[str, str], list[Figure]] = {}
    for each in figures:
        grouped.setdefault((each.work, each.against), []).append(each)
    rows = []
    for (what, against), rounds in grouped.items():
        ours = median(each.speed for each in rounds)
        theirs = median(each.other_speed for each in rounds)
        passes = median(each.passes_per_token for each in rounds)
        ratio = with_spread(each.speed / each.other_speed for each in rounds)
        if against == LOOKUP:
            rows[-1][-1] = ratio
        else:
            rows.append([what, f"{ours:.1f}", f"{passes:.2f}", f"{against}, {theirs:.1f}", ratio, ""])
    return table(["Work", "Tokens/s", "Passes per token", "Against", "Ratio (range)", f"Against {LOOKUP}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and results")
    parser.add_argument("--avx2-peer", type=Path, help="a folder with llama.cpp's libraries, built for AVX2")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print(f"{processor()}, {usable_cores()} threads.\n")
    for name in args.cases:
        if name == "avx2" and not args.avx2_peer:
            print("The avx2 case needs --avx2-peer.\n")
            continue
        limits = {
            "NUMBA_CPU_NAME": "haswell",
            "NUMBA_CPU_FEATURES": "+avx2,+fma",
            "LLAMA_CPP_LIB_PATH": str(args.avx2_peer),
            "LOOPLM_CACHE": str(args.work / "avx2"),  # its weights are packed otherwise
        }
        with patch.dict(os.environ, limits if name == "avx2" else {}):
            figures = in_own_process(_figures, name, args.work)
        (args.work / f"case-{name}.json").write_text(json.dumps(figures))
        print(report(figures), flush=True)
