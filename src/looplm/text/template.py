"""A checkpoint's chat templates: from messages and tools to the text of a prompt."""

import uuid
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from looplm.text.jinja import run_template
from looplm.text.messages import REASONING_FIELDS, Message, checked_messages, with_arguments_as_text
from looplm.text.plain_tools import with_calls_as_text, with_results_as_text, with_tools_described
from looplm.text.probes import TemplateProbe, shared_length
from looplm.util.errors import LooplmError

_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": True}
_LONGEST_SWITCH = 64  # characters; a longer variable is data, and does not change how calls are written


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._named_tokens = named_tokens

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def probe(self, variables: Mapping[str, Any]) -> TemplateProbe:
        """Of the template that these variables select."""
        switches = {name: value for name, value in variables.items() if _is_switch(name, value)}
        return _probe(self._source(variables) or "", frozenset({**self._named_tokens, **switches}.items()))

    def fitted(self, given: Sequence[Message], variables: Mapping[str, Any]) -> list[Message]:
        """The messages, checked, and holding as text whatever of tools the template would leave out."""
        messages: list[Message] = list(checked_messages(given))
        if not self.mentions("developer"):
            messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
        probe = self.probe(variables)
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls:
            if not probe.writes_calls:
                messages = list(map(with_calls_as_text, messages))
            elif probe.wants_arguments_as_text:
                messages = list(map(with_arguments_as_text, messages))
        if any(message["role"] == "tool" for message in messages):
            # A template that knows nothing of tools may print any role, but results should match our instructions.
            is_in_our_form = (has_calls or variables.get("tools")) and not (probe.lists_tools or probe.writes_calls)
            if is_in_our_form or not probe.writes_results:
                messages = with_results_as_text(messages)
        if variables.get("tools") and not probe.lists_tools:
            messages = with_tools_described(messages, variables["tools"], "system" if probe.takes_system else "user")
        return messages

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if variables.get("continue_final_message"):
            return self._left_open(messages, variables)
        return self._whole(messages, variables)

    def _left_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The chat up to the end of its last message's text, which the model is to go on with."""
        if variables.get("add_generation_prompt"):
            raise LooplmError("continue_final_message cannot go with add_generation_prompt, which starts a new turn")
        *earlier, last = messages
        field = continued_field(variables["continue_final_message"])
        if not isinstance(last.get(field), str):
            raise LooplmError(f"continue_final_message is set, but the last message has no {field!r:.40}")
        mark = _new_mark()
        # The space shows whether the template trims the text.
        marked = dict.fromkeys(REASONING_FIELDS if field in REASONING_FIELDS else [field], f"{last[field]}{mark} ")
        text = self._whole([*earlier, {**last, **marked}], {**variables, "add_generation_prompt": False})
        before, found, after = text.rpartition(mark)
        if not found:
            raise LooplmError(f"continue_final_message is set, but the chat template leaves out the last {field!r:.40}")
        return before if after.startswith(" ") else before.rstrip()

    def _whole(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if variables.get("append_system") and len(messages) > 1 and messages[0]["role"] == "system":
            return self._after_default_system(messages, variables) or self._run(messages, variables)
        return self._run(messages, variables)

    def _after_default_system(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str | None:
        """The chat without its system message, which is then put in after the template's own. None if there is none.

        Passing both as one message would not do: templates space a given message differently, and models notice.
        """
        system, *rest = messages
        mark = _new_mark()
        plain = self._run(rest, variables)
        before, found, after = self._run([{**system, "content": mark}, *rest], variables).partition(mark)
        if not found or not plain.startswith(before):
            return None
        shared = shared_length(plain[len(before) :][::-1], after[::-1])
        end_of_default = len(plain) - shared
        spacing = after[: len(after) - shared]
        if end_of_default == len(before) or spacing.strip():
            return None
        ending = "\n" if spacing else ""
        return f"{plain[:end_of_default]}\n{system['content']}{ending}{plain[end_of_default:]}"

    def _source(self, variables: Mapping[str, Any]) -> str | None:
        with_tools = variables.get("tools") is not None and "tool_use" in self._sources
        return self._sources.get("tool_use" if with_tools else "default")

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        source = self._source(variables)
        if source is None:
            raise LooplmError("this model has no default chat template; use raw completion (generate) instead")
        return run_template(source, {**_DEFAULTS, **self._named_tokens, **variables, "messages": messages})


def _is_switch(name: str, value: Any) -> bool:
    if name in ("add_generation_prompt", "continue_final_message", "append_system"):
        return False
    return isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_SWITCH)


@lru_cache(maxsize=64)
def _probe(source: str, switches: frozenset[tuple[str, Any]]) -> TemplateProbe:
    def render(messages: Sequence[Message], variables: dict[str, Any]) -> str:
        return run_template(source, {**_DEFAULTS, **dict(switches), **variables, "messages": messages})

    return TemplateProbe(render)


def continued_field(continue_final_message: Any) -> str:
    """As in transformers, the option is true for the content, or names another field."""
    return continue_final_message if isinstance(continue_final_message, str) else "content"


def _new_mark() -> str:
    return str(uuid.uuid4().int)
