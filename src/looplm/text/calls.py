"""Finds tool calls in a streamed answer.

Text is held back from wherever a call may begin, until it has proved to be a call or not. So a call comes out whole,
what only looked like one comes out as text, and where the stream is cut changes nothing.
"""

import re
from collections.abc import Sequence

from looplm.text.call_forms import JSON_FORM, XML_FORM, Call, CallForm
from looplm.text.cursor import Cursor, Incomplete
from looplm.text.tools import Tool

COMMON_FORMS = (JSON_FORM, XML_FORM)
_SHORT = 256  # characters; a longer open call is read again only when it may have ended


class CallParser:
    def __init__(self, tools: Sequence[Tool], forms: Sequence[CallForm] = COMMON_FORMS, prefill: str = "") -> None:
        """`prefill` is the start of the answer that the prompt holds. It may open a call, and is not given out."""
        self._tools = {tool.name: tool for tool in tools}
        self._forms = forms
        initials = "".join(form.initial for form in forms if form.after_text)
        self._initial = re.compile(f"[{re.escape(initials)}]" if initials else "(?!)")
        self._held = ""  # from where a call may begin
        self._awaited = ""  # the last word of the call that is open
        self._space = ""  # dropped if a call comes next
        self._after_call = False
        self._after_text = False
        self._prefilled = 0  # characters at the start of `_held` that the prompt has
        self.push(prefill)
        self._prefilled = len(self._held)
        self._space = ""

    def push(self, text: str) -> list[str | Call]:
        self._held += text
        if len(self._held) > _SHORT and self._awaited not in self._held[-len(text) - len(self._awaited) :]:
            return []
        return self._take(final=False)

    def flush(self) -> list[str | Call]:
        parts = self._take(final=True)
        return [*parts, self._space] if self._space else parts

    def _take(self, final: bool) -> list[str | Call]:
        parts: list[str | Call] = []
        self._awaited = ""
        while True:
            parts += self._release(self._next_start())
            if not self._held:
                return parts
            try:
                parts += self._read(final) or self._release(1)
            except Incomplete:
                return parts

    def _next_start(self) -> int:
        """The first place in the held text at which a call may begin, or its end."""
        if self._after_call:
            return len(self._held) - len(self._held.lstrip().lstrip("; \n"))
        if not self._after_text:
            return len(self._held) - len(self._held.lstrip())
        found = self._initial.search(self._held)
        return found.start() if found else len(self._held)

    def _read(self, final: bool) -> list[Call]:
        """Takes the calls with which the held text begins, if any."""
        for form in self._forms:
            if not self._held.startswith(form.initial) or (self._after_text and not form.after_text):
                continue
            cursor = Cursor(self._held, final)
            try:
                calls = form.read(cursor, self._tools)
            except ValueError:
                continue
            except Incomplete:
                self._awaited = form.last_word
                raise
            self._advance(cursor.position)
            self._space = ""
            self._after_call = True
            self._after_text = False
            return calls
        self._after_call = False
        self._after_text = True
        return []

    def _release(self, length: int) -> list[str]:
        text = self._advance(length)
        if self._after_call:  # it only parts one call from the next
            return []
        body = text.rstrip()
        if not body:
            self._space += text
            return []
        space = self._space
        self._space = text[len(body) :]
        return [space + body]

    def _advance(self, length: int) -> str:
        text = self._held[self._prefilled : length]
        self._held = self._held[length:]
        self._prefilled = max(0, self._prefilled - length)
        return text
