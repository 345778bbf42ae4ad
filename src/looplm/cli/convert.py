"""`looplm convert`"""

import json
from inspect import signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from looplm.cli.output import note
from looplm.cli.settings import ModelArgument
from looplm.util.errors import LooplmError
lazy from looplm import convert as methods
lazy from looplm import plan
lazy from looplm.checkpoint.translation import read_spec
lazy from looplm.util.atomic import creating

Method = Literal["upcycle", "retrofit", "tie", "unroll"]
_METHODS = (
    "upcycle: run the whole stack again. retrofit: loop the middle, with an adapter. "
    "tie: fold the middle blocks into one core, with LoRA. unroll: write a looped model as a plain one."
)


def convert(
    model: ModelArgument,
    out: Annotated[Path, Option(help="A new folder for the result, which is itself a MODEL.")],
    method: Annotated[Method, Option(help=_METHODS)] = "upcycle",
    loops: Annotated[int | None, Option(help="By default 2, or 4 for retrofit.")] = None,
    prelude: Annotated[int | None, Option(help="retrofit, tie: blocks before the loop.")] = None,
    core: Annotated[int | None, Option(help="retrofit: blocks in the loop. Fewer than all drops blocks.")] = None,
    coda: Annotated[int | None, Option(help="retrofit, tie: blocks after the loop.")] = None,
    rank: Annotated[int | None, Option(help="tie: the LoRA's rank, by default an eighth of the width.")] = None,
    order: Annotated[str | None, Option(help="upcycle: cycle (1 2 1 2) or sequence (1 1 2 2).")] = None,
    norm: Annotated[bool | None, Option(help="upcycle: the final norm between loops. On in cycle order.")] = None,
    dtype: Annotated[str | None, Option(help="float32 or bfloat16. By default the checkpoint's.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as one line of JSON.")] = False,
) -> None:
    """Make a looped model from a pretrained plain one."""

    function = getattr(methods, method)
    given = {"loops": loops, "prelude": prelude, "core": core, "coda": coda, "rank": rank, "order": order, "norm": norm}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name in options:
        if name not in signature(function).parameters:
            raise LooplmError(f"--{name} does not apply to --method {method}")
    with creating(out.expanduser(), folder=True) as folder:
        source = read_spec(model)
        converted = function(model, **options, dtype=dtype)
        converted.save(folder)
    spec = converted.spec
    shape = spec.shape
    figures = {
        "parameters": plan.parameters(spec).total,
        "source_parameters": plan.parameters(source).total,
        "block_applications": plan.block_applications(spec),
        "source_block_applications": plan.block_applications(source),
    }
    summary = (
        "{parameters:,} parameters (from {source_parameters:,}), "
        "{block_applications} block applications (from {source_block_applications})".format(**figures)
    )
    if as_json:
        print(json.dumps({"out": str(out), "method": method, "loops": spec.loops} | shape.model_dump() | figures))
    else:
        print(f"{out}: {shape.prelude} + {shape.core} x {spec.loops} + {shape.coda} blocks, {summary}")
    if method != "unroll":
        note(f"It has not been trained to loop yet: looplm train {out} --data FILE --out DIR")
