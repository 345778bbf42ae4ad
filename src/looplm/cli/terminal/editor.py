"""Reads messages from the keyboard, with editing, history and pastes."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import termios
lazy import tty

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, NestedCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import Output, create_output

from looplm.cli.output import note
from looplm.util.errors import LooplmWarning

# A longer paste is shown as a label, since each key would have all of it drawn again.
_LONGEST_SHOWN_PASTE = 4000  # characters
_PASTE_LABEL = re.compile(r"\[paste \d+: [\d,]+ characters\]")


class PrivateHistory(FileHistory):
    """Only its owner can read the file. A chat goes on without it."""

    def load_history_strings(self) -> Iterable[str]:
        with self._warning_on_failure():
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if _PASTE_LABEL.search(string):  # it would mean nothing in another chat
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


class CommandCompleter(NestedCompleter):
    """Its parent would not count the slash as part of a command's name."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if " " in document.text_before_cursor:
            return super().get_completions(document, complete_event)
        return WordCompleter(list(self.options), sentence=True).get_completions(document, complete_event)


def typed_messages(completer: Completer) -> Iterator[str]:
    """Until Ctrl-D. Ctrl-C clears the message that is being typed."""
    default = Path(platformdirs.user_state_dir("looplm"), "history")
    history_file = os.path.expanduser(os.environ.get("LOOPLM_HISTORY", default))
    pastes: dict[str, str] = {}  # by label
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(pastes),
        history=PrivateHistory(history_file) if history_file else None,
        completer=completer,
        complete_while_typing=False,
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
        yield _PASTE_LABEL.sub(lambda label: pastes.get(label[0], label[0]), message)


def _key_bindings(pastes: dict[str, str]) -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add(Keys.BracketedPaste)
    def paste(event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        if len(text) > _LONGEST_SHOWN_PASTE:
            label = f"[paste {len(pastes) + 1}: {len(text):,} characters]"
            pastes[label] = text
            text = label
        event.current_buffer.insert_text(text)

    return keys


@contextmanager
def using_keyboard() -> Iterator[None]:
    """For the whole of a chat. If stdout is not the terminal, the prompt goes to stderr."""
    output = create_output(always_prefer_tty=True)
    with create_app_session(output=output), _holding_keys(output):
        yield


@contextmanager
def _holding_keys(output: Output) -> Iterator[None]:
    """What is typed or pasted while the model is busy waits whole for the next prompt.

    Left to itself, the terminal would echo it into the answer, cut its lines at 4,095 bytes, and not mark a paste.
    """
    if sys.platform == "win32":  # its console does none of that
        yield
        return
    before = tty.setcbreak(sys.stdin, termios.TCSANOW)
    output.enable_bracketed_paste()
    output.flush()
    try:
        yield
    finally:
        output.disable_bracketed_paste()
        output.flush()
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)  # what is unread must not reach the shell
