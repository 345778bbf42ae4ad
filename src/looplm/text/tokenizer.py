"""A checkpoint's tokenizer: prompts and chats to ids, ids to text."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

import tokenizers

from looplm.text.escape import Escaper, encoded
from looplm.text.files import TOKENIZER_PATTERNS, TokenizerFiles, read_tokenizer_files
from looplm.text.messages import Message
from looplm.text.tags import MODEL_TAGS, THINK_END, THINK_START, THINK_TAGS
from looplm.text.template import ChatTemplate
from looplm.text.token_bytes import TokenBytes
from looplm.text.typed_messages import MessageTokens
from looplm.util.errors import LooplmError
from looplm.util.jsons import check_nesting
from looplm.util.memory_path import MemoryPath

_COUNTED_AT_ONCE = 1 << 16  # characters; the library takes some 300 bytes for each
_TOKENS_AT_A_SEAM = 64  # the most that cutting a text adds to its count


class Tokenizer:
    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        self.backend = files.backend
        self.template = ChatTemplate(files.templates, files.named_tokens)
        self.prefix_ids = _prefix_ids(self.backend)  # such as BOS
        self._added = self.backend.get_added_tokens_decoder()
        self.message_tokens = MessageTokens.of(self.backend, self.template)
        # The special tokens that a reader does not see, by id.
        self.hidden = {
            token_id: token.content
            for token_id, token in self._added.items()
            if (token.special and token.content not in MODEL_TAGS) or token_id in (self.message_tokens or ())
        }
        self.later_bytes = TokenBytes(self.backend, self.hidden, starts_text=False)
        self._first_bytes = TokenBytes(self.backend, self.hidden, starts_text=True)
        eos = files.named_tokens.get("eos_token")
        eos_id = self.backend.token_to_id(eos) if eos else None
        self.eos_ids: frozenset[int] = frozenset([] if eos_id is None else [eos_id])
        self.think_start_id: int | None = self.backend.token_to_id(THINK_START)
        self.think_end_id: int | None = self.backend.token_to_id(THINK_END)

    @classmethod
    def from_folder(cls, folder: Path) -> Self | None:
        """None when the folder has no tokenizer.json."""
        files = read_tokenizer_files(folder)
        return None if files is None else cls(files)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self | None:
        """The same from the files' contents by name, such as a model's `companions`."""
        own = [name for name in files if any(map(PurePosixPath(name).full_match, TOKENIZER_PATTERNS))]
        return cls.from_folder(MemoryPath({name: files[name] for name in own if "\\" not in name}))

    def encode(self, text: str) -> list[int]:
        """A raw prompt: with one BOS where the tokenizer adds it, and never with an added end-of-text token."""
        _check_unicode(text)
        ids = encoded(self.backend, text).ids
        spells_prefix = ids[: len(self.prefix_ids)] == self.prefix_ids  # as the text of a rendered chat does
        return ids if spells_prefix else self.prefix_ids + ids

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        return self.encode_rendered(self.render_chat(messages, **variables))

    def render_chat(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The text of a chat, by default ready for the assistant's turn. Training and inference both start here.

        Special tokens that are spelled in messages or variables are escaped, so that `encode_rendered` leaves them
        text. Besides the template's own variables, `continue_final_message` leaves the last message open, and
        `append_system` puts a system message after the template's default one, not in its place.
        """
        if variables:
            check_nesting(variables)
        escaped = self.prepared_messages(messages, variables)
        data = {key: self._escaper.escape(value) for key, value in variables.items() if not key.endswith("_token")}
        text = self.template.render(escaped, variables | data)
        _check_unicode(text)
        return text

    def prepared_messages(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[Any]:
        """The messages as the template gets them: checked, fitted to it, and escaped."""
        return [self._escape_message(message) for message in self.template.fitted(messages, variables)]

    def spells_special(self, text: str) -> bool:
        """Whether a message with this text would have to be escaped."""
        return self._escaper.escape(text) != text

    def is_escaped(self, rendered: str) -> bool:
        """If not, `backend` encodes it as `encode_rendered` does."""
        return self._escaper.mark in rendered

    def encode_rendered(self, rendered: str) -> list[int]:
        """Adds no BOS, since a template writes its own."""
        if self.is_escaped(rendered):
            return self._escaper.encode(rendered)
        return encoded(self.backend, rendered).ids

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text has more than this many tokens. Encoding it whole to find out could take gigabytes."""
        if len(text) <= _COUNTED_AT_ONCE:
            return False
        _check_unicode(text)
        backend = self._escaper.backend if self.is_escaped(text) else self.backend
        count = 0
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            count += len(encoded(backend, text[start : start + _COUNTED_AT_ONCE])) - _TOKENS_AT_A_SEAM
            if count > tokens:
                return True
        return False

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`, so special tokens are spelled out. `TextStream` gives the text for a reader."""
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def visible_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        """What a token adds to the output: nothing for unknown ids, or special tokens other than the model's tags."""
        return self._first_bytes[token_id] if starts_text else self.later_bytes[token_id]

    def spelled_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        """The same, with special tokens spelled out."""
        return self.visible_bytes(token_id, starts_text) or self.decode([token_id]).encode()

    def hidden_in(self, text: str) -> dict[int, str]:
        """Those of the hidden tokens that a text spells."""
        return {token_id: spelling for token_id, spelling in self.hidden.items() if spelling in text}

    def think_tag_at_end(self, prompt_ids: Sequence[int]) -> str | None:
        """The think tag with which a prompt ends, white space aside."""
        if self.think_ids:
            last = next((token for token in reversed(prompt_ids) if not self.later_bytes[token].isspace()), -1)
            return self.think_ids.get(last)
        ending = b""
        for token in reversed(prompt_ids):
            if not self.later_bytes[token] or len(ending) >= len(THINK_END):
                break
            ending = (self.later_bytes[token] + ending).rstrip()
        return next((tag for tag in THINK_TAGS if ending.endswith(tag.encode())), None)

    @cached_property
    def think_ids(self) -> dict[int, str]:
        """Where each think tag is one token, only that token is the tag. Otherwise this is empty, and text counts."""
        if self.think_start_id is None or self.think_end_id is None:
            return {}
        return {self.think_start_id: THINK_START, self.think_end_id: THINK_END}

    @cached_property
    def end_of_turn_ids(self) -> frozenset[int]:
        """The tokens with which the chat template ends an assistant's turn."""
        if self.message_tokens:
            return frozenset([self.message_tokens.end_of_turn])
        probe = self.template.probe({})
        between_turns = self._opening_tags(probe.after_earlier_answer)
        if self.eos_ids.intersection(between_turns):  # a tag before it only closes a part of the turn
            ends = set(self.eos_ids)
        else:
            # A template with nothing after the last turn ends each by opening the next.
            ends = set((self._opening_tags(probe.after_last_answer) or between_turns)[:1])
        if self.template.mentions("tool_calls"):
            ends.update(self._opening_tags(probe.after_calls))
        return frozenset(ends)

    @property
    def can_think(self) -> bool:
        """Whether its chat template has a place for reasoning."""
        return self.message_tokens is not None or self.template.mentions(THINK_START)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.files.templates)

    @cached_property
    def size(self) -> int:
        return self.backend.get_vocab_size()

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.backend)

    def _opening_tags(self, text: str) -> list[int]:
        """The control tokens with which a text begins, one straight after the other."""
        ids = []
        for token_id in encoded(self.backend, text.lstrip()).ids:
            token = self._added.get(token_id)
            if token is None or token.content in MODEL_TAGS:
                break
            if not (token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)):
                break
            ids.append(token_id)
        return ids

    def _escape_message(self, message: Message) -> Message:
        escaped = self._escaper.escape(message)
        if message["role"] == "assistant":
            # The model wrote these tags as tokens, and templates split its earlier turns on them.
            escaped["content"] = self._escaper.escape(message["content"], keep=MODEL_TAGS)
        return escaped


def _prefix_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What the post-processor puts before a text. What it puts after would tell the model that the text is over."""
    stand_in = 2**32 - 1
    probe = backend.encode("", add_special_tokens=False)
    probe.pad(1, pad_id=stand_in)
    ids = backend.post_process(probe).ids
    return ids[: ids.index(stand_in)]


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise LooplmError(f"the prompt is not valid Unicode: it holds the lone surrogate U+{code:04X}") from error
