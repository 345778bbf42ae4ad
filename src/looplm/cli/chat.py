"""`looplm chat`"""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Option

from looplm.cli.output import introduce, note, show, write
from looplm.cli.settings import JsonOption, Loading, ModelArgument, Sampling, text_input, with_settings
from looplm.util.errors import LooplmError


@with_settings
def chat(
    model: ModelArgument,
    sampling: Sampling,
    loading: Loading,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    enable_thinking: Annotated[bool | None, Option(help="The chat template's thinking switch.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Chat, one line a message. Reasoning goes to stderr."""
    llm = loading.open(model)
    interactive = sys.stdin.isatty()
    options = asdict(sampling) | {"enable_thinking": enable_thinking}
    opening = [{"role": "system", "content": system}] if system else []
    llm.prepare([*opening, {"role": "user", "content": "?"}], **options)  # refuses bad settings now
    introduce(model, llm)
    if interactive:
        note("Ctrl-C stops an answer, /reset forgets the conversation, and /exit or Ctrl-D ends it.")
    history = opening
    lines = text_input()
    while True:
        if interactive:
            write("> ", sys.stderr)
        line = lines.readline()
        if not line or line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/reset":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line.rstrip("\n")}]
            try:
                result = show(llm.stream(asked, **options), as_json)
            except (LooplmError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                note(f"error: {error}" if isinstance(error, LooplmError) else "\nStopped; this turn is forgotten.")
                continue
            history = [*asked, result.message]
