"""`looplm tune`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import BadParameter, Option
lazy from rich.console import Console

from looplm.cli.output import introduce, note
from looplm.cli.settings import DeviceOption, JsonOption, ModelArgument
lazy from looplm.tune import report, tuning

_OPTION_HELP = (
    "Measure only this, such as quantize=int4 or exit-threshold=0.5,kv=last-loop. May be repeated."
    " With none, only fit and calibrate."
)


def tune(
    model: ModelArgument,
    data: Annotated[
        list[str] | None, Option(help="Tune on this file or folder, and not on the model's own text. May be repeated.")
    ] = None,
    option: Annotated[list[str] | None, Option(help=_OPTION_HELP)] = None,
    tokens: Annotated[int, Option(help="How much text the drafter is fitted on.")] = 8192,
    generated_tokens: Annotated[int, Option(help="The length of the texts that options are judged on.")] = 64,
    dtype: Annotated[str | None, Option(help="The baseline: float32 or bfloat16. By default the checkpoint's.")] = None,
    quantize: Annotated[str | None, Option(help="int8 or int4 as the baseline, if no other fits in memory.")] = None,
    device: DeviceOption = "auto",
    threads: Annotated[int | None, Option(help="By default one for each core.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a drafter, calibrate quantisation, and measure the lossy options. It switches none of them on."""
    options = None if option is None else [_parsed(text) for text in option if text.strip().lower() != "none"]

    introduce(model)
    sizes = {"tokens": tokens, "generated_tokens": generated_tokens}
    settings: dict[str, Any] = sizes | {"dtype": dtype, "quantize": quantize, "device": device, "threads": threads}
    found = tuning.tune(model, data, options=options, progress=note, **settings)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    console = Console(width=1000)  # a figure must never be cropped to fit
    for part in report.parts(found):
        console.print(part)
        console.print()
    note(f"Timed on {found.running_on}.")


def _parsed(text: str) -> dict[str, Any]:
    try:
        pairs = [[word.strip() for word in part.lower().split("=")] for part in text.split(",")]
        named = {name.replace("-", "_"): value for name, value in pairs}
        return {name: float(value) if name == "exit_threshold" else value for name, value in named.items()}
    except ValueError:
        raise BadParameter(f"--option is like quantize=int4 or exit-threshold=0.5, not {text!r:.60}") from None
