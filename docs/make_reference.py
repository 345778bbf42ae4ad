"""Writes reference.md from the commands' help and the types. Run it after changing an option: a test compares them."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from looplm import LLM, ModelSpec
from looplm.cli import app
from looplm.cli.settings import Loading, Sampling
from looplm.llm.keywords import ChatKeywords, GenerateKeywords
from looplm.spec import axes
from looplm.spec.model import Override
from looplm.tasks import TASKS
from looplm.train.methods import Objective
from looplm.train.settings import Optimising, StageSettings

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 110
GROUPS = {"Sampling": Sampling, "Loading": Loading}
AXES = (axes.Carry, axes.Conditioning, axes.Mixer, axes.Mlp, axes.Positions, axes.Halting, axes.Kv, Objective)

OPENING = """\
# Reference

<!-- Written by `python docs/make_reference.py`. Edit the help or the types, and run it. -->

An option has the same name in Python and in a recipe, with `_` for `-`.
`looplm COMMAND --help` adds finer points and limits.
"""

type Rows = Iterable[tuple[str, str]]


def columns(rows: Rows) -> str:
    rows = list(rows)
    indent = 2 + max(len(name) for name, _ in rows)
    lines = []
    for name, text in rows:
        wrapped = textwrap.wrap(text, WIDTH - indent, break_on_hyphens=False)
        lines.append((name.ljust(indent) + ("\n" + " " * indent).join(wrapped)).rstrip())
    return "```text\n" + "\n".join(lines) + "\n```\n"


def option_row(option: Any) -> tuple[str, str]:
    """A switch that is on by default is shown as the one that turns it off."""
    if option.default is True and option.secondary_opts:
        return option.secondary_opts[0], f"Do not {option.help[0].lower()}{option.help[1:]}"
    has_default = option.default and not option.is_flag
    return option.opts[0], option.help + (f" Default: {option.default}." if has_default else "")


def commands(group: Any, prefix: str = "looplm") -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def command_sections() -> Iterator[str]:
    """An option is described where it first appears. A later command that has the very same one only names it."""
    root = typer.main.get_command(app)
    shared = {
        option.name: option_row(option) for option in root.commands["generate"].params if option.opts[0][0] == "-"
    }
    groups = {title: [shared[field.name] for field in fields(group)] for title, group in GROUPS.items()}
    described = set()
    for title, rows in groups.items():
        described.update(rows)
        yield f"## {title}\n\n{columns(rows)}"
    for name, command in [("looplm", root), *commands(root)]:
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        rows = [option_row(each) for each in command.params if each.param_type_name == "option"]
        also = []
        for title, members in groups.items():
            if set(members) <= set(rows):
                also.append(f"[{title.lower()}](#{title.lower()})")
                rows = [row for row in rows if row not in members]
        also += [f"`{row[0]}`" for row in rows if row in described]
        new = [row for row in rows if row not in described]
        described.update(new)
        yield f"## {' '.join([name, *arguments])}\n"
        yield command.help.partition("\n")[0] + (f" From above: {', '.join(also)}.\n" if also else "\n")
        if new:
            yield columns(new)


def comments(*definitions: Any) -> dict[str, str]:
    """Each field or parameter, with the comment at the end of its line."""
    source = "\n".join(inspect.getsource(each) for each in definitions)
    return dict(re.findall(r"^ +(\w+): [^#\n]*(?:# (.*))?$", source, re.M))


def beyond_options(*definitions: Any, of: tuple[str, ...]) -> Rows:
    """The fields that none of these commands has as an option."""
    root = typer.main.get_command(app)
    options = {option.name for name in of for option in root.commands[name].params}
    return [(name, text) for name, text in comments(*definitions).items() if name not in options]


def keys(kind: Any, without: Iterable[str] = ()) -> str:
    def shown(name: str, field: Any) -> str:
        is_plain = isinstance(field.default, int | float | str) and field.default is not False
        return f"{name}={str(field.default).lower()}" if is_plain else name

    return ", ".join(shown(name, field) for name, field in kind.model_fields.items() if name not in without)


def choices(axis: Any) -> Rows:
    """looplm's own kinds: a test may have added some."""
    common = keys(axis, without=["kind"])
    kinds = []
    for name in axis.kinds():
        kind = axis._named(name)
        if kind.__module__.startswith("looplm."):
            own = keys(kind, without=axis.model_fields)
            kinds.append(f"{name} ({own})" if own else name)
    return [(axis.axis, "; ".join(kinds) + (f". All take {common}" if common else ""))]


def page() -> str:
    keywords = beyond_options(LLM.__init__, GenerateKeywords, ChatKeywords, of=("chat",))
    tables = {"design": ModelSpec, "shape": axes.Shape, "inner": axes.InnerLoop, "overrides": Override}
    parts = [
        OPENING,
        *command_sections(),
        "## More options in Python\n\n`LLM` takes the first two, and its methods the rest.\n",
        columns(keywords),
        "## Only in a recipe\n",
        columns(beyond_options(Optimising, StageSettings, of=("train",))),
        "## Keys of a design\n\nThe comments in [`looplm.spec`](../src/looplm/spec) say what each does.\n",
        columns(
            [(name, keys(table)) for name, table in tables.items()] + [row for axis in AXES for row in choices(axis)]
        ),
        "## Settings of a task\n",
        columns((name, keys(task)) for name, task in TASKS.items()),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
