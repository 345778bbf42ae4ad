"""What a later process gains from the disk: a stored prompt, mapped weights, and the time to quantise them.

`prompt` is an int8 model's first token after a long prompt, in a new process, with the prompt stored and without.
`start` and `quantise` take a Llama of `--size` and `--blocks`, which the peers can read. All weights are random. The
files are in the system's file cache, as they are soon after their last use.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.turns import in_own_process, processor, rotated, table, with_spread
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_logits import quantize_file
lazy from benchmarks.standins.grow import FIXTURES
lazy from benchmarks.standins.random_models import random_model, save_random_model
lazy from looplm import LLM
lazy from looplm.checkpoint.opening import open_source
lazy from looplm.checkpoint.translation import read_spec
lazy from looplm.export import export
lazy from looplm.spec import design

type Side = Callable[[], float]  # gives seconds
type Comparison = tuple[str, Side, str, Side]  # the work, ours, the peer's name, and the peer

FIRST_TOKEN = {
    "looplm": "from looplm import LLM; run = lambda: LLM({0!r}, device='cpu').generate([[5]], max_tokens=1)",
    "transformers": "import torch; from transformers import AutoModelForCausalLM as Auto; torch.set_grad_enabled(False)"
    "; run = lambda: Auto.from_pretrained({0!r}, dtype=torch.bfloat16)(torch.tensor([[5]]))",
}
AGAIN = "; from timeit import repeat; print(min(repeat(run, 'gc.collect()', number=1, repeat=3, globals=vars())))"


def save_llama(folder: Path, size: int, blocks: int, vocab: int) -> None:
    model = random_model(design("vanilla", size=size, shape={"core": blocks}, vocab_size=vocab))
    model.companions = open_source("demo").companions
    export(model, "hf", folder)


def python(*arguments: object, stdin: str = "") -> tuple[float, str]:
    """A new interpreter's seconds, from its start to its exit, and its output."""
    began = perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return perf_counter() - began, done.stdout


def prompt(args: argparse.Namespace, work: Path) -> Iterator[Comparison]:
    model = args.model or work / "ouro"
    if not args.model:
        in_own_process(save_random_model, read_spec(FIXTURES / "released-configs/Ouro-1.4B"), model)
    ids = " ".join(map(str, Random(0).choices(range(256), k=args.tokens)))
    command = ["-m", "looplm", "generate", model, "-", "--ids", "--json", "--quantize", "int8", "--device", "cpu"]
    command += ["--max-tokens", 1, "--temperature", 0, "--logprobs", 2]
    stored = ["--prefix-store", work / "prefixes"]
    python(*command, stdin="5")  # compiles and quantises
    seconds, output = python(*command, *stored, stdin=ids)
    print(f"reading the prompt and storing it: {seconds:.1f} s", file=sys.stderr)

    def first_token(*options: object) -> float:
        seconds, again = python(*command, *options, stdin=ids)
        result = json.loads(again)
        assert result["logprobs"] == json.loads(output)["logprobs"], "the store changed the result"
        assert (result["stats"]["cached_tokens"] > 0) == bool(options)
        return seconds

    yield f"First token after {args.tokens:,} stored", lambda: first_token(*stored), "reading them again", first_token


def llama(args: argparse.Namespace, work: Path) -> Path:
    if not (work / "llama").exists():
        in_own_process(save_llama, work / "llama", args.size, args.blocks, args.vocab)
    return work / "llama"


def start(args: argparse.Namespace, work: Path) -> Iterator[Comparison]:
    ours, peer = (code.format(str(llama(args, work))) + "; run()" for code in FIRST_TOKEN.values())
    for code in (ours, peer):  # the first start
        python("-c", code)

    def whole(code: str) -> Side:
        return lambda: python("-c", code)[0]

    def imported(code: str) -> Side:
        return lambda: float(python("-c", f"import gc; {code}{AGAIN}")[1])

    yield "A second start in bfloat16, to the first token", whole(ours), "transformers", whole(peer)
    yield "The same, with everything imported", imported(ours), "transformers", imported(peer)


def looplm_quantises(model: Path) -> float:
    """Until the `LLM` is ready, with its copy written."""
    for _ in range(2):  # the first loads the kernels
        shutil.rmtree(cache_root(), ignore_errors=True)
        began = perf_counter()
        with LLM(model, quantize="int8", device="cpu"):
            seconds = perf_counter() - began
    return seconds


def peer_quantises(file: Path) -> float:
    for _ in range(2):
        began = perf_counter()
        out = quantize_file(file, "Q8_0", file.with_name("quantised.gguf"))
        seconds = perf_counter() - began
        out.unlink()
    return seconds


def save_gguf(model: Path, file: Path) -> None:
    export(model, "gguf", file)


def quantise(args: argparse.Namespace, work: Path) -> Iterator[Comparison]:
    model = llama(args, work)
    file = work / "llama.gguf"
    in_own_process(save_gguf, model, file)
    yield (
        "Quantising to int8",
        lambda: in_own_process(looplm_quantises, model),
        "llama.cpp, Q8_0",
        lambda: in_own_process(peer_quantises, file),
    )


PARTS = {part.__name__: part for part in (prompt, start, quantise)}


def compared(comparison: Comparison, rounds: int) -> list[str]:
    name, ours, peer_name, peer = comparison
    times = [{side: side() for side in rotated([ours, peer], number)} for number in range(rounds)]
    own_seconds, peer_seconds = (f"{median(each[side] for each in times):.2f}" for side in (ours, peer))
    return [name, own_seconds, peer_name, peer_seconds, with_spread(each[peer] / each[ours] for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", help="for prompt; by default Ouro-1.4B's shape")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--size", type=int, default=32, help="the Llama's width over 64")
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--vocab", type=int, default=49152)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="takes up to 25 GB meanwhile")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    print(f"In seconds, on {args.threads} threads of {processor()}\n")
    print(table(["Work", "looplm", "Against", "Its time", "Ratio"], []), end="")
    with TemporaryDirectory(dir=args.work) as work:
        os.environ.update(LOOPLM_CACHE=str(Path(work, "cache")), OMP_NUM_THREADS=str(args.threads))
        for part in args.only:
            for comparison in PARTS[part](args, Path(work)):
                print("| " + " | ".join(compared(comparison, args.rounds)) + " |", flush=True)
