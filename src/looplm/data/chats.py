"""Turns chats into tokens by the model's own template, and marks those that the model is to learn.

Each response is rendered twice: the prompt that inference would send for it, and the chat up to its end. What the
second adds to the first is learned. So the template needs no marks, and may be any program.
"""

import uuid
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from looplm.data.encoder import Encoder, Run
from looplm.data.fields import is_empty
from looplm.data.messages import Message, is_plain, is_response
from looplm.data.records import Chat, left_out, texts_of
from looplm.data.words import Span, WordEncoder
from looplm.text.messages import REASONING_FIELDS
from looplm.text.tags import THINK_TAGS
from looplm.util.errors import LooplmError

_THINK_START, _THINK_END = THINK_TAGS
_PLACEHOLDER = str(uuid.uuid4().int)  # digits, which filters leave alone
_BOOKKEEPING = ("role", "id", "tool_call_id")  # a message's fields that no model needs to see
_HEADER_CHARACTERS = 8  # enough of a prompt's end to know it again


class _Version(NamedTuple):
    """A chat as it stands after some turn."""

    text: str
    responses: list[Span]  # in characters


class _Renderer:
    """Renders the beginnings of one chat, as inference would."""

    def __init__(self, encoder: Encoder, chat: Chat) -> None:
        self._encoder = encoder
        self.place = chat.place
        self._variables = dict(chat.options)
        if chat.tools:
            self._variables["tools"] = chat.tools
        self.messages = chat.messages
        self._is_prepared = not self._variables
        if self._variables or _needs_no_preparing(encoder, chat):
            return
        # Tools may add and merge messages. Without them each message stands alone, so it is checked only once.
        self._is_prepared = not any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
        if self._is_prepared:
            self.messages = encoder.prepared_messages(chat.messages, {})

    def render(self, messages: Sequence[Any], as_prompt: bool = False) -> str:
        """`messages` are taken from `self.messages`."""
        variables = self._variables | {"add_generation_prompt": as_prompt}
        if self._is_prepared:
            return self._encoder.template.render(messages, variables)
        return self._encoder.render_chat(messages, **variables)


def _needs_no_preparing(encoder: Encoder, chat: Chat) -> bool:
    """So it is with most chats: only speakers and their texts, which spell no special token."""
    return all(map(is_plain, chat.messages)) and not encoder.spells_special("".join(texts_of(chat)))


class ChatEncoder:
    """For the chats of one source."""

    def __init__(self, encoder: Encoder, skip_bad: bool = False) -> None:
        self._encoder = encoder
        self._skip_bad = skip_bad
        self._stops = [encoder.decode([token]) for token in encoder.stop_ids]
        self._end_of_turn = min(encoder.end_of_turn_ids or encoder.eos_ids, default=encoder.end_id)
        self._checked: set[tuple[str, str]] = set()  # (role, field)
        self.omissions: dict[str, str] = {}  # what the template leaves out, and where it first does
        self.plain = True  # every example so far is just what the template wrote

    def examples(self, chats: Sequence[Chat]) -> Iterator[tuple[Chat, Run]]:
        versions = [(chat, version) for chat in chats for version in self._versions(chat)]
        texts = [version.text for _, version in versions]
        encoded = self._words.encode(texts, [version.responses for _, version in versions]) if texts else []
        for (chat, (text, responses)), (ids, spans) in zip(versions, encoded, strict=True):
            if self._encoder.is_escaped(text):  # rare: a message spells a special token
                ids = self._encoder.encode_rendered(text)
                spans = [self._escaped_span(text, span, ids) for span in responses]
            yield chat, self._run(chat, ids, spans)

    @cached_property
    def _words(self) -> WordEncoder:
        return WordEncoder(self._encoder.backend)

    def _versions(self, chat: Chat) -> list[_Version]:
        """Usually one. Some templates rewrite earlier turns, as to drop their reasoning: then each is an example.

        So it is for a prefix LM, which reads the earlier turns afresh, both ways, as part of each prompt.
        """
        versions: list[_Version] = []
        turns = [index for index, message in enumerate(chat.messages) if index and is_response(message)]
        try:
            renderer = _Renderer(self._encoder, chat)
            for index in turns:
                text, start = self._response(renderer, index)
                earlier = []
                if versions and not self._encoder.prefix_lm and text.startswith(versions[-1].text):
                    earlier = versions.pop().responses
                versions.append(_Version(text, [*earlier, (start, len(text))]))
            self._check_fields(chat, renderer, turns[-1])
        except LooplmError as error:
            if not self._encoder.has_chat_template:
                advice = "train with --chat-template, or on records of prompt and completion"
                raise LooplmError(f"{chat.place}: this model has no chat template; {advice}") from None
            refusal = LooplmError(f"{chat.place}: {error}")
            if not self._skip_bad:
                raise refusal from None
            omission = left_out(refusal)
            self.omissions.setdefault(omission.what, omission.place)
            return []
        return versions

    def _response(self, renderer: _Renderer, index: int) -> tuple[str, int]:
        """The text through the response at `index`, and where that response starts."""
        before = renderer.messages[:index]
        response = renderer.messages[index]
        prompt = renderer.render(before, as_prompt=True)
        text = renderer.render([*before, response])

        if _THINK_END in response["content"] and _THINK_END not in text[_shared(prompt, text) :]:
            text = self._with_reasoning(renderer, index, prompt, text)
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._after_prompt(renderer, before, prompt, text)
        if not text[start:].strip():
            raise LooplmError("the chat template writes nothing for the assistant's reply")
        if not any(stop in text[start:] for stop in self._stops):  # nothing would teach the model to stop
            if not self._encoder.end_of_turn_ids:  # otherwise it opens the next turn, and its place is fixed
                text = text.rstrip()
            text += self._encoder.decode([self._end_of_turn])
            self.plain = False
        return text, start

    def _with_reasoning(self, renderer: _Renderer, index: int, prompt: str, text: str) -> str:
        """For a template that cuts the reasoning out of every turn, though the model has to write it."""
        response = renderer.messages[index]
        if prompt.rstrip().endswith(_THINK_END):  # the prompt turns thinking off
            if response["content"].partition(_THINK_END)[0].replace(_THINK_START, "").strip():
                what = "reasoning is left out, since thinking is off; turn it on in 'chat_template_kwargs'"
                self.omissions.setdefault(what, renderer.place)
            return text
        self.plain = False
        hidden = response | {"content": response["content"].replace(_THINK_END, _PLACEHOLDER)}
        return renderer.render([*renderer.messages[:index], hidden]).replace(_PLACEHOLDER, _THINK_END)

    def _after_prompt(self, renderer: _Renderer, before: list[Message], prompt: str, text: str) -> tuple[str, int]:
        """For a template that writes the same messages in one way as a prompt, and in another before a reply."""
        self.plain = False
        stand_in = {"role": "assistant", "content": _PLACEHOLDER}
        opening = renderer.render([*before, stand_in]).partition(_PLACEHOLDER)[0]
        header = opening.rstrip()
        if text.startswith(header) and header.endswith(prompt.rstrip()[-_HEADER_CHARACTERS:]):
            # They differ further up, as in where the system message goes. The reply must follow the real prompt.
            text = prompt.rstrip() + text.removeprefix(header)
            return text, _shared(prompt, text)
        return text, max(_shared(prompt, text), _shared(opening, text))

    def _check_fields(self, chat: Chat, renderer: _Renderer, last: int) -> None:
        """Finds out, once for each role and field, whether the template writes it. `last` is the last response."""
        for index, message in enumerate(chat.messages[: last + 1]):
            role = message["role"]
            if role == "assistant" and not (index and is_response(message)):
                continue  # templates shorten earlier turns on purpose
            for name, value in message.items():
                if (role, name) in self._checked or name in _BOOKKEEPING or is_empty(value):
                    continue
                self._checked.add((role, name))
                if (role, name) == ("tool", "name") or self._writes(renderer, index, name, last):
                    continue
                if role == "assistant" and name in ("content", "tool_calls", *REASONING_FIELDS):
                    raise LooplmError(f"this model's chat template leaves out {name}; write it in the content")
                what = f"this model's chat template leaves out the {name!r:.40} of {role} messages"
                self.omissions.setdefault(what, chat.place)

    def _writes(self, renderer: _Renderer, index: int, name: str, last: int) -> bool:
        """Whether the text changes with a field of the message at `index`."""
        message = renderer.messages[index]
        if name == "content":
            changed = message | {name: message[name] + _PLACEHOLDER}
        else:
            names = REASONING_FIELDS if name in REASONING_FIELDS else (name,)
            changed = {key: value for key, value in message.items() if key not in names}
        as_prompt = message["role"] != "assistant"
        messages = renderer.messages[: last if as_prompt else index + 1]
        text = renderer.render(messages, as_prompt)
        messages[index] = changed
        try:
            return renderer.render(messages, as_prompt) != text
        except LooplmError:  # it cannot do without
            return True

    def _escaped_span(self, text: str, span: Span, ids: Sequence[int]) -> Span:
        first, last = (_shared(self._encoder.encode_rendered(text[:end]), ids) for end in span)
        return first, last

    def _run(self, chat: Chat, ids: Sequence[int], spans: list[Span]) -> Run:
        learned = np.zeros(len(ids), np.bool_)
        end = 0
        for start, end in spans:
            # The model stops at the end of its turn. What follows is the template's.
            stops = (index for index in reversed(range(start, end)) if ids[index] in self._encoder.stop_ids)
            end = next(stops, end - 1) + 1
            learned[start:end] = True
        if not learned[1:].any():
            raise LooplmError(f"{chat.place}: the chat template writes nothing for the assistant's reply")
        if ids[end - 1] not in self._encoder.stop_ids:  # the tokenizer took its spelling for text
            self.plain = False
            return Run(np.array([*ids[:end], self._end_of_turn]), np.append(learned[:end], True))
        return Run(np.array(ids[:end], np.int64), learned[:end])


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a start they have in common."""
    ends = range(min(len(first), len(second)))
    return bisect_left(ends, True, key=lambda end: first[: end + 1] != second[: end + 1])
