"""The server as a process: its socket, its start and its end."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

import uvicorn

from looplm.llm import LLM
from looplm.serve.app import create_app
from looplm.serve.log import logging_to_stderr
from looplm.serve.settings import Settings
from looplm.util.errors import LooplmError

STALLED_SECONDS = 60  # a connection that takes no byte for this long is closed
DRAIN_SECONDS = 10  # at the end, how long the server waits for clients with nothing left to compute
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never write to a closing one


def run(
    open_llm: Callable[[], LLM], settings: Settings, ready: Callable[[str], None], note: Callable[[str], None]
) -> None:
    """Serves until a signal has come and the requests in progress have ended. `ready` is given the URL."""
    with _bound(settings.host, settings.port) as listener:  # first, since loading may take minutes
        llm = open_llm()
        app = create_app(llm, settings)
        trial: dict[str, Any] = settings.defaults | {"max_tokens": 2}
        llm.generate([0], **trial)  # refuses bad defaults, and warms the kernels
        note(f"Running on {llm.running_on}.")
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        with logging_to_stderr():
            _Server(config, llm, lambda: ready(url), note).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that connections are refused until the model is ready."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found)  # IPv4 where a name has both
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if it sees the protocol
        # A restart must not wait for old connections. Windows never does, and there that option shares the port.
        option = socket.SO_EXCLUSIVEADDRUSE if os.name == "nt" else socket.SO_REUSEADDR  # type: ignore[attr-defined]
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LooplmError(f"cannot listen on {host:.80}, port {port}: {getattr(error, 'strerror', error)}") from None
    return listener


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, llm: LLM, ready: Callable[[], None], note: Callable[[str], None]
    ) -> None:
        super().__init__(config)
        self._engine = llm.engine
        self._ready = ready
        self._note = note
        self._unsent: dict[Any, tuple[int, float]] = {}  # connection -> its bytes that wait, and since when

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            self._note(f"Requests left to finish: {len(self.server_state.tasks)}. A second signal ends them now.")
        watcher = asyncio.create_task(self._stop_waiting_for_clients())
        await super().shutdown(sockets)
        watcher.cancel()

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self._close_stalled()
        return await super().on_tick(counter)

    def _close_stalled(self) -> None:
        now = monotonic()
        before = self._unsent
        self._unsent = {}
        for connection in self.server_state.connections:
            if size := connection.transport.get_write_buffer_size():
                last_size, since = before.get(connection, (0, now))
                self._unsent[connection] = size, since if size == last_size else now
        for connection, (_, since) in self._unsent.items():
            if now - since > STALLED_SECONDS:
                connection.transport.abort()

    async def _stop_waiting_for_clients(self) -> None:
        """Answers that are being computed may finish. A client that is slow to send or to read has its limit."""
        waited = 0.0
        while waited < DRAIN_SECONDS:
            await asyncio.sleep(0.1)
            if self._engine.is_idle:
                waited += 0.1
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain, and then exit with 0, where uvicorn would raise the signal again. A second one is not caught."""
        self.should_exit = True
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)
