"""Results go to stdout, and everything else to stderr."""

import json
import re
import sys
from dataclasses import asdict
from itertools import chain, islice
from typing import TextIO

lazy from rich.console import Console

from looplm.util.progress import showing_progress
lazy from looplm.llm import LLM
lazy from looplm.llm.results import Chunk, Result, Stream

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's text must not be able to steer the terminal."""
    return _CONTROL.sub("", text)


def write(text: str, file: TextIO) -> None:
    print(printable(text) if file.isatty() else text, end="", file=file, flush=True)


def note(line: str) -> None:
    write(line + "\n", sys.stderr)


def write_dimmed(text: str) -> None:
    if sys.stderr.isatty():
        Console(stderr=True).out(printable(text), style="dim", end="", highlight=False)
    else:
        write(text, sys.stderr)


class TextView:
    """Prints an answer's text as it is."""

    def add(self, chunk: Chunk) -> None:
        write(chunk, sys.stdout)

    def close(self) -> None:
        """Called however the answer ends."""
        write("\n", sys.stdout)


class IdsView(TextView):
    def add(self, chunk: Chunk) -> None:
        write("".join(f"{token} " for token in chunk.token_ids), sys.stdout)


def show(stream: Stream, as_json: bool, view: TextView) -> Result:
    """Print a stream as it comes, and then how fast it was."""
    with stream:
        with showing_progress("Reading the prompt", stream.prompt_progress):
            first = list(islice(stream, 1))
        chunks = chain(first, stream)
        if as_json:
            list(chunks)
        else:
            _print_chunks(chunks, view)
    result = stream.result
    if as_json:
        figures = {"tokens_per_second": result.tokens_per_second, "passes_per_token": result.passes_per_token}
        print(json.dumps(asdict(result) | figures), flush=True)
    write_dimmed(_speed_line(result) + "\n")
    return result


def _print_chunks(chunks: chain[Chunk], view: TextView) -> None:
    in_reasoning = False
    try:
        for chunk in chunks:
            if chunk.reasoning:
                in_reasoning = True
                write_dimmed(chunk.reasoning)
            if chunk and in_reasoning:
                in_reasoning = False
                write("\n\n", sys.stderr)
            view.add(chunk)
    finally:
        if in_reasoning:
            write("\n", sys.stderr)
        view.close()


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
