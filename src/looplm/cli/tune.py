"""`looplm tune`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import BadParameter, Option

from looplm.cli.output import introduce, note
from looplm.cli.settings import DeviceOption, JsonOption, ModelArgument
lazy from looplm.tune import report, tuning
lazy from looplm.tune.blocks import training
lazy from looplm.util.tables import print_all

_TRAIN_HELP = "Instead, train a block drafter, and write it to this new folder. MODEL/drafter is then used unasked."
_DATA_HELP = "Tune on this file or folder. With --train-drafter it gives the prompts. May be repeated."
_OPTION_HELP = (
    "Measure only this, such as quantize=int4 or exit-threshold=0.5,kv=last-loop. May be repeated."
    " With none, only fit and calibrate."
)
_TOKENS_HELP = "How much text to work on: by default 8192 if time allows, or 250000 with --train-drafter."
_MINUTES_HELP = "About how long to take: by default 5. It limits --tokens and --option where they are not given."
_GENERATED_HELP = "The length of the texts that options are judged on: by default 64."


def tune(
    model: ModelArgument,
    train_drafter: Annotated[str | None, Option(metavar="DIR", help=_TRAIN_HELP)] = None,
    steps: Annotated[int | None, Option(help="With --train-drafter, how long to train: by default 1000.")] = None,
    data: Annotated[list[str] | None, Option(help=_DATA_HELP)] = None,
    option: Annotated[list[str] | None, Option(help=_OPTION_HELP)] = None,
    tokens: Annotated[int | None, Option(help=_TOKENS_HELP)] = None,
    minutes: Annotated[float | None, Option(help=_MINUTES_HELP)] = None,
    generated_tokens: Annotated[int | None, Option(help=_GENERATED_HELP)] = None,
    dtype: Annotated[str | None, Option(help="The baseline: float32 or bfloat16. By default the checkpoint's.")] = None,
    quantize: Annotated[str | None, Option(help="int8 or int4 as the baseline, if no other fits in memory.")] = None,
    device: DeviceOption = "auto",
    threads: Annotated[int | None, Option(help="By default one for each core.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit or train a drafter, calibrate quantisation, and measure the lossy options. It changes no output.

    --data needs 1,024 tokens or more; without it the model writes its own text. Calibration takes up to 4,096 of them.

    --train-drafter reports tokens_per_round at temperature 0.7, on prompts that it did not train on. It keeps the
    text's states in memory: up to 10 bytes a token for each channel of width.
    """
    shared = _given(tokens=tokens, dtype=dtype, quantize=quantize, device=device, threads=threads)
    found: tuning.Tuning | training.TrainedDrafter
    if train_drafter is None:
        if steps is not None:
            raise BadParameter("--steps needs --train-drafter")
        options = None if option is None else [_parsed(text) for text in option if text.strip().lower() != "none"]
        introduce(model)
        own = _given(options=options, minutes=minutes, generated_tokens=generated_tokens)
        found = tuning.tune(model, data, progress=note, **own, **shared)
        parts = report.tuning_parts(found)
    else:
        for name in _given(option=option, minutes=minutes, generated_tokens=generated_tokens):
            raise BadParameter(f"--{name.replace('_', '-')} does not go with --train-drafter")
        introduce(model)
        found = training.train_drafter(model, train_drafter, data, **_given(steps=steps), **shared)
        parts = report.training_parts(found)
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        print_all(parts)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parsed(text: str) -> dict[str, Any]:
    try:
        pairs = [[word.strip() for word in part.lower().split("=")] for part in text.split(",")]
        named = {name.replace("-", "_"): value for name, value in pairs}
        return {name: float(value) if name == "exit_threshold" else value for name, value in named.items()}
    except ValueError:
        raise BadParameter(f"--option is like quantize=int4 or exit-threshold=0.5, not {text!r:.60}") from None
