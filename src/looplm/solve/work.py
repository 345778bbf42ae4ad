"""The work on one problem: what it may still spend, and its trace.

A plan is a generator. It yields the groups that it waits for, so that all problems' share the engine's passes.
"""

import math
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from looplm.model.noise import position_key
from looplm.solve.answers import final_answer
from looplm.solve.groups import Group
from looplm.solve.trace import Solution, Step
from looplm.tasks import Task
from looplm.util.errors import LooplmError
lazy from looplm.llm import LLM

type Plan[T] = Generator[list[Group], None, T]
type Job = tuple[Any, Step | None]  # a prompt, and the attempt that it is about

TEMPERATURE = 0.7  # where the checkpoint's own is 0, at which all samples would be the same
_SCORING_OPTIONS = ("loops", "exit_threshold", "contrast", "adaptive_contrast", "seed")


@dataclass
class Work:
    llm: LLM
    solution: Solution
    example: dict[str, Any]  # for a checker
    task: Task | None
    chat: bool
    budget: int | None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.problem = self.solution.problem
        self.steps = self.solution.steps
        seed = position_key(self.solution.seed, zlib.crc32(self.problem.encode(errors="replace")), -1)
        self.options = self.options | {"seed": seed, "cap_tokens": True}
        first = self.llm.prepare(self.conversation(self.problem), **self.options).sequence.request
        self.max_tokens = self.options.pop("max_tokens", first.max_tokens)
        self.options.setdefault("temperature", first.rule[0] or TEMPERATURE)

    def conversation(self, *turns: str) -> Any:
        """The user's and the model's turns, in alternation."""
        if self.chat:
            return [{"role": "assistant" if n % 2 else "user", "content": turn} for n, turn in enumerate(turns)]
        return "".join(f"{turn}\n\n" if n % 2 else turn for n, turn in enumerate(turns))

    def record(self, kind: Any, of: Step | None, prompt: Any, **fields: Any) -> Step:
        self.steps.append(Step(len(self.steps), kind, of.index if of else None, prompt, **fields))
        return self.steps[-1]

    def write(self, kind: Literal["draft", "revision", "critique"], jobs: list[Job]) -> Plan[list[Step]]:
        """As many of the jobs as the budget allows. A wave has as many as could all run to `max_tokens`."""
        done: list[Step] = []
        while jobs:
            left = len(jobs) * self.max_tokens if self.budget is None else self.budget - self.solution.tokens
            if left < min((step.tokens for step in done), default=1):  # too little for any to end
                self.solution.stopped = "budget"
                break
            count = max(1, left // self.max_tokens)
            groups = self._prepare(jobs[:count], min(left, self.max_tokens))
            jobs = jobs[count:]
            yield [group for _, group in groups]
            for (prompt, of), group in groups:
                done += [self._step(kind, of, prompt, each.result) for each in group.samples]
        return done

    def _prepare(self, jobs: list[Job], max_tokens: int) -> list[tuple[Job, Group]]:
        groups = []
        first = len(self.steps)  # so no two have the same sample index
        for job, alike in groupby(jobs):
            samples = range(first, first + len(list(alike)))
            first = samples.stop
            try:
                groups.append((job, Group(self.llm, job[0], samples, max_tokens=max_tokens, **self.options)))
            except LooplmError:  # the problem itself was checked, so what has been added to it is too long
                self.solution.stopped = "context"
        return groups

    def _step(self, kind: str, of: Step | None, prompt: Any, result: Any) -> Step:
        self.solution.tokens += len(result.token_ids)
        read_answer = self.task.answer_in if self.task else final_answer
        return self.record(
            kind,
            of,
            prompt,
            text=result.text,
            reasoning=result.reasoning,
            answer=None if kind == "critique" else read_answer(result.text),
            prompt_tokens=result.prompt_tokens,
            tokens=len(result.token_ids),
            loops=sum(result.loops),
            finish_reason=result.finish_reason,
        )

    def ask(self, jobs: list[Job]) -> Plan[list[Step]]:
        """Verdicts: the model's chance of answering Yes, against No. That is scored, and generates nothing."""
        asked = []
        for prompt, of in jobs:
            try:
                asked.append((prompt, of, self._yes_and_no(prompt)))
            except LooplmError:
                self.solution.stopped = "context"
        yield [group for *_, pair in asked for group in pair]
        verdicts = []
        for prompt, of, pair in asked:
            results = [group.samples[0].result for group in pair]
            yes, no = (sum(next(iter(each.values())) for each in result.prompt_logprobs or ()) for result in results)
            score = (1 + math.tanh((yes - no) / 2)) / 2  # the sigmoid, in a form that cannot overflow
            verdicts.append(self.record("verdict", of, prompt, score=score, prompt_tokens=results[0].prompt_tokens))
        return verdicts

    def _yes_and_no(self, prompt: Any) -> list[Group]:
        tokenizer = self.llm.tokenizer
        assert tokenizer
        ids = tokenizer.encode_chat(prompt, enable_thinking=False) if self.chat else tokenizer.encode(prompt)
        opening = len(tokenizer.encode(""))
        if tokenizer.think_tag_at_end(ids) == "<think>":  # it always thinks
            ids += tokenizer.encode("</think>\n\n")[opening:]
        options = {name: self.options.get(name) for name in _SCORING_OPTIONS}
        options |= {"max_tokens": 0, "prompt_logprobs": 0, "score_from": len(ids)}
        words = ("Yes", "No") if self.chat else (" Yes", " No")
        return [Group(self.llm, ids + tokenizer.encode(word)[opening:], [0], **options) for word in words]
