"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import metadata
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware

from looplm.llm import LLM
from looplm.serve import page
from looplm.serve.answer import Answer
from looplm.serve.bodies import ChatBody, CompletionBody
from looplm.serve.errors import HANDLED, respond_to_error
from looplm.serve.guard import Guard
from looplm.serve.metrics import CountResponses, Metrics
from looplm.serve.settings import Settings
from looplm.serve.translator import Translator, prompts_of, unknown_model
from looplm.serve.worker import Worker

PREFIX_BLOCK = 32  # tokens; a client would have to guess this many at once to learn of another's prompt

_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"description": "OpenAI's answer, with `loops` in each choice.", "content": {"text/event-stream": {}}},
}
_ERRORS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "OpenAI's error body."}}


def create_app(llm: LLM, settings: Settings) -> FastAPI:
    """While the app runs, its own thread steps `llm`'s engine, and nothing else may."""
    translator = Translator(llm, settings)
    metrics = Metrics(llm.engine)
    worker = Worker(llm, metrics, settings.max_queue)
    llm.engine.prefixes.limit = llm.engine.budget // 2  # a server has many conversations to come back to
    llm.engine.prefixes.block = PREFIX_BLOCK

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker.thread.start()
        yield
        worker.stop()

    app = FastAPI(
        title="looplm",
        version=metadata.version("looplm"),
        lifespan=lifespan,
        docs_url=None,  # these two pages load scripts from elsewhere
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # which could record prompts
        exception_handlers=dict.fromkeys(HANDLED, respond_to_error),
        responses=_ERRORS,
    )
    app.add_middleware(Guard, settings)
    if settings.allowed_origins:
        app.add_middleware(CORSMiddleware, settings.allowed_origins, ["GET", "POST"], ["*"])
    app.add_middleware(CountResponses, metrics)

    @app.post("/v1/chat/completions", responses=_ANSWERS)
    async def chat_completions(body: ChatBody) -> Response:
        return Answer(worker, settings.name, body, body.n, lambda: translator.chat(body))

    @app.post("/v1/completions", responses=_ANSWERS)
    async def completions(body: CompletionBody) -> Response:
        return Answer(worker, settings.name, body, body.n * len(prompts_of(body)), lambda: translator.completion(body))

    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "looplm",
        "max_model_len": llm.spec.context,
        "loops": translator.loops,
        "trained_loops": translator.trained_loops,
        "max_loops": translator.max_loops,
        "halting": llm.spec.halting.kind,
        "exit_threshold": settings.defaults.get("exit_threshold", llm.spec.halting.default_threshold),
        "thinking_switch": translator.can_switch_thinking,
    }

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name != settings.name:
            raise unknown_model(name, settings)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        worker.check()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    app.include_router(page.router)
    return app
