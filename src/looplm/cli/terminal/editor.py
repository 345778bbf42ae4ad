"""Reads messages from the keyboard, with editing, history and pastes."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import termios
lazy import tty

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from looplm.cli.output import note
from looplm.util.errors import LooplmWarning

_LONGEST_STORED = 20_000  # characters. Each chat starts by reading the whole history.


class PrivateHistory(FileHistory):
    """Only its owner can read the file. A chat goes on without it."""

    def load_history_strings(self) -> Iterable[str]:
        with self._warning_on_failure():
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if len(string) > _LONGEST_STORED:
            return
        with self._warning_on_failure():
            path = Path(os.fsdecode(self.filename))
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                path.touch(mode=0o600)
            super().store_string(string)

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"no history is kept in {os.fsdecode(self.filename)}: {error.strerror}"
            warnings.warn(message, LooplmWarning, stacklevel=1)


def typed_messages(completer: Completer) -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears the message that is being typed."""
    default = Path(platformdirs.user_state_dir("looplm"), "history")
    history_file = os.path.expanduser(os.environ.get("LOOPLM_HISTORY", default))
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(),
        history=PrivateHistory(history_file) if history_file else None,
        completer=completer,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        complete_style=CompleteStyle.READLINE_LIKE,
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                note("Ctrl-D or /exit ends the chat.")
            continue
        except EOFError:
            return
        session.output.enable_bracketed_paste()  # the prompt has turned it off
        session.output.flush()
        yield message


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


@contextmanager
def holding_keys() -> Iterator[None]:
    """What is typed or pasted while the model is busy waits whole for the next prompt.

    Left to itself, the terminal would echo it into the answer, cut its lines at 4,095 bytes, and not mark a paste.
    """
    if sys.platform == "win32":  # its console does none of that
        yield
        return
    output = create_output(always_prefer_tty=True)
    before = tty.setcbreak(sys.stdin, termios.TCSANOW)
    output.enable_bracketed_paste()
    output.flush()
    try:
        yield
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)  # what is unread must not reach the shell
