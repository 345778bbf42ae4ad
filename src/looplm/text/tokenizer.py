"""A checkpoint's tokenizer: prompts and chats to ids, ids to text."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from looplm.text.escape import Escaper, encoded
from looplm.text.files import TOKENIZER_FILES, TokenizerFiles, read_tokenizer_files
from looplm.text.tags import MODEL_TAGS, THINK_TAGS
from looplm.text.template import Message, checked_messages, render_chat
from looplm.text.token_bytes import token_bytes
from looplm.util.errors import LooplmError


class Tokenizer:
    def __init__(self, files: TokenizerFiles) -> None:
        self.files, backend = files, files.backend
        self._backend, self._named_tokens, self._templates = files
        self._prefix_ids = _prefix_ids(backend)
        self._bytes: dict[tuple[int, bool], bytes] = {}
        self._hidden_ids = {
            token_id
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token.content not in MODEL_TAGS
        }
        eos = files.named_tokens.get("eos_token")
        eos_id = backend.token_to_id(eos) if eos else None
        self.eos_ids: frozenset[int] = frozenset([] if eos_id is None else [eos_id])
        self.think_start_id: int | None = backend.token_to_id(THINK_TAGS[0])
        self.think_end_id: int | None = backend.token_to_id(THINK_TAGS[1])

    @classmethod
    def from_folder(cls, folder: Path) -> Tokenizer | None:
        """None when the folder has no tokenizer.json."""
        files = read_tokenizer_files(folder)
        return None if files is None else cls(files)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Tokenizer | None:
        """The same from the files' contents by name, such as a model's `companions`."""
        with TemporaryDirectory() as folder:
            for name in files.keys() & TOKENIZER_FILES:
                Path(folder, name).write_bytes(files[name])
            try:
                return cls.from_folder(Path(folder))
            except LooplmError as error:
                raise LooplmError(str(error).replace(folder + os.sep, "")) from error

    def encode(self, text: str) -> list[int]:
        """A raw prompt: with BOS where the tokenizer adds one, and never with an added end-of-text token."""
        _check_unicode(text)
        return self._prefix_ids + encoded(self._backend, text).ids

    def encode_chat(self, messages: Sequence[Message], /, **template_options: Any) -> list[int]:
        """A chat, ready for the assistant's turn. Special tokens spelled in messages or options stay text.

        With `append_system=True`, a system message follows the template's default one instead of replacing it.
        """
        escaper = self._escaper
        escaped = [self._escape_message(message) for message in checked_messages(messages)]
        data = {key: escaper.escape(value) for key, value in template_options.items() if not key.endswith("_token")}
        text = render_chat(self._templates, escaped, self._named_tokens | template_options | data)
        _check_unicode(text)
        if escaper.mark in text:
            return escaper.encode(text)
        return encoded(self._backend, text).ids  # the template writes its own BOS

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`, so special tokens are spelled out. `TextStream` gives the text for a reader."""
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def visible_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        """What a token adds to the output: nothing for unknown ids, or special tokens other than the model's tags."""
        key = (token_id, starts_text)
        if key not in self._bytes:
            token = None if token_id in self._hidden_ids else self._backend.id_to_token(token_id)
            self._bytes[key] = b"" if token is None else token_bytes(self._backend.decoder, token, starts_text)
        return self._bytes[key]

    def spelled_bytes(self, token_id: int, starts_text: bool = False) -> bytes:
        """The same, with special tokens spelled out."""
        return self.visible_bytes(token_id, starts_text) or self.decode([token_id]).encode()

    def final_tag(self, prompt_ids: Sequence[int]) -> int | None:
        """The think tag with which a prompt ends, white space aside."""
        last = next((i for i in reversed(prompt_ids) if not self.visible_bytes(i).isspace()), None)
        return last if self.has_think_tags and last in (self.think_start_id, self.think_end_id) else None

    def template_mentions(self, word: str) -> bool:
        return any(word in source for source in self._templates.values())

    @property
    def has_think_tags(self) -> bool:
        return None not in (self.think_start_id, self.think_end_id)

    @cached_property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._backend)

    def _escape_message(self, message: Message) -> Message:
        escaped = self._escaper.escape(message)
        if message["role"] == "assistant" and "content" in message:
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
