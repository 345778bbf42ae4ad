"""Results go to stdout, and everything else to stderr."""

import json
import re
import sys
from dataclasses import asdict
from typing import TextIO

lazy from looplm.llm import LLM
lazy from looplm.llm.results import Result, Stream

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str, file: TextIO) -> None:
    """A model's text must not be able to steer the terminal."""
    print(_CONTROL.sub("", text) if file.isatty() else text, end="", file=file, flush=True)


def note(line: str) -> None:
    write(line + "\n", sys.stderr)


def show(stream: Stream, as_json: bool, as_ids: bool = False) -> Result:
    """Print a stream as it comes, and then how fast it was."""
    with stream:
        thinking = False
        for chunk in stream:
            if as_json:
                continue
            write(chunk.reasoning + ("\n\n" if chunk and (thinking or chunk.reasoning) else ""), sys.stderr)
            thinking = not chunk and (thinking or bool(chunk.reasoning))
            write("".join(f"{token} " for token in chunk.token_ids) if as_ids else chunk, sys.stdout)
    result = stream.result
    figures = {"tokens_per_second": result.tokens_per_second, "passes_per_token": result.passes_per_token}
    print(json.dumps(asdict(result) | figures) if as_json else "", flush=True)
    count = len(result.token_ids)
    parts = [f"{count} token{'s' * (count > 1)}{' (the limit)' * (result.finish_reason == 'length')}"]
    if count > 1:
        parts += [
            f"{result.tokens_per_second:.1f} tokens per second",
            f"{result.passes_per_token:.2f} passes per token",
        ]
    parts += [
        f"mean depth {sum(result.loops) / count:.3g}",
        f"first token after {result.stats.prefill_seconds:.2f} s",
    ]
    note(", ".join(parts))
    return result


def introduce(model: str, llm: LLM | None = None) -> None:
    if llm:
        note(f"Running on {llm.running_on}.")
    if model == "demo":
        note("demo is a tiny model that writes nonsense; it only shows that looplm runs.")
