"""What the parts of the breadth benchmark share: models and texts at two sizes, and ways to time a job."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.serve.client import Server, serving
from benchmarks.standins.random_models import random_model
from looplm.checkpoint.opening import open_source
from looplm.export import export
from looplm.plan import parameters
from looplm.spec import design

_PATIENCE = 0.3  # seconds; a shorter job is run again, and its best time counts


class Row(NamedTuple):
    feature: str
    sizes: str
    peer_name: str
    peer: Sequence[float]
    python: Sequence[float] = ()
    cli: Sequence[float] = ()
    http: Sequence[float] = ()


class Bench:
    def __init__(self, work: Path, text: str, python_only: bool) -> None:
        self.work = work
        self.text = text
        self._python_only = python_only
        self.out = work / "out"  # it is gone before each job, as is the cache

    @cached_property
    def models(self) -> list[Path]:
        """Two Llamas in bfloat16, as transformers stores them, with demo's tokenizer."""
        folders = []
        for size, blocks in ((6, 4), (12, 14)):
            model = random_model(design("vanilla", size=size, shape={"core": blocks}, vocab_size=4096, context=4096))
            model.companions = open_source("demo").companions
            folder = self.work / f"llama-{size}"
            export(model, "hf", folder)
            folders.append(folder)
        return folders

    @cached_property
    def model_sizes(self) -> str:
        counts = [parameters(open_source(model).spec).total for model in self.models]
        return " / ".join(f"{count / 1e6:.0f}M" for count in counts) + " weights"

    def file(self, name: str, text: str) -> Path:
        (self.work / name).write_text(text, encoding="utf-8")
        return self.work / name

    def time(self, job: Callable[[Any], object], inputs: Iterable[Any], warm: bool = True) -> list[float]:
        """For each input. With `warm` the first is also run beforehand, which pays for imports and compiling."""
        times: list[float] = []
        for each in inputs:
            if warm and not times:
                self._once(job, each)
            runs = [self._once(job, each)]
            while sum(runs) < _PATIENCE and len(runs) < 5:
                runs.append(self._once(job, each))
            times.append(min(runs))
        return times

    def _once(self, job: Callable[[Any], object], given: Any) -> float:
        for path in (self.out, self.work / "cache"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        began = perf_counter()
        job(given)
        return perf_counter() - began

    def python(self, arguments: Callable[[Any], list[object]], inputs: Iterable[Any]) -> list[float]:
        """A new interpreter, from its start to its exit."""

        def run(each: Any) -> None:
            done = subprocess.run([sys.executable, *map(str, arguments(each))], capture_output=True, text=True)
            assert not done.returncode, done.stderr

        return [] if self._python_only else self.time(run, inputs, warm=False)

    def command(self, arguments: Callable[[Any], list[object]], inputs: Iterable[Any]) -> list[float]:
        return self.python(lambda each: ["-m", "looplm", *arguments(each)], inputs)

    def server_start(self, models: Iterable[object]) -> list[float]:
        if self._python_only:
            return []
        times = []
        for model in models:
            began = perf_counter()
            with serving(model, log=subprocess.DEVNULL):
                times.append(perf_counter() - began)
        return times

    def requests(self, model: object, bodies: Iterable[dict]) -> list[float]:
        def post(server: Server, body: dict) -> None:
            status, answer = server.call("/v1/completions", body)
            assert status == 200, answer

        if self._python_only:
            return []
        with serving(model, "--no-prefix-cache", log=subprocess.DEVNULL) as server:
            return self.time(lambda body: post(server, body), bodies)
