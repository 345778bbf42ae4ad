"""The one reader of design files and recipes, for `plan`, `train`, `rl` and `looplm.build`.

A file has three parts, each optional: keys at the top, which describe the model; one table of settings for the whole
run, `[train]` or `[rl]`; and `[[stages]]`. What the settings mean is for the command that runs them. A recipe for
`train` may also list variants and seeds, which other readers pass over.
"""

import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from looplm.util.errors import LooplmError
from looplm.util.files import reading

type Table = dict[str, Any]

MAX_FILE_BYTES = 1 << 20
MAX_STAGES = 100
TRAINING_SIZE = 3  # of a preset that is named without one
TRAINING_VOCAB = 4096  # the least that a new tokenizer aims for, unless the design sets `vocab_size`
DESIGN_SETTINGS = ("size", "vocab_size")  # may be written as settings, though they belong to the design
EXPERIMENT_KEYS = ("seeds", "variants", "sweep", "eval")


@dataclass(frozen=True)
class RecipeFile:
    top: Table = field(default_factory=dict)
    settings: Table = field(default_factory=dict)
    stages: list[Table] = field(default_factory=lambda: [{}])
    experiment: Table = field(default_factory=dict)

    def design(self) -> Table:
        """The keys of the design that this recipe trains, wherever in the file they are written.

        Some designs have weights for each loop, so a new model is built for the depth at which its training ends.
        """
        fields = self.top | {key: self.settings[key] for key in (*DESIGN_SETTINGS, "loops") if key in self.settings}
        if "loops" in self.stages[-1]:
            fields["loops"] = self.stages[-1]["loops"]
        return fields


def read_recipe_file(path: str | os.PathLike[str], table: str = "train") -> RecipeFile:
    """`table` names the table of settings. Every complaint names the file."""
    top = read_toml(path)
    settings = top.pop(table, {})
    stages = top.pop("stages", [{}])
    stages_are_tables = isinstance(stages, list) and all(isinstance(stage, dict) for stage in stages)
    if not isinstance(settings, dict) or not stages_are_tables:
        raise LooplmError(f"{path}: settings go under [{table}], and each stage under [[stages]]")
    if not 1 <= len(stages) <= MAX_STAGES:
        raise LooplmError(f"{path}: a recipe has 1 to {MAX_STAGES} stages")
    experiment = {key: top.pop(key) for key in EXPERIMENT_KEYS if key in top and table == "train"}
    return RecipeFile(top, settings, stages, experiment)


def read_toml(path: str | os.PathLike[str]) -> Table:
    file = Path(path).expanduser()
    with reading(file):
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError("a design file or recipe is at most 1 MiB")
        document = tomllib.loads(content.decode("utf-8-sig"))
        if not document:
            raise ValueError("it is empty")
        return document
