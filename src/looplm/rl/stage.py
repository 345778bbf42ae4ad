"""A stage of a run: its settings with every default filled in, its problems, its reward and its schedule."""

from typing import Any

from looplm.rl.problems import Example, Generated, Problems, open_problems
from looplm.rl.recipe import RlRun, RlStage
from looplm.rl.rewards import open_reward
from looplm.solve.solver import SPARE_TOKENS
from looplm.spec import ModelSpec
from looplm.text import Tokenizer
from looplm.train.fitting import fitted
from looplm.train.ranks import Ranks
from looplm.train.schedule import Schedule, default_ramps, filled, scheduled
from looplm.train.settings import Optimising, StageSettings
from looplm.util.errors import LooplmError

_MAX_TOKENS = 512
_DECAY = 0.3  # of the last stage
_NOT_THE_RESULT = {"name", "micro_batch", "recompute", "regather", "task", "validation", "reward"}


def defaults(given: RlStage, spec: ModelSpec, problems: Problems, first: bool, last: bool) -> dict[str, Any]:
    settings = {
        "loops": spec.loops,
        "depth": "fixed",
        "lr": min(1e-3, 8 / spec.width**2),  # 2e-6, as is usual, at a width of 2048
        **default_ramps(given, warms_up=first, decay=_DECAY if last else 0),
        "weight_decay": 0,
        "max_groups": max(64, 8 * given.batch),
        "max_tokens": problems.task.answer_length + SPARE_TOKENS if isinstance(problems, Generated) else _MAX_TOKENS,
    }
    if spec.state_std is not None:
        settings["backprop_loops"] = 8
    return settings


class Stage:
    schedule: Schedule  # once `plan` has made it

    def __init__(self, settings: RlStage, problems: Problems, tokenizer: Tokenizer, order: int, first: int) -> None:
        """`order` is the seed that shuffles the problems, and `first` the place in that order to begin at."""
        self.settings = settings
        self.problems = problems
        self.tokenizer = tokenizer
        self.order = order
        self.first = first
        self.reward = open_reward(settings, problems)
        held_out = settings.validation
        if held_out is None and isinstance(problems, Generated):
            held_out = problems.task
        self.validation = [] if held_out is None else open_problems(held_out, "validation").known

    def plan(self, spec: ModelSpec, run: RlRun, ranks: Ranks, trainable: int | None) -> None:
        """Check every problem, and make the schedule, whose `context` holds the longest prompt and its response."""
        settings = self.settings
        spec.cutoff(settings.exit_threshold)
        examples = [*self.problems.known, *self.validation]
        longest = max(self._length(each, spec.context) for each in examples)
        self.reward.check(examples)
        own = {key: value for key, value in settings if key in Optimising.model_fields and value is not None}
        own |= {"context": min(spec.context, longest + (settings.max_tokens or 0)), "objective": "final"}
        stage = filled(StageSettings(**own, batch=min(settings.batch * settings.group, 1 << 20)), spec, {})
        try:
            fit = ranks.on_first(lambda: fitted(stage, spec, run, ranks, trainable))
        except LooplmError as error:
            raise LooplmError(str(error).replace("a shorter --context", "a lower --max-tokens")) from None
        self.schedule = scheduled(stage.model_copy(update=fit), spec)

    def _length(self, example: Example, context: int) -> int:
        prompt, options = self.request(example)
        try:
            if isinstance(prompt, str):
                ids = self.tokenizer.encode(prompt)
            else:
                variables = {"tools": options["tools"]} if "tools" in options else {}
                ids = self.tokenizer.encode_chat(prompt, **options.get("template_options", {}) | variables)
        except LooplmError as error:
            raise LooplmError(f"{example.place}: {error}") from None
        if len(ids) >= context:
            raise LooplmError(f"{example.place}: {len(ids)} prompt tokens leave no room in the context of {context}")
        return len(ids)

    def request(self, example: Example) -> tuple[Any, dict[str, Any]]:
        """The prompt and the options that go with it, for `LLM.prepare`."""
        prompt = example.prompt
        if not self._is_chat(example):
            if isinstance(prompt, str):
                return prompt, {}
            if "system" in example.fields and len(prompt) == 2 and not example.chat_options:
                return "\n\n".join(message["content"] for message in prompt), {}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return messages, dict(example.chat_options)

    def _is_chat(self, example: Example) -> bool:
        """As in training, a task's prompt and one with a `completion` are raw text. Messages are always a chat."""
        if self.settings.chat is not None:
            return self.settings.chat
        is_raw = isinstance(self.problems, Generated) or isinstance(example.fields.get("completion"), str | int | float)
        return not is_raw and self.tokenizer.has_chat_template

    def options(self, loops: int) -> dict[str, Any]:
        """For `generate`."""
        limits = {"max_tokens": self.settings.max_tokens, "cap_tokens": True}
        return limits | {"loops": loops, "exit_threshold": self.settings.exit_threshold}

    def is_scored_like(self, other: Stage) -> bool:
        return self.problems.fingerprint == other.problems.fingerprint and self.reward.name == other.reward.name

    @property
    def max_groups(self) -> int:
        return self.settings.max_groups or self.settings.batch

    @property
    def identity(self) -> dict[str, Any]:
        """What tells this stage from another's."""
        fields = self.settings.model_dump(mode="json", exclude=_NOT_THE_RESULT)
        return fields | {"data": self.problems.fingerprint, "reward": self.reward.name}
