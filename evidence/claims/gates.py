"""Ouro and MoR: a gate or a router gives the quality of a fixed depth in fewer loops."""

import gc
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from evidence.report import Panel
from evidence.study import Row, Study
from looplm import load
from looplm.data import NO_LOSS
from looplm.evaluate import Loss, Setting

PANELS = [Panel(data, "loss", x) for data in ("text", "Sudoku") for x in ("mean_depth", "microseconds")]


def rows(study: Study, seed: int) -> Iterator[Row]:
    for title, changes in study.settings["panels"].items():
        trained: dict[str, Row] = {}
        for name, variant in study.variants.items():
            after = study.settings["after"].get(name)
            start = after and study.folder(f"{title}, {after}", seed)
            trained[name] = study.train(f"{title}, {name}", seed, changes, variant, start=start)
        measure = partial(_measured, study, seed, title, study.task(changes))
        for row in study.once(study.folder(title, seed).with_suffix(".json"), [trained, study.settings], measure):
            yield row | trained[row["variant"]] | {"panel": title}


def _measured(study: Study, seed: int, title: str, task: str | None) -> list[Row]:
    benchmark = Loss(task or study.books[1], limit=study.settings["windows"])
    models = {name: str(study.folder(f"{title}, {name}", seed)) for name in study.variants}
    found = _on_the_engine(study, benchmark, models)
    for name, thresholds in study.settings["without_skipping"].items():
        line = {"variant": name, "series": f"{name} gate, no loop skipped"}
        found += [line | row for row in _without_skipping(benchmark, models[name], thresholds)]
    return found


def _on_the_engine(study: Study, benchmark: Loss, models: dict[str, str]) -> list[Row]:
    """Only the engine skips the loops of a token that has left. All settings take turns, and the best time counts."""
    points = []
    for name, readouts in study.settings["readouts"].items():
        model = models[name]
        llm = Setting(model, "float32").open()
        benchmark.data(Setting(model))
        points += [
            ({"variant": name, "series": series, "at": value}, llm, Setting(model, "float32", **{option: value}))
            for series, choices in readouts.items()
            for option, values in choices.items()
            for value in values
        ]
    gc.freeze()  # or some points would pay for a sweep of all that training left behind
    for _ in range(study.settings["rounds"]):
        for row, llm, setting in points:
            began = time.process_time()
            (measured,) = benchmark.measure(llm, [setting], 0)
            spent = 1e6 * (time.process_time() - began) / measured.facts["tokens"]
            row |= {"loss": measured.scores[0].value, "mean_depth": measured.mean_depth}
            row["microseconds"] = min(row.get("microseconds", spent), spent)
    gc.unfreeze()
    return [row for row, _, _ in points]


@torch.inference_mode()
def _without_skipping(benchmark: Loss, folder: str, thresholds: list[float]) -> Iterator[Row]:
    """As Ouro's released code does it: every token runs every loop, and the gate only picks the one that is read."""
    model = load(folder, device="cpu")
    depths = [Setting(folder, "float32", loops=loops, device="cpu") for loops in range(1, model.spec.loops + 1)]
    losses = np.stack([each.values for each in benchmark.measure_exact(depths, 0)], 1)  # [token, loop]
    shares = []
    for run in benchmark.data(depths[0]).runs:
        ids = torch.tensor(run.tokens[None, :-1].astype(np.int64))
        shares.append(model(ids, exit_threshold=1).exit_weights[0].numpy()[run.targets != NO_LOSS])
    mass = np.concatenate(shares).cumsum(1)[:, :-1]
    for threshold in thresholds:
        exits = (mass < threshold).sum(1)
        loss = losses[np.arange(len(losses)), exits].mean()
        yield {"at": threshold, "loss": float(loss), "mean_depth": float(exits.mean() + 1)}
