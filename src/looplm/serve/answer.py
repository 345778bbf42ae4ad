"""The response to a request in any protocol: it queues the work, and sends the answer as events or in one piece."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from time import monotonic

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from looplm.serve.bodies import Body
from looplm.serve.encoding import to_json, to_json_gently
from looplm.serve.errors import ApiError
from looplm.serve.load import LOGPROB_WEIGHT, Claim
from looplm.serve.log import note_job
from looplm.serve.reply import News, Reply, count_logprobs
from looplm.serve.worker import Job, Worker

KEEP_ALIVE_SECONDS = 7  # a long prompt on a CPU outlasts the patience of proxies and clients
_EVENTS_AT_ONCE = 1024  # on the event loop; more pile up only behind a slow reader
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """All of it happens in one call, so that one `with` block frees the job wherever the client leaves."""

    def __init__(self, worker: Worker, body: Body, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        self._worker = worker
        self._request = body
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim = Claim.of(scope)
        with ExitStack() as stack:
            async with claim.turn(self._request.has_schema):  # waiting for this holds no place in the queue
                job = stack.enter_context(self._worker.job(self._request.choices, self._request.stream))
                reply = await run_in_threadpool(self._prepare)
            claim.add(LOGPROB_WEIGHT * sum(map(count_logprobs, reply.transcripts)))
            for transcript in reply.transcripts:
                transcript.piece_per_token = self._request.stream
            self._worker.start(job, reply.transcripts)
            note_job(scope, job)
            send = self._worker.watching(job, send)
            watchers = [asyncio.create_task(each) for each in (_abandon_on_disconnect(job, receive), _tick(job))]
            try:
                if self._request.stream:
                    await self._stream(job, reply, send)
                else:
                    await (await self._whole(job, reply))(scope, receive, send)
            finally:
                for watcher in watchers:
                    watcher.cancel()

    async def _batches(self, job: Job) -> AsyncIterator[list[News]]:
        """What the engine has added, until every choice has ended. A batch may be empty."""
        unfinished = job.choices
        while unfinished:
            await job.changed.wait()
            job.changed.clear()
            if job.abandoned:
                return
            self._worker.check()
            batch = []
            while job.news:
                news = job.news.popleft()
                if isinstance(news, ApiError):
                    raise news
                batch.append(news)
                if news.ended:
                    unfinished -= 1
            yield batch

    async def _whole(self, job: Job, reply: Reply) -> Response:
        async for _ in self._batches(job):
            pass  # the results hold all of it
        if job.abandoned:
            return Response(status_code=499)  # only the metrics and the log see this
        return Response(await run_in_threadpool(reply.whole), media_type="application/json")

    async def _stream(self, job: Job, reply: Reply, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(await run_in_threadpool(reply.opening))
        last_written = monotonic()
        try:
            async for batch in self._batches(job):
                is_long = sum(len(news.chunk.token_ids) for news in batch) > _EVENTS_AT_ONCE
                if is_long or reply.has_much_to_say(batch):
                    text = await run_in_threadpool(reply.events, batch, to_json_gently)
                else:
                    text = reply.events(batch, to_json)
                if text or monotonic() - last_written >= KEEP_ALIVE_SECONDS:
                    await write(text or await run_in_threadpool(reply.keep_alive))
                    last_written = monotonic()
            ending = "" if job.abandoned else await run_in_threadpool(reply.closing)
        except ApiError as error:
            ending = await run_in_threadpool(reply.failure, error)
        await write(ending, more=False)


async def _tick(job: Job) -> None:
    while True:
        await asyncio.sleep(KEEP_ALIVE_SECONDS)
        job.changed.set()


async def _abandon_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abandoned = True
    job.changed.set()
