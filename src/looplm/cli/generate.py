"""`looplm generate`"""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from looplm.cli.output import IdsView, TextView, introduce, show
from looplm.cli.settings import JsonOption, Loading, ModelArgument, Sampling, read_prompt, with_settings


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
    given = read_prompt(prompt, ids)
    llm = loading.open(model)
    stream = llm.stream(given, **asdict(sampling))
    introduce(model, llm)
    show(stream, as_json, IdsView() if ids else TextView())
