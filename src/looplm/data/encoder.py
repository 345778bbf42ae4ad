"""Turns records into tokens, and marks those that the model is to learn."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from looplm.data.records import REASONING, Chat, Completion, is_response
from looplm.text import TOKENIZER_FILES, Tokenizer
from looplm.text.template import checked_messages, render_chat
from looplm.util.errors import LooplmError

NO_LOSS = -100

type Span = tuple[int, int]


class Run(NamedTuple):
    """Tokens that attend to each other. Each but the first is a target if it is `learned`."""

    tokens: np.ndarray
    learned: np.ndarray | None = None  # None for all

    @property
    def length(self) -> int:
        """The positions that it takes in a row: its last token is only a target."""
        return len(self.tokens) - 1

    @property
    def targets(self) -> np.ndarray:
        targets = self.tokens[1:].astype(np.int64)
        return targets if self.learned is None else np.where(self.learned[1:], targets, NO_LOSS)


class Encoder(Tokenizer):
    """Gives training the very tokens that `generate` and `chat` will give the model."""

    stop_ids: frozenset[int]
    end_id: int  # of a text
    fingerprint: str
    _kept_fields: set[str]

    @classmethod
    def from_companions(cls, companions: Mapping[str, bytes]) -> Encoder:
        self = cls.from_files(dict(companions))
        if not isinstance(self, Encoder):
            raise LooplmError("data needs a tokenizer, and this model has no tokenizer.json")
        stops = json.loads(companions.get("generation_config.json", "{}")).get("eos_token_id", [])
        self.stop_ids = self.eos_ids | frozenset(stops if isinstance(stops, list) else [stops])
        if not self.stop_ids:
            raise LooplmError("this tokenizer has no eos_token, which must stand between documents")
        self.end_id = min(self.stop_ids)  # where there is an end of turn too, it was added later
        files = [hashlib.sha256(companions.get(name, b"")).hexdigest() for name in TOKENIZER_FILES]
        self.fingerprint, self._kept_fields = repr((files, sorted(self.stop_ids))), set()
        return self

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.size < 60_000 else np.uint32)  # ids may have gaps

    @property
    def opening_id(self) -> int:
        """What the first token of a document follows."""
        return self._prefix_ids[0] if self._prefix_ids else self.end_id

    def separator(self, first: bool) -> list[int]:
        """What stands before a document: the end of the last one, and BOS where the tokenizer has it."""
        if not self._prefix_ids or self._prefix_ids == [self.end_id]:
            return [self.end_id]
        return self._prefix_ids if first else [self.end_id, *self._prefix_ids]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def count_bytes(self, targets: np.ndarray) -> int:
        """Of the text that the targets stand for."""
        tokens, counts = np.unique(targets[targets != NO_LOSS], return_counts=True)
        return sum(
            len(self.visible_bytes(token)) * count
            for token, count in zip(tokens.tolist(), counts.tolist(), strict=True)
        )

    def examples(self, records: Sequence[Chat | Completion]) -> Iterator[tuple[str, Run]]:
        """Each record's place and tokens."""
        completions = [record for record in records if isinstance(record, Completion)]
        runs = self.completions([(record.prompt, record.completion) for record in completions])
        yield from zip((record.place for record in completions), runs, strict=True)
        chats = [(chat.place, *part) for chat in records if isinstance(chat, Chat) for part in self._rendered(chat)]
        encodings = self._backend.encode_batch([text for _, text, _ in chats], add_special_tokens=False)
        for (place, text, spans), encoding in zip(chats, encodings, strict=True):
            if self._escaper.mark in text:  # rare: a message spells a special token
                ids = self._escaper.encode(text)
                found = [self._escaped_span(text, span, ids) for span in spans]
            else:
                ids, offsets = encoding.ids, encoding.offsets
                found = [_token_span(offsets, span) for span in spans]
            yield place, self._responses(place, ids, found)

    def completions(self, pairs: Sequence[tuple[str, str]]) -> list[Run]:
        """A prompt is encoded by itself, as it will be when the model has to complete it."""
        ids, runs = self.encode_all([text for pair in pairs for text in pair]), []
        for prompt, completion in zip(ids[::2], ids[1::2], strict=True):
            prompt = self._prefix_ids + prompt or [self.end_id]
            tokens = np.array([*prompt, *completion, self.end_id])
            runs.append(Run(tokens, np.arange(len(tokens)) >= len(prompt)))
        return runs

    def _rendered(self, chat: Chat) -> list[tuple[str, list[Span]]]:
        """The chat's text, and where its responses are: each is what its turn adds to the prompt for that turn.

        Some templates rewrite earlier turns, for one to drop their reasoning. Then each version is an example.
        """
        parts: list[tuple[str, list[Span]]] = []
        try:
            messages = [self._escape_message(message) for message in checked_messages(chat.messages)]
            variables = self._named_tokens | {"tools": self._escaper.escape(chat.tools)}
            for index in (index for index in range(1, len(messages)) if is_response(messages[index])):
                prompt = render_chat(self._templates, messages[:index], variables)
                text = self._through(messages[: index + 1], variables)
                start = len(prompt) if text.startswith(prompt) else _shared(prompt, text)
                earlier = parts.pop()[1] if parts and text.startswith(parts[-1][0]) else []
                parts.append((text, [*earlier, (start, len(text))]))
        except LooplmError as error:
            advice = "" if self._templates else ", with records of prompt and completion"
            raise LooplmError(f"{chat.place}: {error}{advice}") from None
        return parts

    def _through(self, messages: list[Mapping[str, Any]], variables: dict[str, Any]) -> str:
        """The text up to the end of a response, none of which the template may leave out."""
        variables = variables | {"add_generation_prompt": False}
        text, last = render_chat(self._templates, messages, variables), messages[-1]
        for names in (REASONING, ("tool_calls",)):
            if last.get(names[0]) and names[0] not in self._kept_fields:
                without = {key: value for key, value in last.items() if key not in names}
                if render_chat(self._templates, [*messages[:-1], without], variables) == text:
                    raise LooplmError(f"this model's chat template leaves out {names[0]}; write it in the content")
                self._kept_fields.add(names[0])
        return text

    def _escaped_span(self, text: str, span: Span, ids: list[int]) -> Span:
        first, last = (_shared(self._escaper.encode(text[:end]), ids) for end in span)
        return first, last

    def _responses(self, place: str, ids: list[int], spans: list[Span]) -> Run:
        learned, last = np.zeros(len(ids), np.bool_), 0
        for first, last in spans:
            # The model stops at the end of its turn. What follows is the template's.
            last = next((index + 1 for index in range(last - 1, first - 1, -1) if ids[index] in self.stop_ids), last)
            learned[first:last] = True
        if not learned[1:].any():
            raise LooplmError(f"{place}: the chat template writes nothing for the assistant's reply")
        return Run(np.array(ids[:last]), learned[:last])


def _token_span(offsets: list[Span], span: Span) -> Span:
    """The tokens that have a character in `span`."""
    first = bisect_right(offsets, span[0], key=lambda offset: max(offset[1], offset[0] + 1))
    return first, bisect_left(offsets, span[1], key=lambda offset: offset[0])


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a start they have in common."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda end: first[: end + 1] != second[: end + 1])
