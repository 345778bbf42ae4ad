"""`looplm.train` against the usual way to train a looped model, with the same shape, loss, data and precision.

    python -m benchmarks training small|large|loss|memory --data PROSE

Every run has a process of its own, so that neither side inherits the other's allocator or peak memory.
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.turns import in_own_process, peak_memory
from looplm.data import open_data, train_tokenizer
from looplm.plan import parameters
from looplm.spec import ModelSpec, design
lazy from benchmarks.peers.training_baseline import LoopedLlama, adamw  # or it would count in our peak memory
lazy from looplm.train import train
lazy from looplm.train.step_timer import default_dtype

CONTEXT = 256
MICRO_BATCH = 8
WARMUP = 0.1
DECAY = 0.6
VALIDATION_ROWS = 32


@dataclass(frozen=True)
class Work:
    data: str
    size: int = 4
    blocks: int = 4
    vocab_size: int = 4096
    loops: int = 4
    batch: int = 16
    steps: int = 12
    dtype: str = "bfloat16"

    @property
    def design(self) -> dict[str, Any]:
        """Ouro with Llama's two norms a block, since the baseline's layers have no others."""
        shared = {name: getattr(self, name) for name in ("size", "vocab_size", "loops")}
        return shared | {"norms": "before", "shape": {"core": self.blocks}}

    @property
    def spec(self) -> ModelSpec:
        return design("ouro", **self.design)


class Measured(NamedTuple):
    step_seconds: list[float]
    validation_loss: float
    peak_bytes: float

    @property
    def steady(self) -> float:
        return median(self.step_seconds[1:])


def baseline(work: Work, lr: float = 1e-3, compiled: bool = True) -> Measured:
    corpus = open_data(work.data, train_tokenizer(work.data, work.vocab_size), CONTEXT)
    torch.manual_seed(0)
    model = LoopedLlama(work.spec)
    seconds = []
    optimizer = adamw(model)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def run(network: Any, split: Any, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        batch = split.rows(first, MICRO_BATCH)
        with torch.autocast("cpu", torch.bfloat16, enabled=work.dtype == "bfloat16"):
            return network(batch.ids, batch.targets)

    for step in range(work.steps):
        began = time.perf_counter()
        for group in optimizer.param_groups:
            group["lr"] = lr * min(1, (step + 1) / (WARMUP * work.steps), (work.steps - step) / (DECAY * work.steps))
        for first in range(step * work.batch, (step + 1) * work.batch, MICRO_BATCH):
            (run(forward, corpus.train, first)[0] * MICRO_BATCH / work.batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    with torch.no_grad():
        losses = [float(run(model, corpus.validation, first)[1]) for first in range(0, VALIDATION_ROWS, MICRO_BATCH)]
    return Measured(seconds, sum(losses) / len(losses), peak_memory())


def ours(work: Work, **settings: Any) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        fields = {"preset": "ouro"} | work.design
        if "carry" in settings:
            fields["carry"] = settings.pop("carry")
        lines = [f"{key} = {json.dumps(value, separators=(', ', ' = '))}\n" for key, value in fields.items()]
        recipe = Path(folder, "design.toml")
        recipe.write_text("".join(lines))
        shared = {name: getattr(work, name) for name in ("data", "batch", "dtype")}
        if "minutes" not in settings:
            shared["steps"] = work.steps
        train(recipe, Path(folder, "run"), sample=False, quiet=True, context=CONTEXT, **shared, **settings)
        log = [json.loads(line) for line in Path(folder, "run", "log.jsonl").read_text().splitlines()]
    return Measured([entry["seconds"] for entry in log], log[-1]["validation"]["loss"], peak_memory())


def speed(work: Work, turns: int, eager: bool) -> None:
    tokens = work.batch * CONTEXT
    print(f"{parameters(work.spec).total:,} parameters, {tokens} tokens a step, {work.dtype}")
    for _ in range(turns):
        for compiled in (True, False) if eager else (True,):
            theirs = in_own_process(baseline, work, compiled=compiled)
            run = in_own_process(ours, work, compile=compiled)
            way = "compiled" if compiled else "eager"
            for name, each in (("baseline", theirs), ("looplm", run)):
                print(f"{name}, {way}: {tokens / each.steady:.0f} tokens/s; first step {each.step_seconds[0]:.1f} s")
            print(f"{theirs.steady / run.steady:.2f}x the {way} baseline", flush=True)


def time_to_loss(work: Work, minutes: float, rates: list[float], shares: list[float]) -> None:
    """The compiled baseline trains for `minutes` at each rate. Our runs are whole ones, with the defaults and their own
    decay, at rising shares of that time until one is as good as its best. Both sides' times include compiling."""
    work = replace(work, steps=max(2, round(60 * minutes / in_own_process(baseline, work).steady)))
    print(f"the baseline takes {work.steps} steps in {minutes:g} minutes", flush=True)
    runs = []
    for lr in rates:
        run = in_own_process(baseline, work, lr)
        runs.append(run)
        print(f"baseline at {lr}: loss {run.validation_loss:.3f} in {sum(run.step_seconds):.0f} s", flush=True)
    best = min(runs, key=lambda run: run.validation_loss)
    if runs.index(best) in (0, len(runs) - 1):
        print("the best rate is at an end of --rates, so a better one may lie beyond")
    for share in shares:
        run = in_own_process(ours, work, minutes=share * minutes)
        seconds = sum(run.step_seconds)
        figures = f"loss {run.validation_loss:.3f} in {seconds:.0f} s, the first step {run.step_seconds[0]:.0f} s"
        print(f"looplm, {len(run.step_seconds)} steps: {figures}", flush=True)
        if run.validation_loss <= best.validation_loss:
            print(f"{sum(best.step_seconds) / seconds:.2f}x sooner")
            return
    print("no run reached the baseline's loss")


def memory(work: Work) -> None:
    theirs = in_own_process(baseline, work, compiled=False).peak_bytes
    print(f"baseline, eager: {theirs / 1e9:.2f} GB", flush=True)
    for settings in ({"compile": True}, {"compile": True, "recompute": True}):
        peak = in_own_process(ours, work, **settings).peak_bytes
        print(f"looplm, {settings}: {peak / 1e9:.2f} GB, {peak / theirs:.2f} of the baseline's", flush=True)
    for loops in (8, 32):
        peak = in_own_process(
            ours, replace(work, loops=loops), carry="input", backprop_loops=4, compile=False
        ).peak_bytes
        print(f"looplm, {loops} loops with gradients through 4: {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["small", "large", "loss", "memory"])
    parser.add_argument("--data", required=True, help="some megabytes of plain text")
    parser.add_argument("--dtype", default=default_dtype(), help="by default the faster one on this machine")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=20, help="of the baseline at each rate, for `loss`")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 2e-3, 4e-3])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.2, 0.25, 0.33, 0.4, 0.5, 1])
    args = parser.parse_args()
    work = Work(args.data, dtype=args.dtype)
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    if args.part == "small":
        speed(work, args.turns, eager=True)
    elif args.part == "large":
        speed(replace(work, size=12, blocks=12, vocab_size=8192, batch=32, steps=4), args.turns, eager=False)
    elif args.part == "loss":
        time_to_loss(work, args.minutes, sorted(args.rates), args.shares)
    else:
        memory(replace(work, vocab_size=49152, loops=8, batch=MICRO_BATCH, steps=2))
