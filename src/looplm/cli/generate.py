"""`looplm generate`"""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from looplm.cli.output import introduce, show
from looplm.cli.settings import JsonOption, Loading, ModelArgument, Sampling, with_settings
from looplm.errors import LooplmError


@with_settings
def generate(
    model: ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue, or - to read it from stdin.")],
    sampling: Sampling,
    loading: Loading,
    ids: Annotated[bool, Option("--ids", help="Take and print token ids. Needs no tokenizer.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Continue a text, with no chat template."""
    if prompt == "-":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
        prompt = sys.stdin.read()
    try:
        given = [int(word) for word in prompt.replace(",", " ").split()] if ids else prompt
    except ValueError:
        raise LooplmError(f"with --ids the prompt is token ids, such as '1 2 3', not {prompt!r:.60}") from None
    stream = loading.open(model).stream(given, **asdict(sampling))
    introduce(model)
    show(stream, as_json, ids)
