"""Samples groups of responses on the engine, scores them, and goes on until enough of the groups disagree."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import torch.distributed as dist

from looplm.llm import LLM
from looplm.model.noise import position_key
from looplm.rl.problems import Example
from looplm.rl.replay import Rollout
from looplm.rl.stage import Stage
from looplm.solve.groups import UNFILTERED, Group, complete
from looplm.train.ranks import Ranks
from looplm.util.errors import LooplmError

_VALIDATION_PROBLEMS = 256


@dataclass
class Scored:
    """A group. It keeps its rollouts only if their rewards differ: otherwise every advantage is 0."""

    rewards: list[float]
    rollouts: list[Rollout]
    tokens: int  # these four are sums over its responses
    loops: int
    truncated: int
    surprise: float


@dataclass
class Sampler:
    llm: LLM
    ranks: Ranks
    seed: int

    def collect(self, stage: Stage, first: int, loops: int) -> list[Scored]:
        """Dynamic sampling, from problem `first` on. Every rank gets all groups, the same for any number of ranks."""
        groups: list[Scored] = []
        wanted = stage.settings.batch
        found = 0  # groups that disagree
        while found < wanted and len(groups) < stage.max_groups:
            # As many as should give the rest, at the share that has disagreed so far.
            count = math.ceil((wanted - found) * (len(groups) + 1) / (found + 1))
            count = min(count, stage.max_groups - len(groups))
            start = first + len(groups)
            groups += self._shared(lambda own: self._sample(stage, own, loops), range(start, start + count))
            found = sum(bool(group.rollouts) for group in groups)
        if not found:
            raise LooplmError(_nothing_to_learn(groups, stage))
        return groups

    def _sample(self, stage: Stage, indices: Sequence[int], loops: int) -> list[Scored]:
        examples = [stage.problems.example(index, stage.order) for index in indices]
        options = UNFILTERED | {"temperature": stage.settings.temperature, "logprobs": 0} | stage.options(loops)
        samples = range(stage.settings.group)
        groups = []
        for index, example in zip(indices, examples, strict=True):
            prompt, own = stage.request(example)
            groups.append(Group(self.llm, prompt, samples, seed=position_key(self.seed, index, -1), **options | own))
        complete(self.llm, groups)
        # Equal responses to a prompt are scored once.
        texts = list(dict.fromkeys((n, each.result.text) for n, group in enumerate(groups) for each in group.samples))
        rewards = dict(zip(texts, stage.reward([(examples[n], text) for n, text in texts]), strict=True))
        return [
            self._scored(group, [rewards[n, each.result.text] for each in group.samples])
            for n, group in enumerate(groups)
        ]

    def _scored(self, group: Group, rewards: list[float]) -> Scored:
        rollouts = [Rollout.of(each) for each in group.samples]
        distinct: dict[int | bytes, Rollout] = {}
        if max(rewards) > min(rewards):
            mean = fmean(rewards)
            spread = pstdev(rewards)
            for rollout, reward in zip(rollouts, rewards, strict=True):
                rollout.advantage = (reward - mean) / spread
                key = rollout.sample if self.llm.spec.state_std else rollout.tokens.tobytes()  # equal ones run once
                if key in distinct:
                    distinct[key].count += 1
                else:
                    distinct[key] = rollout
        results = [each.result for each in group.samples]
        return Scored(
            rewards=rewards,
            rollouts=list(distinct.values()),
            tokens=sum(len(result.token_ids) for result in results),
            loops=sum(sum(result.loops) for result in results),
            truncated=sum(result.finish_reason == "length" for result in results),
            surprise=-sum(each.sampled * each.response_tokens for each in rollouts),
        )

    def validate(self, stage: Stage) -> float:
        """The mean reward of greedy answers."""

        def answer(examples: Sequence[Example]) -> list[float]:
            options: dict[str, Any] = UNFILTERED | {"temperature": 0, "seed": 0} | stage.options(stage.schedule.loops)
            requests = map(stage.request, examples)
            results = self.llm.complete([self.llm.prepare(prompt, **options | own) for prompt, own in requests])
            return stage.reward([(each, result.text) for each, result in zip(examples, results, strict=True)])

        return fmean(self._shared(answer, stage.validation[:_VALIDATION_PROBLEMS]))

    def _shared[T](self, work: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
        """Each rank does a part. All get the whole, in order, or else the first complaint."""
        count = self.ranks.count
        if count == 1:
            return work(items)
        own: list[T] | LooplmError
        try:
            own = work(items[self.ranks.index :: count])
        except LooplmError as error:
            own = error
        parts: list[Any] = [None] * count
        dist.all_gather_object(parts, own)
        for part in parts:
            if isinstance(part, LooplmError):
                raise part
        return [parts[place % count][place // count] for place in range(len(items))]


def _nothing_to_learn(groups: list[Scored], stage: Stage) -> str:
    rewards = {group.rewards[0] for group in groups}
    cut = sum(group.truncated for group in groups) / sum(len(group.rewards) for group in groups)
    if rewards == {0}:
        what = "all wrong"
        advice = "easier problems, a larger --group, or supervised training first"
        if cut > 0.1:
            advice = f"a larger --max-tokens ({cut:.0%} of the responses were cut off), {advice}"
    elif rewards == {1}:
        what = "all right"
        advice = "harder problems"
    else:
        what = "all right or all wrong" if rewards == {0, 1} else "rewarded alike throughout"
        advice = "a higher --temperature or a larger --group"
    size = f"each of {len(groups)} groups of {stage.settings.group} responses"
    return f"{size} was {what}, so there is nothing to learn from; try {advice}"
