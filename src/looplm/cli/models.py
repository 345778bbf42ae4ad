"""`looplm models`"""

import json
import os
from typing import Annotated, Any

from typer import Argument, Context, Option, Typer

from looplm.cli.output import note, printable
from looplm.cli.settings import JsonOption
from looplm.util.errors import LooplmError
lazy from looplm.checkpoint.drafters import fetch_block_drafter, is_block_drafter
lazy from looplm.checkpoint.locate import BUNDLED
lazy from looplm.checkpoint.opening import open_source
lazy from looplm.llm import LLM
lazy from looplm.llm.inventory import Entry, find_model, list_models, remove_model
lazy from looplm.util.machine import in_words
lazy from looplm.util.tables import print_all, table

models = Typer(rich_markup_mode=None)


@models.callback(invoke_without_command=True)
def overview(context: Context) -> None:
    """List, download and remove models."""
    if not context.invoked_subcommand:
        print(context.get_help())


@models.command("list")
def list_(as_json: JsonOption = False) -> None:
    """Show the downloads and the packed or quantised copies, with their sizes."""
    entries = list_models()
    if as_json:
        for entry in entries:
            print(json.dumps(_as_json(entry)))
    elif entries:
        title = f"{in_words(sum(entry.total_bytes for entry in entries))} on disk"
        print_all([table(title, ["Model", "Size"], [row for entry in entries for row in _rows(entry)])])
    else:
        note("There is no model on disk. `looplm models pull ID` downloads one from Hugging Face.")


@models.command()
def pull(
    model: Annotated[str, Argument(metavar="ID", help="A Hugging Face id, as in owner/name or owner/name:Q8_0.")],
    quantize: Annotated[str | None, Option(help="int8 or int4: also make that quantised copy.")] = None,
) -> None:
    """Download a model, and print its folder or GGUF file."""
    if model in BUNDLED or os.path.exists(os.path.expanduser(model)):
        raise LooplmError(f"{model} is on disk already; pull takes a Hugging Face id, as in owner/name")
    if quantize not in (None, "int8", "int4"):
        raise LooplmError(f"quantize must be int8 or int4, not {quantize!r:.40}")
    is_drafter = is_block_drafter(model)
    if is_drafter and quantize:
        raise LooplmError(f"{model} is a drafter, which is quantised when it is first used; leave out --quantize")
    folder = fetch_block_drafter(model) if is_drafter else open_source(model).folder
    if quantize:
        LLM(folder, quantize=quantize, device="cpu").close()
    note(f"{model} is ready.")
    print(folder)


@models.command()
def remove(
    names: Annotated[list[str], Argument(metavar="MODEL...", help="As `looplm models list` names it.")],
    copies: Annotated[
        bool, Option("--copies", "--quantized", help="Remove only its packed and quantised copies.")
    ] = False,
) -> None:
    """Delete a download, and all that is stored for it. A folder of your own stays."""
    entries = {entry.name: entry for entry in map(find_model, names)}  # a slip in one name removes nothing
    for name, entry in entries.items():
        freed = in_words(remove_model(entry, copies))
        if copies:
            note(f"Removed the copies of {name}: {freed}.")
        elif entry.folders and not entry.download:
            note(f"Removed what was stored for {name}: {freed}. Its folder stays.")
        else:
            note(f"Removed {name}: {freed}.")


def _rows(entry: Entry) -> list[list[str]]:
    name = printable(entry.name)
    if not entry.folders:
        return [[name, in_words(entry.total_bytes)]]
    first = [name, in_words(entry.download_bytes) if entry.download else ""]
    return [first, *([f"  {file.kind}", in_words(file.size)] for file in entry.stored)]


def _as_json(entry: Entry) -> dict[str, Any]:
    return {
        "model": entry.name,
        "bytes": entry.total_bytes,
        "download_bytes": entry.download_bytes,
        "stored": [{"kind": file.kind, "bytes": file.size, "path": str(file.path)} for file in entry.stored],
    }
