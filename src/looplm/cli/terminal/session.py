"""A chat of many turns: it answers messages, and obeys commands."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from prompt_toolkit.completion import Completer, PathCompleter

from looplm.cli.output import note, show, write_dimmed
from looplm.cli.terminal.conversation import Conversation, Turn
from looplm.cli.terminal.editor import CommandCompleter, typed_messages
from looplm.cli.terminal.markdown_view import answer_view
from looplm.cli.terminal.saved_chat import ChatFile
from looplm.util.errors import LooplmError
from looplm.util.jsons import parse_json
lazy from looplm.llm import LLM

_COMMAND = re.compile(r"(/[a-z]+|/\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)  # so /etc/hosts starts a message
_ALIASES = {"/?": "/help", "/clear": "/reset", "/quit": "/exit", "/bye": "/exit"}
_KEYS = """
Enter sends, and Alt-Enter starts a new line. Tab completes a command.
Up and Ctrl-R find earlier messages. Ctrl-C stops an answer."""


class Command(NamedTuple):
    run: Callable[..., None]  # it is given the rest of the message, if it has an `argument`
    argument: str
    help: str


class Session:
    def __init__(self, llm: LLM, system: str, options: dict[str, Any], as_json: bool) -> None:
        """`options` has every one that /set may change, with None for the default."""
        self._llm = llm
        self._options = options
        self._as_json = as_json
        self._conversation = Conversation(system)
        self._unanswered: str | None = None  # the last question, if it failed or was stopped before any answer
        self._file: ChatFile | None = None  # where this conversation was last saved or loaded
        self.is_over = False
        self._commands = {
            "/help": Command(self._help, "", "Show this."),
            "/system": Command(self._system, "[TEXT]", "Show or set the system message. `none` removes it."),
            "/set": Command(self._set, "[NAME VALUE]", "Show or set options: /set loops 2, /set loops default."),
            "/retry": Command(self._retry, "", "Answer the last message again."),
            "/save": Command(self._save, "[FILE]", "Save the conversation, by default where it last was."),
            "/load": Command(self._load, "FILE", "Go on with a saved conversation, in place of this one."),
            "/reset": Command(self._reset, "", "Forget the conversation."),
            "/exit": Command(self._exit, "", "End the chat."),
        }
        self._check(self._conversation, options)

    def run_on_keyboard(self) -> None:
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
        for message in typed_messages(self._completer()):
            try:
                self.handle(message)
            except LooplmError as error:
                note(f"error: {error}")
            except KeyboardInterrupt:
                write_dimmed("Stopped. /retry answers again.\n")
            if self.is_over:
                return

    def handle(self, message: str) -> None:
        found = _COMMAND.fullmatch(message.strip())
        if not found:
            if message.strip():
                self._ask(message, self._conversation)
            return
        name = found[1].lower()
        argument = found[2] or ""
        command = self._commands.get(_ALIASES.get(name, name))
        if command is None and "\n" in message.strip():  # a paste
            self._ask(message, self._conversation)
        elif command is None:
            raise LooplmError(f"{name:.40} is not a command; /help lists them. To send it as text, put it in quotes")
        elif command.argument:
            command.run(argument)
        elif argument:
            raise LooplmError(f"{name} takes nothing after it")
        else:
            command.run()

    def _ask(self, question: str, before: Conversation) -> None:
        """The conversation changes only once there is an answer, or the start of one."""
        self._unanswered = None if before is not self._conversation else question
        dropped = before.turns_to_drop(question, self._llm, self._options)
        stream = self._llm.stream(before.asking(question, dropped), **self._options)
        if dropped > before.dropped:
            turns = "the oldest turn" if dropped == 1 else f"the oldest {dropped} turns"
            note(f"The context of {self._llm.spec.context:,} tokens is full, so the model no longer sees {turns}.")
        try:
            show(stream, self._as_json, answer_view())
        finally:
            if stream.result.finish_reason or stream.text_so_far.strip():
                answer = stream.result.message | {"content": stream.text_so_far}
                self._conversation = Conversation(before.system, [*before.turns, Turn(question, answer)], dropped)
                self._unanswered = None

    def _check(self, conversation: Conversation, options: dict[str, Any]) -> None:
        """Refuse now what would make every message fail."""
        self._llm.prepare(conversation.asking("?", len(conversation.turns)), **options)

    def _completer(self) -> Completer:
        words: dict[str, Any] = dict.fromkeys(self._commands)
        words["/set"] = set(self._options)
        words["/save"] = words["/load"] = PathCompleter(expanduser=True)
        return CommandCompleter.from_nested_dict(words)

    # Commands

    def _help(self) -> None:
        for name, command in self._commands.items():
            note(f"{f'{name} {command.argument}':<19}{command.help}")
        note(_KEYS)

    def _system(self, text: str) -> None:
        if text:
            changed = replace(self._conversation, system="" if text == "none" else text)
            self._check(changed, self._options)
            self._conversation = changed
        system = self._conversation.system
        note(f"System message: {system}" if system else "There is no system message.")

    def _set(self, argument: str) -> None:
        names = list(self._options)
        if argument:
            name, *rest = re.split(r"\s*[=\s]\s*", argument, maxsplit=1)
            name = name.lstrip("-").replace("-", "_").lower()
            if name not in self._options:
                raise LooplmError(f"{name!r:.40} is not an option; they are {', '.join(self._options)}")
            if rest:
                changed = self._options | {name: _option_value(rest[0])}
                self._check(self._conversation, changed)
                self._options = changed
            names = [name]
        for name in names:
            value = self._options[name]
            note(f"{name} {'default' if value is None else json.dumps(value, ensure_ascii=False)}")

    def _retry(self) -> None:
        now = self._conversation
        if self._unanswered is not None:
            self._ask(self._unanswered, now)
            return
        if not now.turns:
            raise LooplmError("there is no message to answer again")
        *earlier, last = now.turns
        self._ask(last.question, Conversation(now.system, earlier, min(now.dropped, len(earlier))))
        if self._conversation.turns[-1] == last:
            note("That is the same answer. They vary with a temperature above 0 and no seed: see /set.")

    def _save(self, name: str) -> None:
        file = self._file
        if name and (file is None or file.path != _path(name)):
            file = ChatFile(_path(name))
        if file is None:
            raise LooplmError("/save needs a file, as in /save chat.json")
        file.write(self._conversation)
        self._file = file
        note(f"Saved {self._length()} to {file.path}.")

    def _load(self, name: str) -> None:
        if not name:
            raise LooplmError("/load needs a file, as in /load chat.json")
        file = ChatFile(_path(name))
        conversation = file.read()
        self._check(conversation, self._options)
        self._start(conversation, file)
        note(f"Loaded {self._length()} from {file.path}.")
        for turn in conversation.turns[-1:]:
            write_dimmed(f"> {turn.question}\n{turn.answer['content']}\n")

    def _reset(self) -> None:
        self._start(Conversation(self._conversation.system), None)
        note("The conversation is forgotten.")

    def _exit(self) -> None:
        self.is_over = True

    def _start(self, conversation: Conversation, file: ChatFile | None) -> None:
        self._conversation = conversation
        self._file = file
        self._unanswered = None

    def _length(self) -> str:
        count = len(self._conversation.turns)
        return "1 turn" if count == 1 else f"{count} turns"


def _option_value(text: str) -> Any:
    """JSON, or else the text itself."""
    if text == "default":
        return None
    try:
        return parse_json(text)
    except ValueError:
        return text


def _path(name: str) -> Path:
    """A file that is dragged into a terminal comes in quotes."""
    if not name.isprintable():
        raise LooplmError(f"{name!r:.60} is not a file's name")
    return Path(os.path.abspath(os.path.expanduser(name.strip("'\""))))
