"""The one thread that drives the engine, and the jobs through which requests on the event loop reach it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from time import perf_counter

from starlette.types import Message, Send

from looplm.llm import LLM
from looplm.llm.driver import Call
from looplm.llm.results import Chunk, Transcript
from looplm.serve.errors import ApiError
from looplm.serve.metrics import Metrics
from looplm.serve.reply import News
from looplm.text.constraint import UNENFORCEABLE
from looplm.util.errors import LooplmError

PAUSE_SECONDS = 2  # a client that has not read for this long gives up its place
_RETRY = {"Retry-After": "2"}
_WAKE_SECONDS = 0.01  # a tiny model's tokens go out in batches, or sending would cost more than making them
_log = logging.getLogger(__name__)


class Job:
    """One request to the server."""

    def __init__(self, choices: int, streams: bool) -> None:
        self.choices = choices
        self.streams = streams
        self.arrived = perf_counter()
        self.call: Call | None = None  # once it has been started
        self.news: deque[News | ApiError] = deque()
        self.changed = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.abandoned = False
        self.has_place = True
        self.first_token: float | None = None  # when it came
        self.last_token: dict[int, float] = {}  # by choice: when it came


class Worker:
    def __init__(self, llm: LLM, metrics: Metrics, max_queue: int) -> None:
        self._engine = llm.engine
        self._driver = llm.driver
        self._metrics = metrics
        self._max_queue = max_queue
        self._load = 0  # choices that hold a place; only the event loop counts them
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # work for the thread
        self._jobs: dict[Call, Job] = {}
        self._to_wake: set[Job] = set()
        self._next_wake = 0.0
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)

    # On the event loop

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
        job = Job(choices, streams)
        self._load += choices
        try:
            yield job
        finally:
            if job.has_place:
                self._load -= choices
            job.abandoned = True
            if job.call:
                self._inbox.put(partial(self._end, job.call, "cancelled"))

    def start(self, job: Job, transcripts: list[Transcript]) -> None:
        job.call = Call(transcripts, partial(self._report, job))
        self._inbox.put(partial(self._submit, job, job.call))

    def watching(self, job: Job, send: Send) -> Send:
        """`send` waits while the client does not read. This one pauses the job meanwhile."""

        async def watched(message: Message) -> None:
            timer = job.loop.call_later(PAUSE_SECONDS, self._give_up_place, job)
            try:
                await send(message)
            finally:
                timer.cancel()
            if not job.has_place and job.call and not job.abandoned:
                job.has_place = True
                self._load += job.choices
                self._inbox.put(partial(self._driver.resume, job.call))

        return watched

    def _give_up_place(self, job: Job) -> None:
        if job.has_place and job.call:
            job.has_place = False
            self._load -= job.choices
            self._inbox.put(partial(self._driver.pause, job.call))

    # On the engine's thread

    def _run(self) -> None:
        while True:
            while self._engine.is_idle or not self._inbox.empty():
                self._wake_jobs()
                work = self._inbox.get()
                if work is None:
                    return
                with self._driver.lock:
                    work()
            with self._driver.lock:
                for call in self._driver.step():
                    self._fail(call)
            if perf_counter() >= self._next_wake:
                self._wake_jobs()

    def _wake_jobs(self) -> None:
        if self._to_wake:
            jobs = list(self._to_wake)
            self._to_wake.clear()
            self._next_wake = perf_counter() + _WAKE_SECONDS
            jobs[0].loop.call_soon_threadsafe(_wake, jobs)

    def _submit(self, job: Job, call: Call) -> None:
        self._jobs[call] = job
        try:
            self._driver.submit(call)
        except LooplmError as error:
            call.error = error
            self._fail(call)

    def _report(self, job: Job, choice: int, chunk: Chunk) -> None:
        assert job.call
        result = job.call.transcripts[choice].result
        now = perf_counter()
        is_first = choice not in job.last_token
        self._metrics.count_tokens(chunk.loops, now - job.last_token.get(choice, job.arrived), is_first)
        job.first_token = job.first_token or now
        job.last_token[choice] = now
        if result.finish_reason:
            self._metrics.count_answer(result, result.finish_reason, now - job.arrived)
        if job.streams or result.finish_reason:
            job.news.append(News(choice, chunk, result.finish_reason is not None))
            self._to_wake.add(job)
        if is_first or result.finish_reason:
            self._next_wake = 0

    def _fail(self, call: Call) -> None:
        job = self._jobs[call]
        message = str(call.error)
        if not isinstance(call.error, LooplmError):
            _log.error("an answer failed", exc_info=call.error)
            message = "the answer failed; the server's log has the cause"
        self._end(call, "error")
        job.news.append(ApiError(400 if UNENFORCEABLE in message else 500, message))
        self._to_wake.add(job)
        self._next_wake = 0

    def _end(self, call: Call, reason: str) -> None:
        """For the choices that have not ended by themselves."""
        if job := self._jobs.pop(call, None):
            self._driver.cancel(call)
            for transcript in call.transcripts:
                if not transcript.result.finish_reason:
                    self._metrics.count_answer(transcript.result, reason, perf_counter() - job.arrived)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        job.changed.set()
