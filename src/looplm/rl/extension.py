"""What a run takes over when its MODEL is the folder of an earlier run of RL. A setting that is given comes first.

On problems that the earlier run had, the new one is an extension: it keeps that run's settings and validation, and
draws the problems that would have come next.
"""

import os
from pathlib import Path

from looplm.rl.problems import Problems, names_a_task
from looplm.rl.recipe import Recipe, RlStage
from looplm.rl.rewards import open_reward
from looplm.spec.recipe_file import Table
from looplm.tasks import TASKS
from looplm.train.inheriting import left_open
from looplm.train.logs import Logs
from looplm.train.record import Inherited, RunRecord, chosen_settings, stage_settings
from looplm.util.errors import LooplmError

OPTIMIZER_PREFIX = "gspo with "  # in a record, which tells a run of RL from one of `train`
_DEPTH = ("loops", "depth", "max_loops", "backprop_loops", "exit_threshold")  # the model's, so kept on any problems
_NEVER_KEPT = ("steps", "warmup", "decay", "data", "reward")


def is_rl(record: RunRecord) -> bool:
    return str(record["identity"].get("optimizer")).startswith(OPTIMIZER_PREFIX)


def inherit(recipe: Recipe, problems: list[Problems], earlier: RunRecord | None) -> Inherited:
    """The settings that `recipe`, whose stages have these `problems`, leaves open and the `earlier` run settles."""
    if not earlier or not is_rl(earlier):
        return Inherited(run={}, stages=[{} for _ in recipe.stages])
    numbers = range(1, len(earlier["defaults"]) + 1)
    number_of = {stage_settings(earlier, number)["data"]: number for number in numbers}
    run: Table = {}
    if problems[0].fingerprint in number_of:
        identity = earlier["identity"]
        run = {"seed": identity["seed"]}
        if "lora" not in recipe.run.model_fields_set:
            run |= {"lora": identity["lora"], "optimizer": identity["optimizer"].removeprefix(OPTIMIZER_PREFIX)}
    stages = []
    for stage, own in zip(recipe.stages, problems, strict=True):
        if own.fingerprint in number_of:
            offered = _extending(stage, own, earlier, number_of[own.fingerprint])
        else:
            offered = {key: value for key, value in chosen_settings(earlier, numbers[-1]).items() if key in _DEPTH}
        for given, dependent in (("loops", "max_loops"), ("batch", "max_groups")):
            if given in stage.model_fields_set:
                offered.pop(dependent, None)
        if recipe.run.model_fields_set & {"lora", "optimizer"}:
            offered.pop("lr", None)
        stages.append(left_open(offered, stage))
    return Inherited(run=left_open(run, recipe.run), stages=stages)


def _extending(stage: RlStage, problems: Problems, earlier: RunRecord, number: int) -> Table:
    offered = {key: value for key, value in chosen_settings(earlier, number).items() if key not in _NEVER_KEPT}
    if "extra_data" in earlier:
        offered |= earlier["extra_data"][number - 1]
    reward = stage_settings(earlier, number)["reward"]
    if reward in ("maths", "code"):
        offered["reward"] = reward
    elif stage.reward is None and not (reward in TASKS and open_reward(stage, problems).name == reward):
        # A folder may come from anyone, so no code is run because it says so.
        raise LooplmError(f"MODEL learned these problems from the function {reward!r:.40}; give --reward FILE.py:NAME")
    return offered


def validation_to_keep(stage: RlStage) -> Table:
    """For the record, so that an extension holds the same problems out, from whichever folder it is run."""
    if stage.validation is None:
        return {}
    name = str(stage.validation)
    is_file = os.path.exists(name) and not names_a_task(name)
    return {"validation": os.path.abspath(name) if is_file else name}


def problems_drawn(folder: Path, earlier: RunRecord) -> dict[str, int]:
    """How far the run in `folder`, and those before it, have gone in each order of problems."""
    before = earlier.get("problems_drawn", {})
    drawn = dict(before)
    if not is_rl(earlier):
        return drawn
    entries = list(Logs(folder).entries())
    total = 0  # a run's stages share one count
    for number in range(1, len(earlier["defaults"]) + 1):
        settings = stage_settings(earlier, number)
        if entries:
            total += sum(each["responses"] for each in entries if each["stage"] == number) // settings["group"]
        else:  # the log is gone, so take the most that it can have been
            total += settings["steps"] * settings["max_groups"]
        order, first = order_of(settings["data"], before, earlier["identity"]["seed"])
        drawn[f"{order} {settings['data']}"] = first + total
    return drawn


def order_of(fingerprint: str, drawn: dict[str, int], seed: int) -> tuple[int, int]:
    """The seed that orders these problems, and how many of that order earlier runs have had."""
    for key, count in drawn.items():
        order, _, name = key.partition(" ")
        if name == fingerprint and order.isdecimal():
            return int(order), count
    return seed, 0
