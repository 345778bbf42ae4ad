"""Seconds from typing `looplm generate demo` to the first token, before and after the kernels are compiled."""

import argparse
import os
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.turns import processor, with_spread


def first_token(kernels: str) -> float:
    command = [sys.executable, "-m", "looplm", "generate", "demo", "Once upon a time", "--seed", "0"]
    environment = os.environ | {"NUMBA_CACHE_DIR": kernels}
    began = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        assert process.stdout.read(1)
        seconds = perf_counter() - began
        process.stdout.read()
    return seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as kernels:
        first = first_token(kernels)
        later = [first_token(kernels) for _ in range(5)]
    print(f"{processor()}: {first:.1f} s the first time, then {with_spread(later, ' s')}")
