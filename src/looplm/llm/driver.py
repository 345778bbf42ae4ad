"""The one driver: it steps the engine, and hands each caller the tokens of its own requests.

Python's callers take turns at stepping, and each step advances everyone's requests. The server steps from a thread of
its own.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import count
from weakref import WeakSet

from looplm.engine import Engine, Sequence
from looplm.llm.results import Chunk, Transcript
from looplm.util.errors import LooplmError

type Listener = Callable[[int, Chunk], None]  # a transcript's index in its call, and what it has gained

CLOSED = "this LLM has been closed"

_clients = count(1)


class Call:
    """Requests that one caller makes together. The engine is fair between calls. If one request fails, all end."""

    def __init__(self, transcripts: list[Transcript], listener: Listener | None = None) -> None:
        """Without a listener, the results are whole when the call is over."""
        self.transcripts = transcripts
        self.listener = listener
        self.unfinished: dict[Sequence, int] = {}  # each with its index
        self.error: Exception | None = None
        self.is_paused = False


class Driver:
    """`complete`, `stream` and `close` may be called from any thread. The other methods need `lock`."""

    def __init__(self, engine: Engine) -> None:
        self.lock = threading.Lock()
        self._engine_if_open: Engine | None = engine
        self._submitted = WeakSet[Sequence]()
        self._calls: dict[Sequence, Call] = {}
        self._abandoned: deque[Call] = deque()
        self._was_interrupted = False
        self._weights_are_mixed = False

    @property
    def _engine(self) -> Engine:
        if self._engine_if_open is None:
            raise LooplmError(CLOSED)
        return self._engine_if_open

    def close(self) -> None:
        """Fail the calls under way, and let go of the engine."""
        with self.lock:
            for call in set(self._calls.values()):
                call.error = LooplmError(CLOSED)
                self.cancel(call)
            self._abandoned.clear()
            for sequence in self._submitted:  # a caller may keep its transcript, and a tap holds the weights
                sequence.tap = None
            self._engine_if_open = None

    def complete(self, transcripts: list[Transcript]) -> None:
        for _ in self._drive(Call(transcripts), deque()):
            pass

    def stream(self, transcript: Transcript) -> Generator[Chunk]:
        chunks = deque[Chunk]()
        return self._drive(Call([transcript], lambda _, chunk: chunks.append(chunk)), chunks)

    def submit(self, call: Call) -> None:
        if self._weights_are_mixed:
            raise LooplmError("the last update of the weights failed part of the way; update them again")
        for transcript in call.transcripts:
            self._engine.check(transcript.sequence.request)
            if transcript.sequence in self._calls:
                raise LooplmError("this request is under way already")
            if transcript.sequence.finish_reason and not transcript.result.finish_reason:
                raise LooplmError("this request was interrupted, or has failed; prepare it again")
        client = next(_clients)
        for index, transcript in enumerate(call.transcripts):
            sequence = transcript.sequence
            if not sequence.finish_reason and sequence not in self._calls:
                sequence.client = client
                call.unfinished[sequence] = index
                self._calls[sequence] = call
                self._submitted.add(sequence)
                self._engine.add(sequence)

    def cancel(self, call: Call) -> None:
        """End whatever is left of a call, and free what it holds."""
        for sequence in list(call.unfinished):
            self._finish(sequence, "cancelled")

    def pause(self, call: Call) -> None:
        """For a caller that has stopped reading: its requests give up their places until `resume`."""
        if not call.is_paused:
            call.is_paused = True
            for sequence in call.unfinished:
                self._engine.pause(sequence)

    def resume(self, call: Call) -> None:
        if call.is_paused:
            call.is_paused = False
            for sequence in reversed(call.unfinished):  # each goes to the front of its queue
                self._engine.add(sequence)

    def step(self) -> list[Call]:
        """Run one batch, and tell the listeners. Returns the calls that have just failed."""
        self._cancel_abandoned()
        # Ctrl-C in one thread may have lost news for another's requests.
        changed = list(self._calls) if self._was_interrupted else []
        self._was_interrupted = True
        failed = []
        for sequence in changed or self._engine.step():
            if call := self._calls.get(sequence):
                self._deliver(call, sequence)
                if call.error:
                    self.cancel(call)
                    failed.append(call)
        self._was_interrupted = False
        return failed

    @contextmanager
    def changing_weights(self) -> Iterator[None]:
        with self.lock:
            self._cancel_abandoned()
            if self._calls:
                raise LooplmError("the weights cannot change while a request is under way")
            self._weights_are_mixed = True
            yield
            self._weights_are_mixed = False

    def _drive(self, call: Call, chunks: deque[Chunk]) -> Generator[Chunk]:
        """Step until the call is over, and give the `chunks` that its listener collects."""
        is_exiting = sys.is_finalizing  # by then this module may have lost its names
        try:
            with self.lock:
                self.submit(call)
            while True:
                with self.lock:
                    if call.unfinished and not chunks:
                        self.step()
                    is_over = not call.unfinished
                while chunks:
                    yield chunks.popleft()
                if call.error:
                    raise call.error
                if is_over:
                    return
        finally:
            # The garbage collector may close a stream in the middle of a step, so this must not wait for the lock.
            self._abandoned.append(call)
            if not is_exiting() and self.lock.acquire(blocking=False):
                try:
                    self._cancel_abandoned()
                finally:
                    self.lock.release()

    def _deliver(self, call: Call, sequence: Sequence) -> None:
        if sequence.finish_reason == "error":
            call.error = sequence.exception or LooplmError(sequence.error)
            return
        index = call.unfinished[sequence]
        transcript = call.transcripts[index]
        if not sequence.finish_reason:
            is_wanted = call.listener or transcript.needs_each_token
            if not is_wanted or len(sequence.output) == len(transcript.result.token_ids):
                return
        try:
            chunk = transcript.update()
            if transcript.result.finish_reason:
                self._finish(sequence, transcript.result.finish_reason)
            if call.listener:
                call.listener(index, chunk)
        except Exception as error:  # it must not reach the caller who happens to be stepping
            call.error = error

    def _finish(self, sequence: Sequence, reason: str) -> None:
        if not sequence.finish_reason:
            self._engine.finish(sequence, reason)
        del self._calls.pop(sequence).unfinished[sequence]

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self.cancel(self._abandoned.popleft())
