"""Several system messages, as agents send them, for a chat template that takes one at the start and no other."""

from collections.abc import Sequence
from typing import Any

from looplm.text.messages import Message, checked_messages

_SYSTEM_ROLES = ("system", "developer")


def has_later_system(messages: Sequence[Any]) -> bool:
    return any(isinstance(each, dict) and each.get("role") in _SYSTEM_ROLES for each in messages[1:])


def with_one_system(given: Sequence[Message]) -> list[dict[str, Any]]:
    """A later system message joins the turn before it, or else the user's next.

    Moving it to the start would change the start of the prompt, and so lose the prefix cache at every turn.
    """
    turns: list[tuple[dict[str, Any], list[str]]] = []  # each with the texts that make up its content
    awaits_user = False
    for message in checked_messages(given):
        is_system = message["role"] in _SYSTEM_ROLES
        may_join = bool(turns) and turns[-1][0]["role"] != "assistant"
        if (is_system and may_join) or (awaits_user and message["role"] == "user"):
            turns[-1][1].append(message["content"])
            awaits_user = awaits_user and is_system
        else:
            awaits_user = is_system and bool(turns)
            turns.append((message | {"role": "user"} if awaits_user else message, [message["content"]]))
    return [message | {"content": "\n\n".join(texts)} for message, texts in turns]
