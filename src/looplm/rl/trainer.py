"""A run of GSPO from start to end. `prepare.py` sets it up, and resuming, saving and stopping are the `Session`'s.

A step samples groups of responses on the engine, replays them through the trainer's model for the updates, and copies
the new weights into the engine.
"""

import math
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NoReturn

import torch
from torch import Tensor

from looplm.checkpoint.opening import open_source
from looplm.llm import LLM
from looplm.rl.gspo import Gspo
from looplm.rl.logs import RewardLogs
from looplm.rl.prepare import Prepared, prepare
from looplm.rl.recipe import read_recipe
from looplm.rl.replay import Batch, Rollout
from looplm.rl.sampler import Sampler, Scored
from looplm.rl.stage import Stage
from looplm.train import inheriting, lora
from looplm.train.fitting import compute_dtype
from looplm.train.folder import RunFolder
from looplm.train.learner import Diverged, Learner
from looplm.train.logs import Entry
from looplm.train.progress import Display
from looplm.train.ranks import Ranks, joined
from looplm.train.session import Session
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError


@dataclass
class Summary:
    steps: int
    responses: int
    tokens: int  # in those
    seconds: float  # in steps, over every session
    first_reward: float  # the mean over the first tenth of the steps
    last_reward: float  # and over the last
    start_validation_reward: float | None
    validation_reward: float | None


def reinforce(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Summary | None:
    """Train a MODEL by GSPO into the folder `out`, or go on with the same run there.

    For `settings`, see `recipe.py`. Under torchrun, only the first rank gets the summary.
    """
    if str(model).lower().endswith(".toml"):
        raise LooplmError(f"rl starts from a trained MODEL; give {model} as --recipe")
    read = read_recipe(recipe, settings)
    with joined(read.run.device) as ranks, warnings.catch_warnings(action="ignore" if ranks.index else None):
        display = Display(quiet or ranks.index > 0, "reward")
        folder = RunFolder(out, ranks)
        return Trainer(prepare(open_source(model), read, folder, ranks), folder, ranks, display).finish()


class Trainer(Session):
    def __init__(self, prepared: Prepared, folder: RunFolder, ranks: Ranks, display: Display) -> None:
        self.run = run = prepared.run
        self.model = prepared.model
        self.stages = prepared.stages
        self.record = prepared.record
        self.folder = folder
        self.ranks = ranks
        self.display = display
        self.logs = RewardLogs(folder.path)
        self.steps = sum(stage.settings.steps for stage in self.stages)
        self.drawn = torch.zeros((), dtype=torch.long)  # problems; a tensor, so that it is saved with the state

        dtype = compute_dtype(run, ranks)
        device = run.device if ranks.count == 1 else ranks.device  # "auto" may find the CPU better for the engine
        llm = LLM(self.model, dtype, device=device, cache_bytes=run.cache_bytes or ranks.free_memory() // 4)
        llm.engine.prefixes.limit = llm.engine.budget  # so that even the longest prompt stays for its whole group
        self.sampler = Sampler(llm, ranks, run.seed)
        parameters = sum(map(Tensor.numel, self.model.parameters()))
        if run.lora:
            lora.add_factors(self.model, run.lora, run.seed)
        self.learner = Learner(self.model, ranks, muon=run.uses_muon, dtype=dtype, shard=run.shard)

        precision = str(dtype).removeprefix("torch.")
        if ranks.count > 1:
            precision += f" on each of {ranks.count} ranks"
        display.note(f"{parameters:,} parameters; {precision}. Running on {llm.running_on}.")
        kept = inheriting.describe(self.record["inherited"])
        if kept:
            display.note(f"From the run that made MODEL: {kept}.")

    def finish(self) -> Summary | None:
        self._run()
        if self.ranks.index:
            return None
        entries = list(self.logs.entries())
        tenth = math.ceil(len(entries) / 10)
        return Summary(
            steps=self.steps,
            responses=sum(entry["responses"] for entry in entries),
            tokens=sum(entry["tokens"] for entry in entries),
            seconds=sum(entry["seconds"] for entry in entries),
            first_reward=fmean(entry["reward"] for entry in entries[:tenth]),
            last_reward=fmean(entry["reward"] for entry in entries[-tenth:]),
            start_validation_reward=entries[0].get("start_validation_reward"),
            validation_reward=entries[-1].get("validation_reward"),
        )

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | {"problems drawn": self.drawn}

    def _remaining(self, done: int) -> Iterator[tuple[int, int, int]]:
        """(step from 1, stage, step in the stage from 0)."""
        if 0 < done < self.steps:
            self._update_sampler()
        before = 0
        for index, stage in enumerate(self.stages):
            steps = range(max(0, done - before), stage.settings.steps)
            if steps:
                self._introduce(index, stage)
            yield from ((before + own + 1, index, own) for own in steps)
            before += stage.settings.steps

    def _introduce(self, index: int, stage: Stage) -> None:
        settings = stage.settings
        name = f" ({settings.name})" if settings.name else ""
        title = f"Stage {index + 1}{name}: " if len(self.stages) > 1 else ""
        size = f"{settings.batch} groups of {settings.group} responses, each of up to {settings.max_tokens} tokens"
        self.display.note(f"{title}{settings.steps} steps of {size}; {stage.problems.name}; reward {stage.reward.name}")

    def _update_sampler(self) -> None:
        self.sampler.llm.update(partial(lora.merged, self.model))

    def _step(self, step: int, index: int, own: int) -> Entry:
        stage = self.stages[index]
        loops = stage.schedule.draw_depth(own, self.run.seed, index)
        lr = stage.schedule.rate(own)
        entry: Entry = {"step": step, "stage": index + 1, "loops": loops, "lr": lr}
        if step == 1 and stage.validation:
            entry["start_validation_reward"] = self.sampler.validate(stage)
            self.display.note(f"before the first step: validation reward {entry['start_validation_reward']:.3f}")
        began = time.perf_counter()
        try:
            groups = self.sampler.collect(stage, stage.first + int(self.drawn), loops)
        except LooplmError as error:
            self._give_up(f"step {step}", error, step - 1, index)
        self.drawn += len(groups)
        entry |= _figures(groups) | {"sampling_seconds": time.perf_counter() - began}
        entry |= self._learn(stage, [group.rollouts for group in groups if group.rollouts], loops, lr)
        self._update_sampler()
        seconds = time.perf_counter() - began
        entry |= {"seconds": seconds, "tokens_per_second": entry["tokens"] / seconds, "time": time.time()}
        due = step % (self.run.eval_every or max(25, self.steps // 10)) == 0 or own == stage.settings.steps - 1
        if due and stage.validation:
            try:
                entry["validation_reward"] = self.sampler.validate(stage)
            except LooplmError as error:
                self._log(self.logs.write, entry)
                self._give_up("validation", error, step, index)
            self.display.note(f"step {step}: validation reward {entry['validation_reward']:.3f}")
        return entry

    def _give_up(self, where: str, error: LooplmError, done: int, index: int) -> NoReturn:
        """The weights are still those of step `done`, so no work is lost."""
        if done > self.ranks.on_first(self.folder.saved_step):
            self._save(done, index)
        raise LooplmError(f"{where}: {error}{self.folder.what_is_left()}") from error.__cause__

    def _learn(self, stage: Stage, groups: list[list[Rollout]], loops: int, lr: float) -> Entry:
        settings = stage.settings
        schedule = stage.schedule
        count = min(settings.updates, len(groups))
        how = Unrolling(loops, schedule.backprop_loops, schedule.recompute)
        objective = Gspo(how, settings.exit_threshold, settings.temperature, settings.clip_low, settings.clip_high)
        parts = [self._batches(stage, [each for group in groups[n::count] for each in group]) for n in range(count)]
        if self.learner.shards:
            self.learner.shards.regather = schedule.regather
        later = [batch for part in parts[1:] for batch in part]
        if later:
            self.learner.measure(objective.remember, later)
        updates = [self.learner.step(objective, part, lr, schedule.weight_decay, schedule.clip) for part in parts]
        means = {key: fmean(each[key] for each in updates) for key in ("objective", "clipped", "gradient_norm")}
        return means | {"replay_error": updates[0]["replay_error"]}

    def _batches(self, stage: Stage, rollouts: list[Rollout]) -> list[Batch]:
        """This rank's share. Neighbours have a prompt in common. A rank with none has one that counts for nothing."""
        ranks = self.ranks
        room = stage.schedule.micro_batch * stage.schedule.context  # the tokens that fit
        rows = stage.settings.micro_batch or max(1, room // max(len(each.tokens) for each in rollouts))
        count = ranks.count * math.ceil(len(rollouts) / rows / ranks.count)
        parts = [rollouts[n * len(rollouts) // count : (n + 1) * len(rollouts) // count] for n in range(count)]
        return [
            Batch(part or [replace(rollouts[0], count=0)], bool(self.model.spec.state_std), ranks.device)
            for part in parts[ranks.index :: ranks.count]
        ]

    def _memory_advice(self, index: int) -> str:
        return "try a smaller --micro-batch or --cache-bytes, or --recompute; the run resumes with them"

    def _check(self, index: int) -> None:
        try:
            self.sampler.llm.generate([0], max_tokens=1)
        except LooplmError:
            raise Diverged from None


def _figures(groups: list[Scored]) -> Entry:
    """Over all that were sampled, the groups that were dropped too."""
    rewards = [each for group in groups for each in group.rewards]
    tokens = sum(group.tokens for group in groups)
    return {
        "reward": fmean(rewards),
        "responses": len(rewards),
        "tokens": tokens,
        "useful": fmean(bool(group.rollouts) for group in groups),
        "response_tokens": tokens / len(rewards),
        "truncated": sum(group.truncated for group in groups) / len(rewards),
        "mean_depth": sum(group.loops for group in groups) / tokens,
        "entropy": sum(group.surprise for group in groups) / tokens,
    }
