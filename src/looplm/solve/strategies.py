"""Majority vote, best of n, and Loopie's generate-verify-refine."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field

from looplm.solve.answers import usual_spellings
from looplm.solve.trace import Step
from looplm.solve.verifiers import Review, Verifier
from looplm.solve.work import Job, Plan, Work
from looplm.spec.axes import Frozen

MAX_SAMPLES = 4096
_SAMPLES = 8
_REVISE = "That solution did not pass review. {}\n\nCorrect it, and write the whole solution again.\n\n{}"


class Strategy(Frozen):
    strategy: Literal["vote", "best", "refine"] = "vote"
    samples: Annotated[int, Field(gt=0, le=MAX_SAMPLES)] | None = None  # for refine, the drafts refined side by side
    budget: Annotated[int, Field(gt=0)] | None = None  # generated tokens, for each problem
    rounds: Annotated[int, Field(ge=0, le=1000)] = 10  # of revision
    passes: Annotated[int, Field(gt=0, le=100)] = 5  # the model's reviews in a row that accept a solution

    @property
    def drafts(self) -> int:
        if self.samples:
            return self.samples
        if self.strategy == "refine":
            return 1
        return MAX_SAMPLES if self.budget else _SAMPLES

    def plan(self, work: Work, verifier: Verifier) -> Plan[None]:
        solution = work.solution
        attempts = yield from work.write("draft", [(work.conversation(work.problem), None)] * self.drafts)
        if self.strategy == "best":
            reviews = yield from verifier.review(work, attempts, explain=False)
            _keep_scores(reviews)
        elif self.strategy == "refine":
            attempts = yield from self._refine(work, verifier, attempts)
        if not work.task:  # a task's answers have one spelling
            _respell(attempts)
        # One that was cut off has no answer yet, and so counts only if none has ended.
        counted = [each for each in attempts if each.finish_reason == "stop" and each.answer] or attempts
        votes = Counter(each.answer or "" for each in counted)

        def rank(each: Step) -> tuple[bool, float, int, bool]:
            return each.score is not None, each.score or 0, votes[each.answer or ""], each.finish_reason == "stop"

        best = max(counted if self.strategy == "vote" else attempts, key=rank)
        solution.answer = best.answer or ""
        solution.text = best.text
        solution.chosen = best.index
        solution.votes = dict(votes.most_common())
        if self.strategy == "best":
            solution.verified = best.score is not None and best.score >= verifier.accepts_from
        elif self.strategy == "refine":
            solution.verified = solution.stopped == "verified"

    def _refine(self, work: Work, verifier: Verifier, drafts: list[Step]) -> Plan[list[Step]]:
        """The attempts that were accepted, or else all of them, the latest first."""
        attempts = list(drafts)
        for done in range(self.rounds + 1):
            failed: list[Review] = []
            for _ in range(1 if verifier.repeatable else self.passes):
                reviews = yield from verifier.review(work, drafts, explain=True)
                _keep_scores(reviews)
                failed += [each for each in reviews if each.score < verifier.accepts_from]
                drafts = [each.attempt for each in reviews if each.score >= verifier.accepts_from]
            if drafts:
                work.solution.stopped = "verified"
                return drafts
            if done == self.rounds and failed:
                work.solution.stopped = "rounds"
                break
            drafts = yield from work.write("revision", [_revision(work, each) for each in failed])
            if not drafts:
                break
            attempts += drafts
        return attempts[::-1]


def _respell(attempts: list[Step]) -> None:
    """Equal answers get one spelling, so that they are one vote."""
    usual = usual_spellings(each.answer or "" for each in attempts)
    for attempt in attempts:
        attempt.answer = usual[attempt.answer or ""]


def _keep_scores(reviews: list[Review]) -> None:
    """An attempt has the lowest score of its reviews."""
    for attempt, score, _ in reviews:
        attempt.score = score if attempt.score is None else min(attempt.score, score)


def _revision(work: Work, review: Review) -> Job:
    """A model that completes raw text cannot be told that it was wrong unless there is something to say."""
    if not work.chat and not review.feedback:
        return work.problem, review.attempt
    request = _REVISE.format(review.feedback.strip(), "" if work.chat else work.problem)
    if work.chat:
        request = request.rstrip()
    return work.conversation(work.problem, review.attempt.text, request), review.attempt
