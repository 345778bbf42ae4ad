"""Watches what each matrix is given while the engine runs, and so at every loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from looplm.checkpoint.source import ModelSource
from looplm.engine import Tap
from looplm.engine.calibration_file import calibration_file, write_calibration
from looplm.llm import LLM
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.gguf_blocks import StackedMatrix
from looplm.ops.cpu.packing import PackedMatrix
from looplm.ops.cpu.recorder import Recorder, Value
from looplm.ops.cpu.rounding import BLOCK, moments_shape
from looplm.ops.cpu.tape import Tape
from looplm.solve.groups import UNFILTERED

_BATCH = 24


@dataclass(frozen=True)
class CalibrationReport:
    tokens: int
    texts: int
    rows: dict[str, int]  # that each matrix saw: a looped one sees each token once a loop
    file: str


class Watcher(CpuBackend):
    """Sums x x^T over the inputs of each of the model's matrices, a block of channels at a time."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.is_watching = False
        self.moments: dict[str, Tensor] = {}
        self.rows: dict[str, int] = {}

    def recorder(self, max_rows: int) -> Recorder:
        return _WatchedRecorder(Tape(self.pool, max_rows), self)

    def see(self, name: str, x: Tensor) -> None:
        if name not in self.moments:
            self.moments[name] = torch.zeros(moments_shape(x.shape[1]))
            self.rows[name] = 0
        blocks = F.pad(x, (0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)).transpose(0, 1)
        self.moments[name].baddbmm_(blocks.mT, blocks)
        self.rows[name] += len(x)


class _WatchedRecorder(Recorder):
    def __init__(self, tape: Tape, watcher: Watcher) -> None:
        super().__init__(tape)
        self._watcher = watcher
        self._inputs: list[tuple[str, Tensor]] = []

    def _watch(self, x: Value, weight: PackedMatrix | StackedMatrix) -> None:
        self._inputs.append((weight.name, torch.from_numpy(self.pin(x))))

    def linear(self, x: Value, weight: PackedMatrix | StackedMatrix) -> Value:
        self._watch(x, weight)
        return super().linear(x, weight)

    def experts(self, x: Value, scores: Value, gate_up: PackedMatrix, *rest: Any, **named: Any) -> Value:
        """An expert's hidden channels are its own, and it sees too few rows to calibrate them on."""
        self._watch(x, gate_up)
        return super().experts(x, scores, gate_up, *rest, **named)

    def run(self, rows: int) -> None:
        super().run(rows)
        for name, x in self._inputs if self._watcher.is_watching else ():
            self._watcher.see(name, x[:rows])


def open_watched(source: ModelSource, threads: int, **loading: Any) -> LLM:
    """Without guesses, whose inputs would count, and which depend on the clock."""
    loading["device"] = Watcher(threads)
    return LLM(source.folder, speculate=False, prefix_cache=False, store_quantized=False, **loading)


def calibrate(
    source: ModelSource, rows: Sequence[list[int]], generate: bool, tokens: int, threads: int, **loading: Any
) -> CalibrationReport:
    """On about `tokens` that the model writes after the prompts `rows`, or without `generate` on the rows."""
    with open_watched(source, threads, **loading) as llm:
        return calibrate_with(llm, source, rows, generate, tokens, Tap())


def calibrate_with(
    llm: LLM, source: ModelSource, rows: Sequence[list[int]], generate: bool, tokens: int, tap: Tap
) -> CalibrationReport:
    """`llm` is from `open_watched`. `tap` sees the same text, so that one run can serve both."""
    watcher = llm.engine.backend
    assert isinstance(watcher, Watcher)
    if generate:
        each: dict[str, Any] = UNFILTERED | {
            "temperature": 1,
            "max_tokens": -(-tokens // _BATCH),
            "cap_tokens": True,
            "seed": 0,
        }
        prompts = enumerate(islice(cycle(rows), _BATCH))
        transcripts = [llm.prepare(ids, sample=index, ignore_eos=True, **each) for index, ids in prompts]
    else:
        texts = _first(rows, tokens, llm.spec.context)
        transcripts = [llm.prepare(ids, max_tokens=0, prompt_logprobs=0, seed=0) for ids in texts]
    if llm.spec.halting.predicts_at_every_loop:  # then exits and drafts give the head each loop's state
        tap.logit_loops = range(1, llm.spec.loops + 1)
    for transcript in transcripts:
        transcript.sequence.tap = tap
    watcher.is_watching = True
    results = llm.complete(transcripts)
    watcher.is_watching = False
    tap.logit_loops = ()
    path = calibration_file(source.folder, source.fingerprint)
    write_calibration(path, watcher.moments)
    seen = sum(result.prompt_tokens + len(result.token_ids) - 1 for result in results)
    return CalibrationReport(seen, len(transcripts), watcher.rows, str(path))


def _first(rows: Sequence[list[int]], tokens: int, longest: int) -> list[list[int]]:
    taken = []
    for row in rows:
        if tokens > 0:
            taken.append(row[: min(tokens + 1, longest)])
            tokens -= len(taken[-1]) - 1
    return taken
