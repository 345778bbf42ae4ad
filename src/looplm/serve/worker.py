"""The one thread that steps the engine, and the jobs through which requests on the event loop reach it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from time import perf_counter
from typing import NamedTuple

from looplm.engine.engine import Engine
from looplm.engine.sequence import Sequence
from looplm.llm.results import Chunk, Transcript
from looplm.serve.errors import ApiError
from looplm.serve.metrics import Metrics
from looplm.text.constraint import UNENFORCEABLE

_RETRY = {"Retry-After": "2"}
_WAKE_SECONDS = 0.01  # a tiny model's tokens go out in batches, or sending would cost more than making them
_log = logging.getLogger(__name__)


class News(NamedTuple):
    choice: int
    chunk: Chunk
    ended: bool


class Job:
    def __init__(self, streams: bool) -> None:
        self.streams, self.arrived = streams, perf_counter()
        self.transcripts: list[Transcript] = []
        self.news: deque[News | ApiError] = deque()
        self.changed = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.abandoned = False


class _Entry:
    def __init__(self, job: Job, choice: int) -> None:
        self.job, self.choice, self.transcript = job, choice, job.transcripts[choice]
        self.last_token: float | None = None  # when it came


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, max_queue: int) -> None:
        self._engine, self._metrics, self._max_queue = engine, metrics, max_queue
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()  # a job comes once to start, and may come again to end
        self._entries: dict[Sequence, _Entry] = {}
        self._to_wake: set[Job] = set()
        self._next_wake = 0.0
        self._load = 0  # choices that hold a place; only the event loop counts them
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def stop(self) -> None:
        self._inbox.put(None)
        self.thread.join()

    def check(self) -> None:
        if not self.thread.is_alive():
            raise ApiError(503, "the engine has stopped; the server's log has the cause", headers=_RETRY)

    @contextmanager
    def job(self, choices: int, streams: bool) -> Iterator[Job]:
        """Holds a place in the queue. However the block ends, all that the job holds in the engine is freed."""
        self.check()
        if self._load and self._load + choices > self._max_queue:
            message = f"the queue is full: {self._load} answers are in progress, of at most {self._max_queue}"
            raise ApiError(429, message, code="queue_full", headers=_RETRY)
        job = Job(streams)
        self._load += choices
        try:
            yield job
        finally:
            self._load -= choices
            job.abandoned = True
            if not all(transcript.result.finish_reason for transcript in job.transcripts):
                self._inbox.put(job)

    def start(self, job: Job, transcripts: list[Transcript]) -> None:
        job.transcripts = transcripts
        self._inbox.put(job)

    def _run(self) -> None:
        while True:
            while not self._entries or not self._inbox.empty():
                if (job := self._inbox.get()) is None:
                    return
                self._receive(job)
            self._step()
            if self._to_wake and perf_counter() >= self._next_wake:
                jobs, self._to_wake, self._next_wake = list(self._to_wake), set(), perf_counter() + _WAKE_SECONDS
                jobs[0].loop.call_soon_threadsafe(_wake, jobs)

    def _receive(self, job: Job) -> None:
        abandoned = job.abandoned
        for index, transcript in enumerate(job.transcripts):
            if not abandoned:
                self._entries[transcript.sequence] = _Entry(job, index)
                self._engine.add(transcript.sequence)
            elif transcript.sequence in self._entries:
                self._finish(transcript.sequence, "cancelled")

    def _step(self) -> None:
        try:
            changed = self._engine.step()
        except Exception:
            _log.exception("the engine failed")
            # It has dropped what was running. If nothing was, the first in line is at fault.
            for sequence in [each for each in self._entries if each.finish_reason] or list(self._entries)[:1]:
                self._fail(sequence, "the engine failed; the server's log has the cause")
            return
        for sequence in changed:
            try:
                self._report(self._entries[sequence])
            except Exception:
                _log.exception("an answer could not be decoded")
                self._fail(sequence, "the answer could not be decoded; the server's log has the cause")

    def _report(self, entry: _Entry) -> None:
        job, sequence = entry.job, entry.transcript.sequence
        chunk, now = entry.transcript.update(), perf_counter()
        reason = entry.transcript.result.finish_reason
        if reason == "error":
            return self._fail(sequence, sequence.error or "the answer failed")
        self._metrics.count_tokens(chunk.loops, now - (entry.last_token or job.arrived), entry.last_token is None)
        if entry.last_token is None:
            self._next_wake = 0
        entry.last_token = now
        if reason:
            self._finish(sequence, reason)
        job.news.append(News(entry.choice, chunk, reason is not None))
        if job.streams or reason:
            self._to_wake.add(job)
        return None

    def _fail(self, sequence: Sequence, message: str) -> None:
        job = self._finish(sequence, "error")
        job.news.append(ApiError(400 if UNENFORCEABLE in message else 500, message))
        self._to_wake.add(job)

    def _finish(self, sequence: Sequence, reason: str) -> Job:
        entry = self._entries.pop(sequence)
        self._engine.finish(sequence, reason)
        self._next_wake = 0
        self._metrics.count_answer(entry.transcript.result, reason, perf_counter() - entry.job.arrived)
        return entry.job


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.changed.set()
