"""A recipe's variants, each trained by `looplm.train` in a folder of its own, and measured once."""

import json
import re
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from looplm.checkpoint.model import build
from looplm.cli.output import note
from looplm.data import train_tokenizer
from looplm.data.sources import Files, open_sources
from looplm.evaluate import Accuracy, Loss, grid, sweep
from looplm.plan import parameters
from looplm.plan.text import design_file
from looplm.spec import ModelSpec, design
from looplm.spec.recipe_file import read_toml
from looplm.train import train
from looplm.util.atomic import creating, replacing
from looplm.util.errors import LooplmError
from looplm.util.files import read_json

type Row = dict[str, Any]
type Table = dict[str, Any]  # a design's fields, and the trainer's settings under "train"

_REPORTED = ("loops", "exit_threshold", "mean_depth", "loss", "bits_per_byte", "accuracy", "problems")


class Study:
    """The recipe is an ordinary one, with `[variants.NAME]` tables that change it and a `[study]` table."""

    def __init__(self, recipe: Path, out: Path, data: list[str], scale: float = 1) -> None:
        """`scale` multiplies the length of every run."""
        self.base = read_toml(recipe)
        for table in ("train", "study", "variants"):
            if table not in self.base:
                raise LooplmError(f"{recipe} has no [{table}] table")
        self.settings: dict[str, Any] = self.base.pop("study")
        self.variants: dict[str, Table] = self.base.pop("variants")
        self.out = out
        self.scale = scale
        self._data = data

    @cached_property
    def books(self) -> tuple[list[str], str]:
        """The files to train on, and the shortest, which is held out for the test."""
        sources = open_sources(self._data)[0] if self._data else []
        paths = sorted({path.resolve() for source in sources if isinstance(source, Files) for path in source.paths})
        if len(paths) < 2:
            raise LooplmError("this run needs --data with two text files or more, since one is held out")
        held = min(paths, key=lambda path: path.stat().st_size)
        return [str(path) for path in paths if path != held], str(held)

    @cached_property
    def tokenizer(self) -> str:
        """A MODEL that holds the one tokenizer which all variants share."""
        words = self.base["vocab_size"]
        folder = self.out / f"tokenizer-{words}"
        if not folder.exists():
            model = build("vanilla", size=1, vocab_size=words)
            model.companions = train_tokenizer(self.books[0], words)
            with creating(folder, folder=True) as partial:
                model.save(partial)
        return str(folder)

    def spec(self, *changes: Table) -> ModelSpec:
        fields = {key: value for table in (self.base, *changes) for key, value in table.items() if key != "train"}
        return design(fields.pop("preset", "vanilla"), **fields)

    def training(self, *changes: Table) -> dict[str, Any]:
        """The trainer's settings. A recipe that names no data trains on the books."""
        settings = {key: value for table in (self.base, *changes) for key, value in table.get("train", {}).items()}
        settings["steps"] = max(1, round(settings["steps"] * self.scale))
        return settings if "data" in settings else settings | {"data": self.books[0], "tokenizer": self.tokenizer}

    def task(self, changes: Table) -> str | None:
        """The generated task that a panel's `changes` train on, or None for the books."""
        task: str | None = changes.get("train", {}).get("data")
        return task

    def folder(self, name: str, seed: int) -> Path:
        return self.out / re.sub(r"\W+", "-", name.lower()).strip("-") / f"seed-{seed}"

    def run(
        self, name: str, seed: int, measure: Callable[[str], list[Row]], *changes: Table, start: Path | None = None
    ) -> list[Row]:
        """Train, and give what `measure` finds in the result."""
        facts = self.train(name, seed, *changes, start=start)
        folder = self.folder(name, seed)
        found = self.once(folder.with_suffix(".measured.json"), [facts, self.settings], lambda: measure(str(folder)))
        return [facts | row for row in found]

    def train(self, name: str, seed: int, *changes: Table, start: Path | None = None) -> Row:
        """The changed design, or else the model `start` with the changed settings."""
        folder = self.folder(name, seed)
        settings = {"seed": seed} | self.training(*changes)
        spec = self.spec(*changes)
        recipe = design_file(spec, settings)

        def trained() -> Row:
            note(f"{name}, seed {seed}")
            file = self.out / "design.toml"
            file.write_text(design_file(spec, {}), "utf-8")
            options = settings | {"tokenizer": None} if start else settings  # a MODEL has its own
            began = time.process_time()
            summary = train(start or file, folder, sample=False, **options)
            assert summary
            seconds = time.process_time() - began  # with any compiling, and without the time before a resume
            return {"steps": summary.steps, "training_tokens": summary.tokens, "training_seconds": seconds}

        facts = {"variant": name, "seed": seed, "parameters": parameters(spec).total}
        return facts | self.once(folder.with_suffix(".trained.json"), recipe, trained)

    def once(self, file: Path, inputs: Any, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, kept in `file` for as long as `inputs` stay the same."""
        kept = read_json(file) if file.exists() else {}
        if kept.get("inputs") == inputs:
            return kept["result"]
        file.parent.mkdir(parents=True, exist_ok=True)
        result = compute()
        with replacing(file) as partial:
            partial.write_text(json.dumps({"inputs": inputs, "result": result}), "utf-8")
        return result

    def loss(self, model: str, task: str | None = None, **choices: Any) -> list[Row]:
        """On the held-out book or a task's test problems, at each of `choices`."""
        return _reports(Loss(task or self.books[1], limit=self.settings["windows"]), model, choices)

    def accuracy(self, model: str, task: str) -> list[Row]:
        return _reports(Accuracy(task.removeprefix("task:"), self.settings["problems"]), model, {})


def _reports(benchmark: Accuracy | Loss, model: str, choices: dict[str, Any]) -> list[Row]:
    reports = sweep(benchmark, grid(model, **choices), generated_tokens=0)
    return [{key: report[key] for key in _REPORTED if report.get(key) is not None} for report in reports]
