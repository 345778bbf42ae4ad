"""The options that the commands share. They have the Python API's names."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any, TextIO

from typer import Argument, Option

from looplm.util.errors import LooplmError
lazy from looplm.llm import LLM
lazy from looplm.util.machine import parse_bytes

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A folder, a GGUF file, a Hugging Face id, demo or demo-sudoku.")
]
DeviceOption = Annotated[str, Option(help="cpu, cuda, cuda:N, mps, or auto for a GPU if there is one.")]
ContrastOption = Annotated[
    float | None, Option(help="LoopCD: sample from z + this * (z - the first loop's z). Changes the output.")
]
AdaptiveContrastOption = Annotated[
    bool, Option("--adaptive-contrast", help="Lower the contrast as far as the likeliest token leads.")
]
JsonOption = Annotated[bool, Option("--json", help="Print each result, with its figures, as one line of JSON.")]


@dataclass
class Sampling:
    max_tokens: Annotated[int | None, Option(help="The most new tokens: by default 256, or 4096 in a chat.")] = None
    temperature: Annotated[
        float | None, Option(help="0 is greedy. By default the checkpoint's, as are the next three.")
    ] = None
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample from the likeliest tokens that make up this share.")] = None
    min_p: Annotated[float | None, Option(help="Drop tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, makes tokens seen before less likely.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken once from the logit of a token generated.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Taken from it each time that it is generated.")] = None
    seed: Annotated[int | None, Option(help="The same seed gives the same text. By default a fresh one.")] = None
    stop: Annotated[list[str] | None, Option(help="End before this text, outside reasoning. May be repeated.")] = None
    stop_token_ids: Annotated[list[int] | None, Option(help="End at this token. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of the text.")] = False
    logprobs: Annotated[int | None, Option(help="With --json, report this many of the likeliest tokens.")] = None
    loops: Annotated[int | None, Option(help="The depth. By default the checkpoint's.")] = None
    exit_threshold: Annotated[float | None, Option(help="Let tokens leave the loop early. Changes the output.")] = None
    contrast: ContrastOption = None
    adaptive_contrast: AdaptiveContrastOption = False


@dataclass
class Loading:
    dtype: Annotated[str | None, Option(help="float32 or bfloat16. By default the checkpoint's.")] = None
    quantize: Annotated[
        str | None,
        Option(help="int8 or int4; after looplm tune, int8-calibrated or int4-calibrated. Changes the output."),
    ] = None
    speculate: Annotated[bool, Option(help="Guess ahead. Changes only the speed.")] = True
    drafter: Annotated[
        str | None,
        Option(
            help="A DSpark or DFlash drafter, a small model with the same vocabulary, or none. By default the one in"
            " MODEL/drafter. Changes only the speed."
        ),
    ] = None
    device: DeviceOption = "auto"
    threads: Annotated[int | None, Option(help="By default one for each core.")] = None
    cache_bytes: Annotated[str | None, Option(help="The most cache, such as 4GB. By default most that is free.")] = None
    cache_dtype: Annotated[
        str | None, Option(help="int8 halves the cache, and residual takes a quarter or less. Changes the output.")
    ] = None
    prefix_cache: Annotated[bool, Option(help="Reuse the start of earlier prompts. Changes only the speed.")] = True
    prefix_store: Annotated[
        str | None, Option(metavar="DIR", help="Keep prompts' cache in this folder too, across restarts.")
    ] = None
    prefix_store_bytes: Annotated[str | None, Option(help="The most that it holds. By default 20GB.")] = None
    initial_state: Annotated[str | None, Option(help="zeros, for a model that starts from a random state.")] = None
    halting: Annotated[
        str | None, Option(help="Exit by latent, entropy, kl, minp-kl or argmax. Changes the output.")
    ] = None
    kv: Annotated[str | None, Option(help="Share the cache, such as last-loop or modulo:4. Changes the output.")] = None

    def open(self, model: str) -> LLM:
        budget = parse_bytes(self.cache_bytes) if self.cache_bytes else None
        drafter = False if self.drafter and self.drafter.lower() == "none" else self.drafter
        choices: dict[str, Any] = asdict(self) | {"cache_bytes": budget, "drafter": drafter}
        if self.prefix_store_bytes is not None:
            choices["prefix_store_bytes"] = parse_bytes(self.prefix_store_bytes)
        return LLM(model, **choices)


def text_input() -> TextIO:
    if sys.stdin is None:
        raise LooplmError("stdin is closed")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    return sys.stdin


def read_prompt(prompt: str, ids: bool) -> str | list[int]:
    text = text_input().read() if prompt == "-" else prompt
    try:
        return [int(word) for word in text.replace(",", " ").split()] if ids else text
    except ValueError:
        raise LooplmError(f"with --ids the prompt is token ids, such as '1 2 3', not {text!r:.60}") from None


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `sampling` and `loading` parameters into one option for each of their fields."""
    known: dict[str, Any] = {"sampling": Sampling, "loading": Loading}
    groups = {name: group for name, group in known.items() if name in inspect.signature(command).parameters}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        grouped = {name: groups[name](**{field: given.pop(field) for field in fields[name]}) for name in groups}
        command(**given, **grouped)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
    everything = [
        p.replace(kind=p.KEYWORD_ONLY) for p in [*own, *(p for each in fields.values() for p in each.values())]
    ]
    expanded.__signature__ = inspect.Signature(everything)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in everything}
    return expanded
