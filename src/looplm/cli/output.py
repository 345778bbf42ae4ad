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
        in_reasoning = False
        for chunk in stream:
            if as_json:
                continue
            if chunk.reasoning:
                in_reasoning = True
                write(chunk.reasoning, sys.stderr)
            if chunk and in_reasoning:
                in_reasoning = False
                write("\n\n", sys.stderr)
            write("".join(f"{token} " for token in chunk.token_ids) if as_ids else chunk, sys.stdout)
    result = stream.result
    figures = {"tokens_per_second": result.tokens_per_second, "passes_per_token": result.passes_per_token}
    print(json.dumps(asdict(result) | figures) if as_json else "", flush=True)
    note(_speed_line(result))
    return result


def _speed_line(result: Result) -> str:
    count = len(result.token_ids)
    length = "1 token" if count == 1 else f"{count} tokens"
    parts = [f"{length} (the limit)" if result.finish_reason == "length" else length]
    if count > 1:
        parts.append(f"{result.tokens_per_second:.1f} tokens per second")
        parts.append(f"{result.passes_per_token:.2f} passes per token")
    parts.append(f"mean depth {sum(result.loops) / count:.3g}")
    parts.append(f"first token after {result.stats.prefill_seconds:.2f} s")
    return ", ".join(parts)


def introduce(model: str, llm: LLM | None = None) -> None:
    if llm:
        note(f"Running on {llm.running_on}.")
    if model == "demo":
        note("demo is a tiny model that writes nonsense; it only shows that looplm runs.")
