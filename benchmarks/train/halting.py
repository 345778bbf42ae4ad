"""A training step of MoR at a mean depth of half its loops, against the same model at all its loops.

    python -m benchmarks halting [--compile]

Each side takes whole updates on the same random tokens, in turns. The time is the process's CPU time, which other work
on the machine changes little. The rate is zero, so that the router keeps its depths.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

from benchmarks.turns import processor, rotated, table, with_spread
from looplm import Model, build
from looplm.data import Batch
from looplm.plan import parameters
from looplm.train.allocator import keeping_freed_memory
from looplm.train.compiling import compile_blocks
from looplm.train.learner import Learner
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.unroll import Unrolling

CONTEXT = 256
MICRO_BATCH = 8
ALL_LOOPS = "all loops"


def half_depth_router(model: Model, ids: torch.Tensor) -> None:
    """Fits the router to send these tokens evenly to each depth but the last, of which the mean is half the loops."""
    with torch.no_grad():
        inputs = model(ids, 1, keep_states=True).states[0]["start"].flatten(0, 1)
    router = model.stages[1].halting.router
    optimizer = torch.optim.Adam([router], 0.01)
    for _ in range(100):
        scores = inputs @ router[:-1].T
        shares = (8 * scores / scores.std()).softmax(-1).mean(0)
        optimizer.zero_grad()
        shares.square().sum().backward()
        optimizer.step()
    router.data[-1] = router.data[:-1].mean(0)  # which is never the largest score


def stepper(model: Model, ids: torch.Tensor, args: argparse.Namespace, skip: bool) -> Callable[[], float]:
    """Each call is one update, and gives the mean depth."""
    if args.compile:
        compile_blocks(model, args.loops)
    learner = Learner(model, dtype=getattr(torch, args.dtype))
    objective = NextToken(own_method(model.spec), Unrolling(args.loops, compiled=args.compile, skip=skip))
    batches = [(0, Batch(part[:, :-1], part[:, 1:], None, None)) for part in ids.split(MICRO_BATCH)]

    def step() -> float:
        shares = learner.step(objective, batches, lr=0).get("exit_shares")
        return sum(depth * share for depth, share in enumerate(shares, 1)) if shares else args.loops

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4)
    parser.add_argument("--loops", type=int, default=4)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    design = {"size": args.size, "loops": args.loops, "trained_loops": (1, args.loops)}
    routed = build("mor-token", **design)
    ids = torch.randint(routed.spec.vocab_size, (args.batch, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    half_depth_router(routed, ids[:, :-1])
    sides = {
        ALL_LOOPS: stepper(build("mor-token", halting="fixed", **design), ids, args, skip=False),
        "token choice, masked": stepper(routed, ids, args, skip=False),
        "token choice, skipped": stepper(routed, ids, args, skip=True),
        "expert choice, skipped": stepper(build("mor-expert", **design), ids, args, skip=True),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    with keeping_freed_memory():
        depths = {name: step() for name, step in sides.items()}  # which also compiles
        for round_number in range(args.rounds):
            for name in rotated(list(sides), round_number):
                began = time.process_time()
                sides[name]()
                seconds[name].append(time.process_time() - began)

    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    mode = "compiled" if args.compile else "eager"
    print(f"{parameters(routed.spec).total:,} parameters, {args.batch * CONTEXT} tokens a step, {args.dtype}, {mode}\n")
    rows = []
    for name, own in seconds.items():
        ratios = (full / each for full, each in zip(seconds[ALL_LOOPS], own, strict=True))
        rows.append([name, f"{depths[name]:.2f}", f"{median(own):.2f}", with_spread(ratios)])
    print(table(["Step", "Mean depth", "CPU seconds", "Against all loops"], rows))
