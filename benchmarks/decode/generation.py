"""Decoding and prefill in looplm, llama.cpp and eager PyTorch, in turns. Run it again to resume or to print."""

import argparse
import gc
import json
import sys
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks.decode.generation_report import plot, report
from benchmarks.decode.traffic import bandwidth, bytes_per_token
from benchmarks.peers.eager import MODEL_TYPES, Eager
from benchmarks.peers.timing import NEW_TOKENS, STEADY_TOKENS
from benchmarks.prompts import PROMPTS, prompt_ids
from benchmarks.standins.grow import SOURCES, grown
from benchmarks.standins.spoil import Drafts
from benchmarks.turns import in_own_process, peak_memory, processor
from looplm import LLM
from looplm.checkpoint.opening import open_source
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_cases import LlamaCppCases  # its threads stay out of our turns

PRECISIONS = {  # name -> bits, looplm's settings, llama.cpp's formats
    "int8": (8, {"quantize": "int8"}, ["Q8_0"]),
    "int4": (4, {"quantize": "int4"}, ["Q4_0"]),
    "bf16": (16, {"dtype": "bfloat16"}, ["BF16", "F16"]),
}
PREFILL_TOKENS = 256
EAGER_TOKENS = 8
TRIAL_TOKENS = 16
SPOILED_RATES = (0.75, 0.6, 0.4, 0.2)


def looplm_turn(folder: Path, precision: str, threads: int, kind: str, seed: int) -> dict:
    bits, settings, _ = PRECISIONS[precision]
    sampled = {"max_tokens": NEW_TOKENS, "temperature": 0.7, "top_k": 0, "top_p": 1, "seed": seed, "ignore_eos": True}

    def fresh(speculate: bool = True) -> LLM:
        """Each figure starts from a cold cache, and from speculation that has measured nothing yet."""
        gc.collect()
        return LLM(folder, device="cpu", threads=threads, speculate=speculate, **settings)

    llm = fresh()
    prompt = prompt_ids(llm, kind)
    spec = llm.spec
    (text,) = llm.generate([prompt], **sampled)
    figures = {"prompt": prompt, "answers": [], "decode": text.tokens_per_second, "passes": text.passes_per_token}
    stream = llm.stream(list(islice(cycle(text.token_ids), PREFILL_TOKENS)), **sampled | {"max_tokens": 2})
    in_use = llm.weight_bytes + max(llm.engine.statistics().cache_bytes for _ in stream)
    figures |= {"prefill": PREFILL_TOKENS / stream.result.stats.prefill_seconds}
    figures |= {"in use": in_use, "peak": peak_memory()}
    del llm, stream

    def speed(llm: LLM, tokens: int = NEW_TOKENS) -> float:
        (result,) = llm.generate([prompt], **sampled | {"max_tokens": tokens})
        assert result.token_ids == text.token_ids[:tokens], "speculation changed the tokens"
        return result.tokens_per_second

    figures["plain"] = speed(fresh(speculate=False), STEADY_TOKENS)
    limit = bandwidth(threads) / bytes_per_token(spec, bits, len(prompt) + STEADY_TOKENS / 2, spec.loops)
    figures["share"] = figures["plain"] / limit
    if precision != "int8":
        return figures

    (greedy,) = fresh().generate([prompt], **sampled | {"temperature": 0})
    figures |= {"greedy": greedy.tokens_per_second, "answers": [text.token_ids, greedy.token_ids]}
    figures |= {"agreement": [], "spoiled": {}}
    if not fresh().engine.scheduler.speculator:
        return figures
    drafts = Drafts(fresh(), prompt, sampled)
    figures["agreement"] = drafts.agreements()
    llm = fresh()
    llm.engine.scheduler.speculator.ngrams.is_on = False
    figures["no n-grams"] = speed(llm)
    del llm
    for rate in SPOILED_RATES:
        if rate < min(figures["agreement"], default=0):
            llm = fresh()
            strengths = drafts.strengths(rate)
            drafts.spoil(llm, strengths)
            figures["spoiled"][str(rate)] = {"decode": speed(llm), "agreement": drafts.agreements(strengths)}
            del llm
    return figures


def peer_turn(
    folder: Path, form: str, threads: int, work: Path, prompt: list[int], answers: list, steps: int, prefill: bool
) -> dict:
    """Its n-gram lookup is timed on each of our `answers`."""
    peer = LlamaCppCases(folder, form, threads, work)
    speeds = peer.speeds(prompt, answers, steps)
    figures = {"format": form} | dict(zip(("decode", "lookup", "greedy lookup"), speeds, strict=False))
    if prefill:
        figures["prefill"] = PREFILL_TOKENS / peer.run(list(islice(cycle(prompt), PREFILL_TOKENS)), 1).prefill_seconds
    return figures


def eager_turn(folder: Path, threads: int, prompt: list[int]) -> float | None:
    if json.loads((folder / "config.json").read_text())["model_type"] not in MODEL_TYPES:
        return None
    torch.set_num_threads(threads)
    return (EAGER_TOKENS - 1) / Eager(folder, torch.bfloat16).run(prompt, EAGER_TOKENS).decode_seconds


def warm_up(folder: Path, precision: str) -> None:
    """Compile the kernels and cache the quantised copy."""
    LLM(folder, device="cpu", **PRECISIONS[precision][1])


def prepare(folder: Path, threads: int, work: Path) -> dict:
    formats = {}
    for precision, (_, _, forms) in PRECISIONS.items():
        in_own_process(warm_up, folder, precision)
        trials = [
            in_own_process(peer_turn, folder, form, threads, work, [1], [], TRIAL_TOKENS, False) for form in forms
        ]
        formats[precision] = max(trials, key=lambda trial: trial["decode"])["format"]
    return {"processor": processor(), "threads": threads, "formats": formats, "rounds": []}


def one_round(folder: Path, run: dict, work: Path) -> dict:
    index = len(run["rounds"])
    threads = run["threads"]
    kind = list(PROMPTS)[index % len(PROMPTS)]
    found = {}
    for precision, peer_format in run["formats"].items():
        print(f"round {index + 1}, {kind}, {precision}", file=sys.stderr)
        ours = in_own_process(looplm_turn, folder, precision, threads, kind, index)
        prompt = ours.pop("prompt")
        job = (prompt, ours.pop("answers"), STEADY_TOKENS, precision != "bf16")
        found[precision] = {"looplm": ours, "peer": in_own_process(peer_turn, folder, peer_format, threads, work, *job)}
    return found | {"eager": in_own_process(eager_turn, folder, threads, prompt)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SOURCES), help=f"checkpoints, or {' and '.join(SOURCES)}")
    parser.add_argument("--rounds", type=int, default=len(PROMPTS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for models and results")
    parser.add_argument("--restart", action="store_true", help="discard the rounds so far")
    args = parser.parse_args()
    for model in args.models:
        is_grown = model in SOURCES and not Path(model).exists()
        folder = in_own_process(grown, model, args.work) if is_grown else open_source(model).folder
        name = f"{model}-grown" if is_grown else Path(model).name
        saved = args.work / f"{name}.json"
        run = json.loads(saved.read_text()) if saved.exists() and not args.restart else {}
        if (run.get("processor"), run.get("threads")) != (processor(), args.threads):
            run = prepare(folder, args.threads, args.work)
        while len(run["rounds"]) < args.rounds:
            run["rounds"].append(one_round(folder, run, args.work))
            saved.write_text(json.dumps(run))
        print(report(model, run, is_grown))
        if plot(run, saved.with_suffix(".png")):
            print(f"Speed against agreement: {saved.with_suffix('.png')}\n")
