"""Inkling's turns. Each is a list of messages, and a token says what each message holds:

    <|message_model|><|content_thinking|>TEXT<|end_message|>
    <|message_model|><|content_text|>TEXT<|end_message|>
    <|message_model|>NAME<|content_invoke_tool_json|>{"name":NAME,"args":{...}}<|end_message|>
    <|content_model_end_sampling|>

The prompt does not open the turn, so the model writes all of this itself.
"""

from typing import NamedTuple, Self

import tokenizers

from looplm.text.call_forms import CallForm, JsonBody
from looplm.text.tags import MESSAGE_TAGS
from looplm.text.template import ChatTemplate


class MessageTokens(NamedTuple):
    """The ids of `MESSAGE_TAGS`, in their order."""

    start: int
    thinking: int
    text: int
    call: int
    end: int
    end_of_turn: int

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, template: ChatTemplate) -> Self | None:
        """None unless the tokenizer has them all, and its template writes its turns so."""
        ids = [token for token in map(backend.token_to_id, MESSAGE_TAGS) if token is not None]
        return cls(*ids) if len(ids) == len(MESSAGE_TAGS) and template.mentions(MESSAGE_TAGS[0]) else None


MESSAGE_FORM = CallForm("<|content_invoke_tool_json|>", JsonBody(arguments_key="args"), "")
