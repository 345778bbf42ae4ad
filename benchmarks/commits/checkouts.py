"""Runs a module of the benchmarks on any commit's looplm, in a process of its own."""

import json
import os
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Checkout(NamedTuple):
    source: Path
    cache: Path  # its own, since a release deletes the quantised copies that it finds stale

    def environment(self, threads: int) -> dict[str, str]:
        own = {"PYTHONPATH": self.source, "LOOPLM_CACHE": self.cache, "OMP_NUM_THREADS": threads}
        return os.environ | {name: str(value) for name, value in own.items()}

    def run(self, module: str, job: dict, threads: int) -> dict:
        """The module takes `job` as JSON in its one argument, and ends by printing a line of JSON."""
        command = [sys.executable, "-m", module, json.dumps(job)]
        done = subprocess.run(command, cwd=ROOT, env=self.environment(threads), capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{module} ended with status {done.returncode} on {self.source}:\n{done.stderr}")
        return json.loads(done.stdout.splitlines()[-1])


def this_checkout(work: Path) -> Checkout:
    return Checkout(ROOT / "src", work.resolve() / "cache")


def checkout_of(commit: str, work: Path) -> Checkout:
    """It stays between runs, and so do the kernels that it compiles."""
    full = subprocess.check_output(["git", "rev-parse", "--verify", commit], cwd=ROOT, text=True).strip()
    folder = work.resolve() / f"commit-{full}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", full, "src"], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder)
    return Checkout(folder / "src", folder / "cache")
