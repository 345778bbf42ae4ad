"""`looplm inspect`"""

import itertools
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from looplm.cli.grids import answer_grid, answers_in_place, changed, show_grid
from looplm.cli.output import introduce, note
from looplm.cli.settings import DeviceOption, ModelArgument, read_prompt
lazy from looplm.checkpoint.model import load
lazy from looplm.inspect import page, terminal, trace
lazy from looplm.inspect.grid_page import grid_page
lazy from looplm.ops.devices import describe, explaining_memory
lazy from looplm.util.atomic import creating, require_unused
lazy from looplm.util.tables import print_all


def inspect(
    model: ModelArgument,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text or grid to run, or - to read stdin.")],
    out: Annotated[Path | None, Option(help="A new HTML file. By default inspect.html, numbered if taken.")] = None,
    loops: Annotated[int | None, Option(help="The depth. By default the checkpoint's.")] = None,
    exit_threshold: Annotated[float | None, Option(help="Let tokens leave the loop early.")] = None,
    halting: Annotated[str | None, Option(help="Exit by latent, entropy, kl, minp-kl or argmax.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template, as a user's message.")] = False,
    ids: Annotated[bool, Option("--ids", help="The prompt is token ids. Needs no tokenizer.")] = False,
    dtype: Annotated[str | None, Option(help="float32 or bfloat16. By default the checkpoint's.")] = None,
    device: DeviceOption = "auto",
    initial_state: Annotated[str | None, Option(help="zeros, for a model that starts from a random state.")] = None,
    seed: Annotated[int, Option(help="Of the random initial state, where there is one.")] = 0,
    as_json: Annotated[
        bool, Option("--json", help="Print the whole trace as JSON. The page then needs --out.")
    ] = False,
) -> None:
    """Show what each loop makes of each token: a summary here, and the whole of it in an HTML page.

    A prompt has at most 2,048 tokens, and tokens times loops is at most 65,536. The keys of --json are the fields of
    looplm.inspect.Trace, with their means as summary.
    """

    if out:
        out = out.expanduser()
        require_unused(out, folder=False)
    given = read_prompt(prompt, ids)
    loading: dict[str, Any] = {"dtype": dtype, "device": device, "initial_state": initial_state, "halting": halting}
    running: dict[str, Any] = {"loops": loops, "exit_threshold": exit_threshold, "seed": seed, "chat": chat}

    draw: Callable[[str], str]
    if answers_in_place(model):
        answer = answer_grid(model, given, changed(loading | running, {"seed": 0, "chat": False}))
        show_grid(answer, as_json)
        draw = partial(grid_page, answer)
    else:
        loaded = load(model, **loading)
        with explaining_memory("shorten the prompt, or use --device cpu"):
            found = trace(loaded, given, **running)
        note(f"Running on {describe(loaded.embedding.device)}, with PyTorch's operations.")
        if loaded.spec.prefix_lm:
            note("This prompt attends both ways, so every token but the last has seen the one that it predicts.")
        introduce(model)
        if as_json:
            print(json.dumps(found.as_json()))
        else:
            print_all(terminal.tables(found))
        draw = partial(page, found)
    if out or not as_json:
        out = out or _unused_name()
        with creating(out, folder=False) as path:
            path.write_text(draw(Path(os.path.abspath(model)).name), "utf-8", errors="replace")
        note(f"wrote {out}")


def _unused_name() -> Path:
    names = itertools.chain(["inspect.html"], (f"inspect-{number}.html" for number in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))
