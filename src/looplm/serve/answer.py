"""The response to a completion request: it queues the work, and sends the answer as events or in one piece."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Any

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from looplm.serve.bodies import Body, ChatBody
from looplm.serve.choices import Choice, Json, count_logprobs
from looplm.serve.encoding import to_json, to_json_gently
from looplm.serve.errors import ApiError
from looplm.serve.load import LOGPROB_WEIGHT, Claim
from looplm.serve.worker import Job, News, Worker

_KEEP_ALIVE_SECONDS = 15  # a long prompt on a CPU outlasts the patience of proxies
_EVENTS_AT_ONCE = 1024  # on the event loop; more pile up only behind a slow reader
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """All of it happens in one call, so that one `with` block frees the job wherever the client leaves."""

    def __init__(self, worker: Worker, model: str, body: Body, count: int, prepare: Callable[[], list[Choice]]) -> None:
        super().__init__()
        self._worker = worker
        self._request = body
        self._count = count
        self._prepare = prepare
        self._choices: list[Choice] = []
        prefix = "cmpl"
        kind = "text_completion"
        if isinstance(body, ChatBody):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim = Claim.of(scope)
        with ExitStack() as stack:
            async with claim.turn(self._request.has_schema):  # waiting for this holds no place in the queue
                job = stack.enter_context(self._worker.job(self._count, self._request.stream))
                self._choices = await run_in_threadpool(self._prepare)
            transcripts = [choice.transcript for choice in self._choices]
            claim.add(LOGPROB_WEIGHT * sum(map(count_logprobs, transcripts)))
            for transcript in transcripts:
                transcript.piece_per_token = self._request.stream
            self._worker.start(job, transcripts)
            send = self._worker.watching(job, send)
            watchers = [asyncio.create_task(each) for each in (_abandon_on_disconnect(job, receive), _tick(job))]
            try:
                if self._request.stream:
                    await self._stream(job, send)
                else:
                    await (await self._whole(job))(scope, receive, send)
            finally:
                for watcher in watchers:
                    watcher.cancel()

    async def _batches(self, job: Job) -> AsyncIterator[list[News]]:
        """What the engine has added, until every choice has ended. A batch may be empty."""
        unfinished = len(self._choices)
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

    async def _whole(self, job: Job) -> Response:
        async for _ in self._batches(job):
            pass  # the results hold all of it
        if job.abandoned:
            return Response(status_code=499)  # only the metrics see this

        def text() -> str:
            wholes = ({"index": index} | choice.whole() for index, choice in enumerate(self._choices))
            choices = ",".join(map(to_json_gently, wholes))
            return f'{to_json(self._head)[:-1]},"choices":[{choices}],"usage":{to_json(self._usage())}}}'

        return Response(await run_in_threadpool(text), media_type="application/json")

    async def _stream(self, job: Job, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        with_usage = self._request.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})
        opening = f'data: {to_json(head)[:-1]},"choices":['  # encoded once, since sending takes the engine's cores

        def event(index: int, part: Json, encode: Callable[[Any], str] = to_json) -> str:
            return f"{opening}{encode({'index': index} | part)}]}}\n\n"

        def events(batch: list[News], encode: Callable[[Any], str]) -> str:
            parts = ((i, part) for i, chunk, ended in batch for part in self._choices[i].parts(chunk, ended))
            return "".join(event(*each, encode) for each in parts)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write("".join(event(i, part) for i, choice in enumerate(self._choices) for part in choice.opening()))
        try:
            async for batch in self._batches(job):
                is_long = sum(len(news.chunk.token_ids) for news in batch) > _EVENTS_AT_ONCE
                if is_long or any(self._choices[news.choice].has_much_to_say for news in batch):
                    await write(await run_in_threadpool(events, batch, to_json_gently))
                else:
                    await write(events(batch, to_json) or ": waiting\n\n")
            ending = _event(head | {"choices": [], "usage": self._usage()}) if with_usage else ""
        except ApiError as error:
            ending = _event(error.body())
        await write(ending + "data: [DONE]\n\n", more=False)

    def _usage(self) -> Json:
        results = [choice.transcript.result for choice in self._choices]
        firsts = results[:: self._request.n]  # a prompt counts once, however many samples it has
        prompt = sum(each.prompt_tokens for each in firsts)
        generated = sum(len(each.token_ids) for each in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.stats.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in results)},
            "mean_depth": sum(sum(each.loops) for each in results) / generated if generated else None,
        }


def _event(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


async def _tick(job: Job) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
        job.changed.set()


async def _abandon_on_disconnect(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.abandoned = True
    job.changed.set()
