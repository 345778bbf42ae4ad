"""The server as a process: its socket, its start and its end."""

import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from looplm.llm import LLM
from looplm.serve.app import create_app
from looplm.serve.settings import Settings
from looplm.util.errors import LooplmError

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never write to a closing one


def run(
    open_llm: Callable[[], LLM], settings: Settings, ready: Callable[[str], None], note: Callable[[str], None]
) -> None:
    """Serves until a signal has come and the requests in progress have ended. `ready` is given the URL."""
    with _bound(settings.host, settings.port) as listener:  # first, since loading may take minutes
        llm = open_llm()
        app = create_app(llm, settings)
        llm.generate([0], **settings.defaults | {"max_tokens": 2})  # refuses bad defaults, and warms the kernels
        note(f"Running on {llm.running_on}.")
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        _Server(config, lambda: ready(url), note).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that connections are refused until the model is ready."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found)  # IPv4 where a name has both
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if it sees the protocol
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise LooplmError(f"cannot listen on {host:.80}, port {port}: {getattr(error, 'strerror', error)}") from None
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, ready: Callable[[], None], note: Callable[[str], None]) -> None:
        super().__init__(config)
        self._ready, self._note = ready, note

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.tasks:
            self._note(f"Requests left to finish: {len(self.server_state.tasks)}. A second signal ends them now.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain, and then exit with 0, where uvicorn would raise the signal again. A second one is not caught."""
        self.should_exit = True
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, signal.SIG_DFL)
