"""`tune`: the steps in order."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import torch

from looplm.checkpoint.model import precision_name
from looplm.checkpoint.opening import open_source
from looplm.checkpoint.source import ModelSource
from looplm.data import Sources
from looplm.engine import Tap
from looplm.engine.stored import remember_folder
from looplm.evaluate.generated import FEWEST_TOKENS
from looplm.llm import LLM
from looplm.llm.llm import checked_threads
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.devices import named_device
from looplm.tune.calibration import CalibrationReport, calibrate_with, open_watched
from looplm.tune.costs import Comparison, Cost
from looplm.tune.drafter import DrafterReport, fit_drafter, new_fitter, split_rows
from looplm.tune.options import MAX_OPTIONS, Option, check, usual_options
from looplm.tune.texts import HELD_OUT, Texts, texts_for
from looplm.tune.timing import prefill_speed
from looplm.util.errors import LooplmError, check_count

FITTING_TOKENS = 8192
CALIBRATION_TOKENS = 4096  # many times a block's size
_FEWEST_TOKENS = 1024  # that a lack of time leaves
_FITTING_SHARE = 0.35  # of the time
_PROBE_TOKENS = 64
_PROBE_SECONDS = 2


@dataclass(frozen=True)
class Tuning:
    model: str
    precision: str  # of the baseline
    running_on: str
    drafter: DrafterReport
    calibration: CalibrationReport | None  # None on a GPU
    baseline: Cost | None  # None where no option was measured
    costs: list[Cost]
    scored_tokens: int  # of given text, at each loop


def tune(
    model: str | os.PathLike[str],
    data: Sources | None = None,
    *,
    options: Sequence[Option] | None = None,
    tokens: int | None = None,
    minutes: float = 5,
    generated_tokens: int = FEWEST_TOKENS,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    device: str | torch.device = "auto",
    threads: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Tuning:
    """Store a drafter and a calibration, from about `tokens` of `data` or of the model's own, then measure `options`.

    Those are by default all that suit the design. They are compared with the model in `dtype`, or where that is too
    large, as `quantize` holds it. Neither file changes any output, unless a calibrated `quantize` is asked for later.

    Where `tokens` or `options` is left out, the model's speed limits it, so that all ends in about `minutes`.
    """
    if not isinstance(minutes, int | float) or not minutes > 0:
        raise LooplmError(f"minutes must be above 0, not {minutes!r:.40}")
    deadline = monotonic() + 60 * minutes if options is None else math.inf
    if not isinstance(model, str | os.PathLike):
        raise LooplmError("tuning is stored for a checkpoint, so save the model first, and give its folder")
    check_count("tokens", tokens, 256, 1 << 16)
    check_count("generated_tokens", generated_tokens, FEWEST_TOKENS, 1024)
    if quantize not in (None, "int8", "int4"):
        raise LooplmError(f"the baseline's quantize must be int8 or int4, not {quantize!r:.40}")
    source = open_source(model)
    spec = source.spec
    precision = quantize or precision_name(dtype, source)
    options = [each for each in usual_options(spec) if each != {"quantize": quantize}] if options is None else options
    if not isinstance(options, list | tuple) or len(options) > MAX_OPTIONS:
        raise LooplmError(f"options must be a list of at most {MAX_OPTIONS} dicts, not {options!r:.60}")
    for option in options:
        check(option, source)
    if generated_tokens >= spec.context:
        raise LooplmError(f"generated_tokens is {generated_tokens}, and {model} has a context of {spec.context}")
    texts = texts_for(source, data, tokens or FITTING_TOKENS, generated_tokens)

    loading: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "device": device, "threads": threads}
    with _open_for_fitting(source, loading) as llm:
        remember_folder(source.folder)
        fitting_tokens = tokens or _affordable_tokens(llm, texts.rows[0], _FITTING_SHARE * 60 * minutes)
        calibration, drafter = _calibrate_and_fit(llm, source, texts, fitting_tokens, progress)
        loading["device"] = llm.engine.backend.device  # "auto" would time some options on another
    stored = str(model), precision, llm.running_on, drafter, calibration
    if not options:
        return Tuning(*stored, None, [], 0)
    progress(f"measuring {precision}")
    is_pressed = tokens is None and fitting_tokens < FITTING_TOKENS and deadline < math.inf
    text_count = HELD_OUT // 2 if is_pressed else HELD_OUT
    comparison = Comparison(str(source.folder), loading, texts, text_count, generated_tokens)
    costs = comparison.measure(options, deadline, progress)
    return Tuning(*stored, comparison.baseline, costs, comparison.scored_tokens)


def _open_for_fitting(source: ModelSource, loading: dict[str, Any]) -> LLM:
    """On a CPU it is watched, for the calibration."""
    if named_device(str(loading["device"])).type != "cpu":
        llm = LLM(source.folder, speculate=False, prefix_cache=False, **loading)
        if not isinstance(llm.engine.backend, CpuBackend):
            return llm
        llm.close()
    threads = checked_threads(loading["threads"])
    return open_watched(source, threads, dtype=loading["dtype"], quantize=loading["quantize"])


def _calibrate_and_fit(
    llm: LLM, source: ModelSource, texts: Texts, tokens: int, progress: Callable[[str], None]
) -> tuple[CalibrationReport | None, DrafterReport]:
    """Running the text is most of the time, so the calibration's is the drafter's too."""
    generate = texts.answers is None
    rows = texts.rows
    fitter = new_fitter(llm, tokens)
    calibration = None
    if isinstance(llm.engine.backend, CpuBackend):
        count = min(tokens, CALIBRATION_TOKENS)
        progress(f"calibrating on {count:,} tokens")
        calibration = calibrate_with(llm, source, split_rows(rows)[0] or rows, generate, count, fitter or Tap())
        if not generate:
            rows = rows[calibration.texts :]
    if fitter:
        progress(f"fitting the drafter on {tokens:,} tokens")
    return calibration, fit_drafter(llm, rows, generate=generate, tokens=tokens, fitter=fitter)


def _affordable_tokens(llm: LLM, text: list[int], seconds: float) -> int:
    """In coarse steps, so that one machine mostly gets the same. A full batch decodes about as fast as it prefills."""
    speed = prefill_speed(llm, text, min(_PROBE_TOKENS, llm.spec.context - 1), {"seed": 0}, _PROBE_SECONDS)
    affordable = int(min(FITTING_TOKENS, speed * seconds))
    return max(_FEWEST_TOKENS, affordable - affordable % _FEWEST_TOKENS)
