"""`looplm eval`"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option
lazy from rich.console import Console

from looplm.cli.grids import answers_in_place
from looplm.cli.output import note
from looplm.cli.settings import AdaptiveContrastOption, DeviceOption, JsonOption
lazy from looplm.evaluate import Accuracy, GridAccuracy, Harness, Loss, grid, plotting, report, sweep
lazy from looplm.tasks import is_task

_Swept = list[str] | None
_TAKES = {
    "grids": ("limit",),
    "--data": ("limit", "context"),
    "a generated task": ("limit", "max_tokens", "temperature", "verifier", "budget"),
    "the harness": ("limit", "context", "max_tokens", "temperature", "fewshot", "chat", "include_path"),
}


def evaluate(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Folders, GGUF files, Hugging Face ids, or demo.")],
    data: Annotated[list[str] | None, Option(help="Report the loss on this file or folder. May be repeated.")] = None,
    task: Annotated[
        str | None, Option(help="Report the accuracy on a generated task, or on tasks of lm-evaluation-harness.")
    ] = None,
    loops: Annotated[_Swept, Option(help="The depths to sweep, such as 1-4 or 2,4,8.")] = None,
    exit_threshold: Annotated[_Swept, Option(help="The thresholds to sweep, such as 1,0.8,0.5.")] = None,
    contrast: Annotated[_Swept, Option(help="The contrasts with the first loop to sweep, such as 0,0.5,1.")] = None,
    adaptive_contrast: AdaptiveContrastOption = False,
    halting: Annotated[_Swept, Option(help="The exit rules to sweep: latent, entropy, kl, minp-kl, argmax.")] = None,
    kv: Annotated[_Swept, Option(help="The KV rules to sweep, such as per-loop,last-loop,modulo:2.")] = None,
    quantize: Annotated[_Swept, Option(help="Any of none,int8,int4,int8-calibrated,int4-calibrated.")] = None,
    cache_dtype: Annotated[_Swept, Option(help="The caches to sweep: any of none,int8,residual.")] = None,
    dtype: Annotated[_Swept, Option(help="By default float32 for --data, and the checkpoint's for --task.")] = None,
    strategy: Annotated[_Swept, Option(help="The ways of solve to sweep: any of none,vote,best,refine.")] = None,
    samples: Annotated[_Swept, Option(help="The numbers of samples to sweep, such as 1,4,16.")] = None,
    verifier: Annotated[str | None, Option(help="For best and refine: task (default), model or FILE.py:NAME.")] = None,
    budget: Annotated[int | None, Option(help="The most tokens that a strategy generates for a problem.")] = None,
    device: DeviceOption = "auto",
    initial_state: Annotated[str | None, Option(help="zeros, for a model that starts from a random state.")] = None,
    limit: Annotated[int | None, Option(help="The most problems, examples or windows of text.")] = None,
    context: Annotated[int | None, Option(help="Tokens in a window. By default as trained, or else 1024.")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest answer. By default the task's.")] = None,
    temperature: Annotated[float | None, Option(help="By default the task's, which is mostly greedy.")] = None,
    fewshot: Annotated[int | None, Option(help="Examples in a harness prompt. By default the task's.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put harness prompts in the chat template.")] = False,
    include_path: Annotated[str | None, Option(help="A folder of your own harness tasks.")] = None,
    generated_tokens: Annotated[
        int, Option(help="The length of the texts that lossy options are judged on: 64 or more, or 0 for none.")
    ] = 64,
    seed: Annotated[int, Option(help="Chooses problems, samples and initial states.")] = 0,
    plot: Annotated[Path | None, Option(help="Draw quality against time in this .png, .svg or .pdf file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure loss or accuracy. Lists of settings are swept in every combination.

    Text is read in windows that do not overlap, and each document starts a new one. Models in one table get the same
    passages, in the shortest of their contexts. Harness tasks use the harness's own few-shot examples at seed 0.

    Intervals are 95%: for a loss from the means of 20 stretches of the data, and for an accuracy Wilson's. Scoring
    reads each depth on the way to the deepest where the design allows; its seconds are what it would take alone.

    Lossy settings are judged on 8 texts that each writes at temperature 1. The time is then the median for a token. The
    exact model reads them as prompts, so KL includes the effect of a checkpoint's own shared-last rule. It is left out
    if the exact model does not fit in memory.

    With --json, each object has its setting, mean_depth, and seconds without loading. Each name in metrics is a key,
    with NAME_interval beside it. A sweep adds change, a strategy equal_time, and generated text generated. The
    harness's accuracy is its first acc, acc_norm or exact_match, and harness holds all its metrics.
    """

    if (data is None) == (task is None):
        raise BadParameter("give either --data FILE or --task NAME")
    task = task and task.removeprefix("task:")
    if answers_in_place(models[0]):
        kind = "grids"
    elif task is None:
        kind = "--data"
    elif is_task(task):
        kind = "a generated task"
    else:
        kind = "the harness"
    given: dict[str, Any] = {
        "limit": limit,
        "context": context,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "fewshot": fewshot,
        "chat": chat or None,
        "include_path": include_path,
        "verifier": verifier,
        "budget": budget,
    }
    options = {name: value for name, value in given.items() if value is not None}
    for name in options:
        if name not in _TAKES[kind]:
            raise BadParameter(f"--{name.replace('_', '-')} has no effect with {kind}")
    axes = {
        "loops": [depth for depths in _listed("loops", loops, _depths) for depth in depths or [None]],
        "exit_threshold": _listed("exit-threshold", exit_threshold, float),
        "contrast": _listed("contrast", contrast, float),
        "adaptive_contrast": [adaptive_contrast or None],
        "samples": _listed("samples", samples, int),
        "strategy": _listed("strategy", strategy or (["vote"] if samples or budget else None)),
        "halting": _listed("halting", halting),
        "kv": _listed("kv", kv),
        "quantize": _listed("quantize", quantize),
        "cache_dtype": _listed("cache-dtype", cache_dtype),
        "dtype": _listed("dtype", dtype),
    }
    if verifier and not {"best", "refine"} & set(axes["strategy"]):
        raise BadParameter("--verifier has an effect only with --strategy best or refine")

    if plot:
        plotting.check_plot(plot)
    settings = grid(models, initial_state=initial_state, device=device, **axes)
    kinds: dict[str, Any] = {
        "--data": Loss,
        "a generated task": Accuracy,
        "the harness": Harness,
        "grids": GridAccuracy,
    }
    benchmark = kinds[kind](data or (f"task:{task}" if kind == "grids" else task), **options)
    reports = []
    for each in sweep(benchmark, settings, seed, generated_tokens):
        reports.append(each)
        if as_json:
            print(json.dumps(each), flush=True)
    if not as_json:
        console = Console(width=1000)  # a figure must never be cropped to fit
        console.print(report.table(reports))
        equal_time = report.equal_time_table(reports)
        if equal_time:
            console.print("\nAt equal time: accuracy (samples)", equal_time, highlight=False)
        note(report.caption(reports))
    if plot:
        plotting.plot(reports, plot)
        note(f"wrote {plot}")


def _listed(option: str, given: _Swept, read: Callable[[str], Any] = str) -> list[Any]:
    words = [word.strip().lower() for text in given or () for word in text.split(",") if word.strip()]
    try:
        return [None if word == "none" else read(word) for word in words]
    except ValueError:
        raise BadParameter(f"--{option} cannot be {','.join(words)!r:.60}; see --help") from None


def _depths(word: str) -> range:
    match = re.fullmatch(r"(\d{1,4})(?:(?:-|\.\.)(\d{1,4}))?", word)
    depths = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not depths:
        raise ValueError(word)
    return depths
