"""A run of GSPO from start to end. `prepare.py` sets it up, and resuming, saving and stopping are the `Session`'s.

A step samples groups of responses on the engine, replays them through the trainer's model for the updates, and copies
the new weights into the engine.
"""

import math
import os
import time
import warnings
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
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
from looplm.train.keeping import Standing
from looplm.train.learner import Diverged, Learner
from looplm.train.logs import Entry
from looplm.train.peft_adapter import save_adapter
from looplm.train.progress import Display
from looplm.train.ranks import Ranks, joined
from looplm.train.session import Session
from looplm.train.unroll import Unrolling
from looplm.util.errors import LooplmError

_STEPS_BETWEEN_VALIDATIONS = 25


@dataclass
class Summary:
    steps: int
    responses: int
    tokens: int  # in those
    seconds: float  # in steps, over every session
    first_reward: float  # the mean over the first tenth of the steps on the last stage's problems
    last_reward: float  # and over the last
    start_validation_reward: float | None  # on the last stage's validation, as the next one is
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
        trainer = Trainer(prepare(open_source(model), read, folder, ranks), folder, ranks, display)
        summary = trainer.finish()
        if trainer.run.lora:
            save_adapter(trainer.model, model, folder.path, ranks)
        return summary


class Trainer(Session):
    def __init__(self, prepared: Prepared, folder: RunFolder, ranks: Ranks, display: Display) -> None:
        run = prepared.run
        self.run = run
        self.model = prepared.model
        self.stages = prepared.stages
        self.record = prepared.record
        self.folder = folder
        self.ranks = ranks
        self.display = display
        self.logs = RewardLogs(folder.path)
        self.schedules = [stage.schedule for stage in self.stages]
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
        return None if self.ranks.index else self._summary()

    def _summary(self) -> Summary:
        entries = list(self.logs.entries())
        if not entries:
            raise LooplmError(f"the run in {self.folder.path} has finished, and its log has been deleted")
        # Rewards are compared only on the problems that the run ends with.
        alike = [number for number, stage in enumerate(self.stages, 1) if stage.is_scored_like(self.stages[-1])]
        rewards = [entry["reward"] for entry in entries if entry["stage"] in alike]
        tenth = math.ceil(len(rewards) / 10)
        return Summary(
            steps=self.steps,
            responses=sum(entry["responses"] for entry in entries),
            tokens=sum(entry["tokens"] for entry in entries),
            seconds=sum(entry["seconds"] for entry in entries),
            first_reward=fmean(rewards[:tenth]),
            last_reward=fmean(rewards[-tenth:]),
            start_validation_reward=entries[0].get("start_validation_reward"),
            validation_reward=entries[-1].get("validation_reward"),
        )

    def _state(self) -> dict[str, Tensor]:
        return super()._state() | {"problems drawn": self.drawn}

    def _restore(self, step: int) -> None:
        super()._restore(step)
        self._update_sampler()

    @property
    def _validates(self) -> bool:
        return any(stage.validation for stage in self.stages)

    def _standing(self, entry: Entry, index: int) -> Standing | None:
        if "validation_reward" not in entry:
            return None
        first = next(number for number, stage in enumerate(self.stages, 1) if stage.is_scored_like(self.stages[index]))
        return Standing(-entry["validation_reward"], f"the reward of stage {first}")

    def _introduce(self, index: int) -> None:
        stage = self.stages[index]
        settings = stage.settings
        size = f"{settings.batch} groups of {settings.group} responses, each of up to {settings.max_tokens} tokens"
        work = f"{settings.steps} steps of {size}; {stage.problems.name}; reward {stage.reward.name}"
        self.display.note(self._stage_title(index) + work)

    def _update_sampler(self) -> None:
        self.sampler.llm.update(partial(lora.merged, self.model))

    def _step(self, step: int, index: int, stage_step: int, /) -> Entry:
        stage = self.stages[index]
        loops = stage.schedule.draw_depth(stage_step, self.run.seed, index)
        lr = stage.schedule.rate(stage_step)
        entry: Entry = {"step": step, "stage": index + 1, "loops": loops, "lr": lr}
        if step == 1 and self.stages[-1].validation:  # the last stage's, since it is set beside the run's result
            entry["start_validation_reward"] = self.sampler.validate(self.stages[-1])
            whose = " in the last stage" if len(self.stages) > 1 else ""
            self.display.note(f"before the first step: validation reward {entry['start_validation_reward']:.3f}{whose}")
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
        interval = self.run.eval_every or max(_STEPS_BETWEEN_VALIDATIONS, self.steps // 10)
        if stage.validation and (step % interval == 0 or stage_step == stage.settings.steps - 1):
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
        parts = [self._batches(stage, list(chain.from_iterable(groups[first::count]))) for first in range(count)]
        if self.learner.shards:
            self.learner.shards.regather = schedule.regather
        later = [batch for part in parts[1:] for batch in part]
        if later:  # their old policy must be read before the first update changes it
            self.learner.measure(objective.remember, later)
        updates = [self.learner.step(objective, part, lr, schedule.weight_decay, schedule.clip) for part in parts]
        means = {key: fmean(each[key] for each in updates) for key in ("objective", "clipped", "gradient_norm")}
        return means | {"replay_error": updates[0]["replay_error"]}

    def _batches(self, stage: Stage, rollouts: list[Rollout]) -> list[Batch]:
        """This rank's share. Neighbours have a prompt in common. A rank with none has one that counts for nothing."""
        ranks = self.ranks
        spec = self.model.spec
        room = stage.schedule.micro_batch * stage.schedule.context  # the tokens that fit
        rows = stage.settings.micro_batch or max(1, room // max(len(each.tokens) for each in rollouts))
        count = ranks.count * math.ceil(len(rollouts) / rows / ranks.count)
        parts = [rollouts[n * len(rollouts) // count : (n + 1) * len(rollouts) // count] for n in range(count)]
        return [
            Batch(part or [replace(rollouts[0], count=0)], bool(spec.state_std), ranks.device, spec.prefix_lm)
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
