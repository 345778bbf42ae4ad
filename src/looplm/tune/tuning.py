"""`tune`: the steps in order."""

import gc
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from looplm.checkpoint.model import checked_dtype
from looplm.checkpoint.opening import open_source
from looplm.data import Sources
from looplm.engine.stored import remember_folder
from looplm.evaluate.generated import FEWEST_TOKENS
from looplm.evaluate.measurement import check_count
from looplm.llm import LLM
from looplm.ops.cpu.backend import CpuBackend
from looplm.tune.calibration import CalibrationReport, calibrate
from looplm.tune.costs import Comparison, Cost
from looplm.tune.drafter import DrafterReport, fit_drafter
from looplm.tune.options import MAX_OPTIONS, Option, check, usual_options
from looplm.tune.texts import given_texts, own_texts
from looplm.util.errors import LooplmError

CALIBRATION_TOKENS = 4096  # many times a block's size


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
    tokens: int = 8192,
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
    """
    if not isinstance(model, str | os.PathLike):
        raise LooplmError("tuning is stored for a checkpoint, so save the model first, and give its folder")
    check_count("tokens", tokens, 256, 1 << 16)
    check_count("generated_tokens", generated_tokens, FEWEST_TOKENS, 1024)
    if quantize not in (None, "int8", "int4"):
        raise LooplmError(f"the baseline's quantize must be int8 or int4, not {quantize!r:.40}")
    source = open_source(model)
    spec = source.spec
    precision = quantize or str(checked_dtype(dtype, source.dtype)).removeprefix("torch.")
    options = [each for each in usual_options(spec) if each != {"quantize": quantize}] if options is None else options
    if not isinstance(options, list | tuple) or len(options) > MAX_OPTIONS:
        raise LooplmError(f"options must be a list of at most {MAX_OPTIONS} dicts, not {options!r:.60}")
    for option in options:
        check(option, source)
    if generated_tokens >= spec.context:
        raise LooplmError(f"generated_tokens is {generated_tokens}, and {model} has a context of {spec.context}")
    if data is None:
        texts = own_texts(spec, source.tokenizer, generated_tokens)
    else:
        texts = given_texts(spec, data, source.companions, tokens, generated_tokens)

    loading: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "device": device, "threads": threads}
    llm = LLM(source.folder, **loading)
    remember_folder(source.folder)
    progress("fitting the drafter")
    drafter = fit_drafter(llm, texts.rows, generate=data is None, tokens=tokens)
    running_on = llm.running_on
    backend = llm.engine.backend
    calibration = None
    loading["device"] = backend.device  # "auto" would time some options on another
    del llm
    gc.collect()
    if isinstance(backend, CpuBackend):
        progress("calibrating")
        watched = loading | {"threads": backend.pool.threads}
        calibration = calibrate(source, texts.rows, data is None, min(tokens, CALIBRATION_TOKENS), **watched)
    stored = str(model), precision, running_on, drafter, calibration
    if not options:
        return Tuning(*stored, None, [], 0)
    progress(f"measuring {precision}")
    comparison = Comparison(str(source.folder), loading, texts, generated_tokens)
    return Tuning(*stored, comparison.baseline, comparison.measure(options, progress), comparison.scored_tokens)
