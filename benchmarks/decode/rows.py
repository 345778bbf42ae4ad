"""What more rows cost the linear kernel, on each instruction set that this processor can run."""

import argparse
import os
import subprocess
import sys
from time import perf_counter

import torch

from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.memory import allocate
from looplm.ops.cpu.target import MACHINE

OLDER_FEATURES = ("+avx2,+fma,+avxvnni", "+avx2,+fma")
ROWS = (1, 2, 4, 6, 8, 48)
WIDTH = 2048
MATRICES = 96  # far more bytes than any cache holds


def measure() -> None:
    backend = CpuBackend(1)
    for bits in (8, 4):
        ops = backend.recorder(max(ROWS))
        first = backend.packed(torch.randn(WIDTH, WIDTH), bits)
        x = ops.new(WIDTH)
        ops.pin(x)[:] = torch.randn(max(ROWS), WIDTH).numpy()
        for data in allocate(MATRICES * first.size).reshape(MATRICES, -1):
            matrix = backend.matrix(first.shape, bits)
            data[:] = first.data
            matrix.data = data
            ops.linear(x, matrix)
        ops.seal()
        best = dict.fromkeys(ROWS, float("inf"))
        for rows in ROWS * 3:
            start = perf_counter()
            ops.run(rows)
            best[rows] = min(best[rows], perf_counter() - start)
        rates = ", ".join(f"{rows}: {MATRICES * WIDTH**2 / seconds / 1e9:.1f}" for rows, seconds in best.items())
        print(f"{backend.kernels}, int{bits}, billions of weights a second by rows: {rates}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    measure()
    if "NUMBA_CPU_FEATURES" in os.environ:
        return
    for features in OLDER_FEATURES:
        if set(features.split(",")) <= set(MACHINE[2].split(",")):
            limit = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
            subprocess.run([sys.executable, "-m", "benchmarks", "rows"], env=os.environ | limit, check=True)
