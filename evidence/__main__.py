"""python -m evidence NAME: trains and measures one claim's models. The same command again resumes."""

import argparse
import importlib
import json
import math
import sys
import warnings
from pathlib import Path

lazy import torch

from looplm.cli.output import note
from looplm.util.errors import LooplmError
lazy from evidence import report
lazy from evidence.study import Row, Study
lazy from looplm.util.atomic import replacing, require_unused
lazy from looplm.util.tables import print_all

RECIPES = Path(__file__).parent / "recipes"
NAMES = sorted(path.stem for path in RECIPES.glob("*.toml"))
FORMAT_VERSION = 1


def run(name: str, out: Path, data: list[str], seeds: int | None, scale: float, recipe: Path, as_json: bool) -> None:
    claim = importlib.import_module(f"evidence.claims.{name.replace('-', '_')}")
    study = Study(recipe, out, data, scale)
    mark = out / f".{name}"  # says that the folder is this claim's
    if not mark.exists():
        require_unused(out, folder=True)
        out.mkdir(parents=True, exist_ok=True)
        mark.touch()
    torch.set_num_threads(1)  # a second would hardly help at these widths, and its spinning would count as work
    rows: list[Row] = []
    results = {"format_version": FORMAT_VERSION, "name": name, "scale": scale, "torch": torch.__version__, "rows": rows}
    for seed in range(seeds or study.settings["seeds"]):
        rows.extend(claim.rows(study, seed))
        one_row_a_line = json.dumps(results).replace("{", "\n{").lstrip() + "\n"
        with replacing(out / f"{name}.json") as file:
            file.write_text(one_row_a_line, "utf-8")
        report.plot(claim.PANELS, rows, out / f"{name}.png")
    if as_json:
        print(json.dumps(results))
    else:
        print_all(report.tables(claim.PANELS, rows))
    note(f"wrote {out / name}.json and .png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m evidence", description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--data", action="append", default=[], help="text files; the shortest is held out")
    parser.add_argument("--out", type=Path, help="by default runs/NAME")
    parser.add_argument("--seeds", type=int, help="how many; by default the recipe's")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the length of every run")
    parser.add_argument("--recipe", type=Path, help="a changed copy of evidence/recipes/NAME.toml")
    parser.add_argument("--json", action="store_true", help="print the rows, and not the tables")
    given = parser.parse_args(arguments)
    if not 0 < given.scale < math.inf or (given.seeds is not None and given.seeds < 1):
        parser.error("--scale and --seeds must be above 0")
    out = given.out or Path("runs", given.name)
    recipe = given.recipe or RECIPES / f"{given.name}.toml"
    try:
        run(given.name, out, given.data, given.seeds, given.scale, recipe, given.json)
    except (LooplmError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    main()
