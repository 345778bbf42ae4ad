"""A stage with every default filled in, and its problems checked. Whatever can be refused is refused here."""

from dataclasses import dataclass, field
from typing import Any

from looplm.rl.problems import Example, Generated, Problems, open_problems
from looplm.rl.recipe import RlRun, RlStage
from looplm.rl.rewards import Reward, open_reward
from looplm.solve.solver import SPARE_TOKENS
from looplm.spec import ModelSpec
from looplm.text import Tokenizer
from looplm.train.fitting import fitted
from looplm.train.ranks import Ranks
from looplm.train.schedule import Schedule, filled, scheduled
from looplm.train.settings import Optimising, StageSettings
from looplm.util.errors import LooplmError

_MAX_TOKENS = 512
_NOT_THE_RESULT = {"name", "micro_batch", "recompute", "regather", "task", "validation", "reward"}


def defaults(given: RlStage, spec: ModelSpec, problems: Problems, first: bool, last: bool) -> dict[str, Any]:
    warmup = min(0.03 * first, 1 - (given.decay or 0))
    return {
        "loops": spec.loops,
        "depth": "fixed",
        "lr": min(1e-3, 8 / spec.width**2),  # 2e-6, as is usual, at a width of 2048
        "warmup": warmup,
        "decay": min(0.3 * last, 1 - (warmup if given.warmup is None else given.warmup)),
        "weight_decay": 0,
        "max_groups": max(64, 8 * given.batch),
        "max_tokens": problems.task.answer_length + SPARE_TOKENS if isinstance(problems, Generated) else _MAX_TOKENS,
    } | ({} if spec.state_std is None else {"backprop_loops": 8})


@dataclass
class Stage:
    settings: RlStage
    problems: Problems
    tokenizer: Tokenizer
    reward: Reward = field(init=False)
    validation: list[Example] = field(init=False)
    schedule: Schedule = field(init=False)

    def __post_init__(self) -> None:
        self.reward, held = open_reward(self.settings, self.problems), self.settings.validation
        held = self.problems.task if held is None and isinstance(self.problems, Generated) else held
        self.validation = [] if held is None else open_problems(held, "validation").known

    def plan(self, spec: ModelSpec, run: RlRun, ranks: Ranks, trainable: int | None) -> None:
        """Make the schedule, whose `context` holds the longest prompt and its response."""
        settings = self.settings
        spec.cutoff(settings.exit_threshold)
        longest = max(self._length(each, spec.context) for each in [*self.problems.known, *self.validation])
        own = {key: value for key, value in settings if key in Optimising.model_fields and value is not None}
        own |= {"context": min(spec.context, longest + (settings.max_tokens or 0)), "objective": "final"}
        stage = filled(StageSettings(**own, batch=min(settings.batch * settings.group, 1 << 20)), spec, {})
        try:
            fit = ranks.on_first(lambda: fitted(stage, spec, run, ranks, trainable))
        except LooplmError as error:
            raise LooplmError(str(error).replace("a shorter --context", "a lower --max-tokens")) from None
        self.schedule = scheduled(stage.model_copy(update=fit), spec)

    def _length(self, example: Example, context: int) -> int:
        self.reward.check(example)
        try:
            prompt = self.prompt(example)
            length = len(
                self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.encode_chat(prompt)
            )
        except LooplmError as error:
            raise LooplmError(f"{example.place}: {error}") from None
        if length >= context:
            raise LooplmError(f"{example.place}: {length} prompt tokens leave no room in the context of {context}")
        return length

    def prompt(self, example: Example) -> Any:
        """As in training, a task's prompt and one with a `completion` are raw text, and any other is a chat's."""
        chat, fields = self.settings.chat, example.fields
        if chat is None:
            raw = isinstance(self.problems, Generated) or "completion" in fields
            chat = not raw and bool(self.tokenizer.files.templates)
        if not chat or not isinstance(example.prompt, str):
            return example.prompt
        system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
        return [*system, {"role": "user", "content": example.prompt}]

    def options(self, loops: int) -> dict[str, Any]:
        """For `generate`."""
        limits = {"max_tokens": self.settings.max_tokens, "cap_tokens": True}
        return limits | {"loops": loops, "exit_threshold": self.settings.exit_threshold}

    @property
    def max_groups(self) -> int:
        return self.settings.max_groups or self.settings.batch

    @property
    def identity(self) -> dict[str, Any]:
        """What tells this stage from another's."""
        fields = self.settings.model_dump(mode="json", exclude=_NOT_THE_RESULT)
        return fields | {"data": self.problems.fingerprint, "reward": self.reward.name}
