"""The options that `generate` and `chat` share. They have the Python API's names."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from looplm.llm import LLM

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder, a Hugging Face id, or demo.")]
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
    seed: Annotated[int | None, Option(help="The same seed gives the same text. By default a fresh one.")] = None
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of the text.")] = False
    logprobs: Annotated[int | None, Option(help="With --json, report this many of the likeliest tokens.")] = None
    loops: Annotated[int | None, Option(help="The depth. By default the checkpoint's.")] = None
    exit_threshold: Annotated[float | None, Option(help="Let tokens leave the loop early. Changes the output.")] = None


@dataclass
class Loading:
    dtype: Annotated[str | None, Option(help="float32 or bfloat16. By default the checkpoint's.")] = None
    quantize: Annotated[str | None, Option(help="int8 or int4. Changes the output.")] = None
    speculate: Annotated[bool, Option(help="Guess ahead. Changes only the speed.")] = True
    threads: Annotated[int | None, Option(help="By default one for each core.")] = None
    initial_state: Annotated[str | None, Option(help="zeros, for a model that starts from a random state.")] = None
    halting: Annotated[
        str | None, Option(help="Exit by latent, entropy, kl, minp-kl or argmax. Changes the output.")
    ] = None
    kv: Annotated[str | None, Option(help="Share the cache, such as last-loop or modulo:4. Changes the output.")] = None

    def open(self, model: str) -> "LLM":
        from looplm.llm import LLM

        kind, _, slots = (self.kv or "").partition(":")
        choices: dict[str, Any] = asdict(self) | {"kv": {"kind": kind, "slots": slots} if slots else self.kv}
        return LLM(model, **choices)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `sampling` and `loading` parameters into one option for each of their fields."""
    groups: dict[str, Any] = {"sampling": Sampling, "loading": Loading}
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
