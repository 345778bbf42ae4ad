"""Reads an exit gate as Ouro's released code does: every token runs every loop, and the gate picks one to read.

`looplm eval --exit-threshold` skips the loops of a token that has left. The difference is what skipping costs.
"""

import argparse
import sys
from collections.abc import Iterator
from statistics import fmean

import numpy as np
import torch

from looplm import LooplmError, load
from looplm.data import NO_LOSS
from looplm.evaluate import Loss, Setting


@torch.inference_mode()
def without_skipping(benchmark: Loss, folder: str, thresholds: list[float]) -> Iterator[tuple[float, float]]:
    """The loss and the mean depth at each threshold."""
    model = load(folder, device="cpu")
    depths = [Setting(folder, "float32", loops=loops, device="cpu") for loops in range(1, model.spec.loops + 1)]
    losses = np.stack([each.values for each in benchmark.measure_exact(depths, 0)], 1)  # [token, loop]
    shares = []
    for run in benchmark.data(depths[0]).runs:
        ids = torch.tensor(run.tokens[None, :-1].astype(np.int64))
        shares.append(model(ids, exit_threshold=1).exit_weights[0].numpy()[run.targets != NO_LOSS])
    mass = np.concatenate(shares).cumsum(1)[:, :-1]
    for threshold in thresholds:
        exits = (mass < threshold).sum(1)
        yield float(losses[np.arange(len(losses)), exits].mean()), float(exits.mean() + 1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m evidence.no_skipping", description=__doc__)
    parser.add_argument("runs", nargs="+", help="the figures are the mean over these")
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--thresholds", type=float, nargs="+", default=[0.1, 0.2, 0.3, 0.4, 0.6])
    given = parser.parse_args()
    try:
        benchmark = Loss(given.data, limit=given.limit)
        by_run = [list(without_skipping(benchmark, run, given.thresholds)) for run in given.runs]
    except LooplmError as error:
        sys.exit(f"error: {error}")
    for threshold, *figures in zip(given.thresholds, *by_run, strict=True):
        losses, depths = zip(*figures, strict=True)
        print(f"threshold {threshold}: loss {fmean(losses):.3f}, mean depth {fmean(depths):.2f}")


if __name__ == "__main__":
    main()
