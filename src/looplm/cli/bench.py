"""`looplm bench`"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Annotated

from typer import Argument, Option
lazy from rich.console import Group

from looplm.cli.output import introduce, note
from looplm.cli.settings import JsonOption, Loading, ModelArgument, Sampling, read_prompt, with_settings
lazy from looplm.llm import LLM
lazy from looplm.tune import bench as measuring
lazy from looplm.tune.timing import Decoding
lazy from looplm.util.machine import in_words
lazy from looplm.util.tables import print_all, table

_PROMPT_HELP = "A text to continue, or - for stdin. By default three questions: prose, maths and code."


@with_settings
def bench(
    model: ModelArgument,
    sampling: Sampling,
    loading: Loading,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help=_PROMPT_HELP)] = None,
    ids: Annotated[bool, Option("--ids", help="Take the prompt as token ids.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time prefill and decoding on this machine, in about a minute.

    Unless told otherwise, it samples at temperature 0.7 with seed 0, and ends an answer at 128 tokens or when its
    share of 15 seconds is up.
    """

    def open_model(speculate: bool) -> LLM:
        return replace(loading, speculate=speculate).open(model)

    given = None if prompt is None else read_prompt(prompt, ids)
    introduce(model)
    found = measuring.bench(open_model, loading.speculate, given, asdict(sampling), note)
    if as_json:
        print(json.dumps({"model": model} | asdict(found)))
    else:
        print_all(_parts(found))


def _parts(found: measuring.Bench) -> Iterator[Group | str]:
    decoding = Decoding(found.decode_tokens, found.decode_tokens_per_second, found.passes_per_token)
    plain = found.without_speculation
    lines = [["prefill", str(found.prefill_tokens), f"{found.prefill_tokens_per_second:,.1f}", ""]]
    for name, each in (("decode", decoding), ("decode without speculation", plain)):
        if each:
            lines.append([name, str(each.tokens), f"{each.tokens_per_second:,.1f}", f"{each.passes_per_token:.2f}"])
    title = f"On {found.running_on}, at temperature {found.temperature:g}"
    yield table(title, ("", "tokens", "tokens a second", "passes a token"), lines)
    if plain:
        tokens = "the same tokens" if found.same_tokens else "other tokens, which is a fault in looplm"
        yield f"Speculation runs at {decoding.tokens_per_second / plain.tokens_per_second:.2f}x, and gives {tokens}."
    if found.agreement_by_loop:
        shares = ", ".join(f"loop {loop}: {share:.0%}" for loop, share in found.agreement_by_loop.items())
        yield f"Has the last loop's favourite token: {shares}."
    weights = in_words(found.weight_bytes)
    cache = f"{found.cache_bytes_per_token / 1000:,.1f} kB"
    yield f"Memory: {weights} of weights, {cache} of cache a token, and {in_words(found.process_bytes)} in the process."
