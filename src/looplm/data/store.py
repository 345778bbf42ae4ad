"""A source's tokens, made once and mapped from disk.

| File    | Holds                                                              |
| text    | the documents end to end, each after the token that opens one      |
| tokens  | the examples (chats and completions) end to end                    |
| learned | for each of those tokens, whether it has a loss                    |
| ends    | 0, and then where each example ends                                |
| keys    | for each example, a hash of its prompt and one of its whole record |

Of a streamed source only the head is stored. It stands for the source wherever a sample will do, as for validation.
"""

import hashlib
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np
from rich.console import Console

from looplm.data.cache import cached, digest, mapped
from looplm.data.chats import ChatEncoder
from looplm.data.documents import Text
from looplm.data.encoder import Encoder, Run
from looplm.data.ids import Ids
from looplm.data.messages import is_response
from looplm.data.records import Chat, Completion, Omission, Record, size_of, texts_of
from looplm.data.shuffle import keyed
from looplm.data.sources import Files
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import cache_root, reading

_BATCH_CHARACTERS = 1 << 20
_FINGERPRINTED = ("text", "tokens", "learned", "ends")
_FILES = (*_FINGERPRINTED, "keys")
HEAD_CHARACTERS = 1 << 21  # saved runs rely on it
_MOST_OMISSIONS = 16  # kinds that are reported


@dataclass
class Facts:
    documents: int = 0
    blank_documents: int = 0
    chats: int = 0
    completions: int = 0
    id_examples: int = 0
    longest: int = 0  # the context that the longest example needs
    longest_place: str = ""
    fingerprint: str = ""
    omissions: dict[str, str] = field(default_factory=dict)  # what training does not see, and where it first is
    goes_on: bool = False  # this is only the head of a stream
    plain: bool = True  # no record needed more than the tokenizer and the template


class Store:
    def __init__(
        self, source: Files, files: Mapping[str, np.ndarray], facts: Facts, dtype: np.dtype, folder: Path | None
    ) -> None:
        """`files` hold bytes. They are mapped from `folder`, if they are on disk."""
        self.name = source.name
        self.folder = folder
        self.facts = facts
        self.stream = source if source.settings.streaming else None
        self.plain = facts.plain and not source.named_twice and not source.skipped
        self.text = files["text"].view(dtype)
        self._tokens = files["tokens"].view(dtype)
        self._learned = files["learned"].view(np.bool_)
        self.ends = files["ends"].view(np.int64)
        self.keys = files["keys"].view(np.uint64).reshape(-1, 2)  # [example, (prompt, record)]
        self.examples = len(self.ends) - 1

    def example(self, index: int, context: int) -> Run:
        """Cut to what a row of `context` positions can hold."""
        start, end = self.ends[index : index + 2]
        end = min(end, start + context + 1)
        return Run(self._tokens[start:end], self._learned[start:end])


def open_store(source: Files, encoder: Encoder) -> Store:
    """From the cache, where it is put first if need be."""
    records: Iterable[Record] = chain.from_iterable(source.streams())
    goes_on = False
    if source.settings.streaming:
        records, goes_on = _head(records)
        state = digest(goes_on, [_content(record) for record in records])
    else:
        state = digest([_state(path) for path in source.paths])

    def build(folder: Path) -> dict[str, Any]:
        return asdict(_write(source, records, encoder, folder)) | {"goes_on": goes_on}

    place = digest(os.path.abspath(source.name), encoder.fingerprint, *map(str, source.skipped))
    folder, stored = cached(cache_root() / "data", place, state, build)
    facts = Facts(**stored)
    if facts.blank_documents:
        message = f"{source.name}: texts that are empty are left out, {facts.blank_documents} in all"
        warnings.warn(message, LooplmWarning, 2)
    for what, first_place in facts.omissions.items():
        warnings.warn(f"{first_place}: {what}", LooplmWarning, 2)
    return Store(source, {name: mapped(folder / name, np.uint8) for name in _FILES}, facts, encoder.dtype, folder)


def store_in_memory(source: Files, records: list[Record], encoder: Encoder) -> Store:
    """Of some of a source's records."""
    files = {name: io.BytesIO() for name in _FILES}
    writer = _Writer(files, encoder, source.settings.skip_bad)
    for batch in _batches(records):
        writer.add(batch)
    facts = writer.finish()
    arrays = {name: np.frombuffer(file.getvalue(), np.uint8) for name, file in files.items()}
    return Store(source, arrays, facts, encoder.dtype, None)


def _head(records: Iterable[Record]) -> tuple[list[Record], bool]:
    """The first records, and whether there may be more."""
    head = []
    size = 0
    for record in records:
        head.append(record)
        size += size_of(record) if not isinstance(record, Omission) or record.whole_record else 0
        if size >= HEAD_CHARACTERS:
            return head, True
    return head, False


def _content(record: Record) -> list[Any]:
    """Such that `repr` shows all of it."""
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in record]


def prompt_key(prompt: str) -> int:
    """The same for prompts that differ only in spacing and letter case."""
    return keyed("".join(prompt.casefold().split()))


def _keys(record: Chat | Completion | Ids) -> tuple[int, int]:
    """A chat's prompt is what the user says before the first response."""
    if isinstance(record, Ids):
        whole = keyed(record.ids.tobytes().hex())
        asked = record.ids[: np.argmax(np.asarray(record.learned))]
        return keyed(asked.tobytes().hex()) if len(asked) else whole, whole
    if isinstance(record, Completion):
        prompt = record.prompt
    else:
        before = [record.messages[0], *takewhile(lambda message: not is_response(message), record.messages[1:])]
        prompt = " ".join(message["content"] for message in before if message["role"] == "user")
    whole = keyed("\0".join(texts_of(record)))
    return prompt_key(prompt) if prompt.strip() else whole, whole


def _state(path: Path) -> tuple[Any, ...]:
    """Changes whenever the file does, even if it keeps its size and date."""
    with reading(path):
        file = path.stat()
    return str(path.resolve()), file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino


def _write(source: Files, records: Iterable[Record], encoder: Encoder, folder: Path) -> Facts:
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        status = stack.enter_context(Console(stderr=True).status("tokenising"))
        writer = _Writer(files, encoder, source.settings.skip_bad)
        for batch in _batches(records):
            writer.add(batch)
            status.update(f"tokenising: {writer.tokens:,} tokens")
        is_empty = not writer.tokens
        facts = writer.finish()
    if is_empty:
        causes = [f" ({place}: {what})" for what, place in facts.omissions.items()]
        raise LooplmError(f"{source.name} holds no text and no examples{''.join(causes[:1])}")
    source.columns.check_found(source.name)
    return facts


class _Writer:
    def __init__(self, files: Mapping[str, IO[bytes]], encoder: Encoder, skip_bad: bool) -> None:
        self._files = files
        self._hashes = {name: hashlib.sha256() for name in _FINGERPRINTED}
        self._encoder = encoder
        self._chats = ChatEncoder(encoder, skip_bad)
        self._facts = Facts()
        self._example_tokens = 0
        self._append("ends", [0], np.int64)

    @property
    def tokens(self) -> int:
        return self._example_tokens + self._files["text"].tell() // self._encoder.dtype.itemsize

    def add(self, batch: list[Record]) -> None:
        ready = [self._checked(record) for record in batch if isinstance(record, Ids)]
        self._add_texts([record for record in batch if _is_document(record)])
        self._add_id_examples([record for record in ready if record.learned is not None])
        self._add_completions([record for record in batch if isinstance(record, Completion)])
        self._add_chats([record for record in batch if isinstance(record, Chat)])
        self._note([record for record in batch if isinstance(record, Omission)])

    def finish(self) -> Facts:
        facts = self._facts
        encoder = self._encoder
        if facts.documents and encoder.opening_id != encoder.end_id:  # otherwise the first token ends the last document
            self._append("text", [encoder.end_id], encoder.dtype)
        facts.omissions |= self._chats.omissions
        facts.plain &= encoder.plain and self._chats.plain
        facts.fingerprint = hashlib.sha256(b"".join(each.digest() for each in self._hashes.values())).hexdigest()
        return facts

    def _append(self, name: str, values: Any, dtype: Any) -> None:
        data = np.asarray(values, dtype).tobytes()
        self._files[name].write(data)
        if name in self._hashes:
            self._hashes[name].update(data)

    def _checked(self, record: Ids) -> Ids:
        limit = self._encoder.id_limit
        strange = record.ids[(record.ids < 0) | (record.ids >= limit)]
        if len(strange):
            cause = f"the id {strange[0]} is not one of this tokenizer's {limit:,}"
            raise LooplmError(f"{record.place}: {cause}; the ids must be made by the model's own tokenizer")
        return record

    def _add_texts(self, pieces: list[Any]) -> None:
        """Each is a `Text`, or `Ids`."""
        facts = self._facts
        encoder = self._encoder
        encoded = iter(encoder.encode_pieces([piece for piece in pieces if isinstance(piece, Text) and piece.text]))
        for piece in pieces:
            if not len(piece.text if isinstance(piece, Text) else piece.ids):
                facts.blank_documents += piece.opens and piece.closes
                continue
            spelled = next(encoded) if isinstance(piece, Text) else piece.ids.tolist()
            ids = encoder.without_separators(piece, spelled)
            facts.plain &= len(ids) == len(spelled)
            within = ids.count(encoder.opening_id) if isinstance(piece, Ids) else 0  # a flat file has many documents
            if piece.opens:
                ids = encoder.separator(first=not facts.documents) + ids
            facts.documents += piece.opens + within
            self._append("text", ids, encoder.dtype)

    def _add_id_examples(self, records: list[Ids]) -> None:
        self._facts.id_examples += len(records)
        self._add_examples([(record, Run(record.ids, record.learned)) for record in records])

    def _add_completions(self, records: list[Completion]) -> None:
        runs = self._encoder.completions([(record.prompt, record.completion) for record in records])
        stops = tuple(self._encoder.decode([token]) for token in self._encoder.stop_ids)
        self._facts.completions += len(records)
        self._facts.plain &= not any(record.completion.endswith(stops) for record in records)
        self._add_examples(list(zip(records, runs, strict=True)))

    def _add_chats(self, chats: list[Chat]) -> None:
        self._facts.chats += len(chats)
        self._facts.plain &= all(chat.plain for chat in chats)
        self._add_examples(list(self._chats.examples(chats)))

    def _add_examples(self, examples: list[tuple[Any, Run]]) -> None:
        if not examples:
            return
        runs = [run for _, run in examples]
        ends = self._example_tokens + np.cumsum([len(run.tokens) for run in runs])
        self._example_tokens = int(ends[-1])
        self._append("tokens", np.concatenate([run.tokens for run in runs]), self._encoder.dtype)
        self._append("learned", np.concatenate([run.learned for run in runs]), np.bool_)
        self._append("ends", ends, np.int64)
        self._append("keys", [_keys(record) for record, _ in examples], np.uint64)
        record, longest = max(examples, key=lambda example: example[1].length)
        if longest.length > self._facts.longest:
            self._facts.longest = longest.length
            self._facts.longest_place = record.place

    def _note(self, omissions: list[Omission]) -> None:
        noted = self._facts.omissions
        for omission in omissions:
            self._facts.plain &= not omission.whole_record
            if len(noted) < _MOST_OMISSIONS:
                noted.setdefault(omission.what, omission.place)


def _is_document(record: Record) -> bool:
    return isinstance(record, Text) or (isinstance(record, Ids) and record.learned is None)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Enough to keep the tokenizer's threads busy."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        if not isinstance(record, Omission):  # a batch's examples are stored by kind, so its ends decide their order
            size += size_of(record)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch
