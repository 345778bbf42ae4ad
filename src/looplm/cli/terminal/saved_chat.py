"""A conversation as a JSON file: `format`, `version`, and `messages` as `LLM.chat` takes them."""

import json
import os
from itertools import batched, cycle
from pathlib import Path
from typing import Any

from looplm.cli.terminal.conversation import Conversation, Turn
from looplm.util.atomic import FileState, creating, replacing
from looplm.util.errors import LooplmError
from looplm.util.files import read_json
from looplm.util.machine import in_words

_FORMAT = "looplm-chat"
_VERSION = 1
MAX_BYTES = 100_000_000


class ChatFile:
    """It overwrites only what it has itself read or written, and only if nothing else has changed that since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state: FileState | None = None

    def write(self, conversation: Conversation) -> None:
        saved = {"format": _FORMAT, "version": _VERSION, "messages": conversation.messages()}
        text = json.dumps(saved, indent=2, ensure_ascii=False) + "\n"
        is_ours = self._state is not None and self._state == FileState.of(self.path)
        try:
            with replacing(self.path.resolve()) if is_ours else creating(self.path) as partial:
                partial.touch(mode=0o600)
                partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise LooplmError(f"cannot write {self.path}: {error.strerror}") from error
        self._state = FileState.of(self.path)

    def read(self) -> Conversation:
        state = FileState.of(self.path)
        if state is None or not os.path.isfile(self.path):
            raise LooplmError(f"no such file: {self.path}")
        if state.size > MAX_BYTES:
            raise LooplmError(f"{self.path} is not a saved chat: it is larger than {in_words(MAX_BYTES)}")
        saved = read_json(self.path)
        if saved.get("format") != _FORMAT:
            raise LooplmError(f'{self.path} is not a saved chat: it lacks "format": "{_FORMAT}"')
        version = saved.get("version")
        if version != _VERSION:
            raise LooplmError(f"{self.path} has version {version!r:.20}, and this release reads {_VERSION}")
        conversation = self._conversation(saved.get("messages"))
        self._state = state
        return conversation

    def _conversation(self, messages: Any) -> Conversation:
        if not isinstance(messages, list):
            raise LooplmError(f"{self.path} has no list of messages")
        for number, message in enumerate(messages, 1):
            if not isinstance(message, dict) or not isinstance(message.get("content"), str):
                raise LooplmError(f"{self.path}: message {number} has no text as its content")
        system = ""
        if messages and messages[0].get("role") == "system":
            system = messages.pop(0)["content"]
        for message, role in zip(messages, cycle(["user", "assistant"]), strict=False):
            if message.get("role") != role:
                raise LooplmError(f"{self.path} has the role {message.get('role')!r:.20} where {role!r} must come")
        if len(messages) % 2:
            raise LooplmError(f"{self.path} ends with a message that has no answer")
        turns = [Turn(asked["content"], answer) for asked, answer in batched(messages, 2, strict=True)]
        return Conversation(system, turns)
