"""The `looplm` command. Nothing here imports torch until a command runs."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, NoReturn
lazy from importlib.metadata import version

import typer

from looplm.cli.bench import bench
from looplm.cli.chat import chat
from looplm.cli.compare import compare
from looplm.cli.convert import convert
from looplm.cli.evaluate import evaluate
from looplm.cli.export import export
from looplm.cli.generate import generate
from looplm.cli.inspect import inspect
from looplm.cli.models import models
from looplm.cli.output import note
from looplm.cli.plan import plan
from looplm.cli.rl import rl
from looplm.cli.serve import serve
from looplm.cli.solve import solve
from looplm.cli.train import train
from looplm.cli.tune import tune
from looplm.util.errors import LooplmError
lazy from looplm.spec.importing import import_file

_IMPORT_HELP = "A Python file with parts of your own. May be repeated, or listed in LOOPLM_IMPORT."
ImportOption = Annotated[list[Path] | None, typer.Option("--import", metavar="FILE.py", help=_IMPORT_HELP)]

VersionOption = Annotated[bool, typer.Option("--version", help="Print the version, and exit.")]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, solve, train, rl, compare, convert, export, plan, inspect, tune, bench):
    app.command()(command)
app.command("eval")(evaluate)
app.add_typer(models, name="models")


@app.callback(invoke_without_command=True)
def overview(context: typer.Context, files: ImportOption = None, wants_version: VersionOption = False) -> None:
    """Plan, train, inspect, run and serve looped (recurrent-depth) transformers."""
    if wants_version:
        print(f"looplm {version('looplm')}")
        raise typer.Exit
    for file in files or ():
        import_file(file)
    if not context.invoked_subcommand:
        print(context.get_help())


def main() -> NoReturn:
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        sys.exit(app(standalone_mode=False, windows_expand_args=False))  # a prompt may hold * or %NAME%
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except LooplmError as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory", 1)
    except typer.Abort as error:
        if isinstance(error.__cause__, EOFError):  # which Typer takes for the user's wish to stop
            _fail(f"a file or a stream ended too early: {error.__cause__}", 1)
        sys.exit(130)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has gone, as `head` does; flushing at exit would fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _fail(message: str, status: int) -> NoReturn:
    note(f"error: {' '.join(message.split())}")
    sys.exit(status)
