"""A source's tokens, made once and mapped from disk."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from looplm.data.cache import cached, digest, mapped
from looplm.data.encoder import Encoder, Run
from looplm.data.records import Chat, Completion, Record, Text, texts_of
from looplm.data.sources import Files
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import cache_root, reading

_BATCH_CHARACTERS = 1 << 20
_ARRAYS = ("text", "tokens", "learned", "ends")


@dataclass
class Facts:
    documents: int = 0
    blank_documents: int = 0
    chats: int = 0
    completions: int = 0
    longest: int = 0  # the context that the longest example needs
    longest_place: str = ""
    fingerprint: str = ""


class Store:
    """`text` has the documents end to end, each after the token that opens one. Chats and completions are examples."""

    def __init__(self, source: Files, encoder: Encoder) -> None:
        self.name = source.name
        place = digest(os.path.abspath(source.name), encoder.fingerprint)
        state = digest([_state(path) for path in source.paths])
        self.folder, facts = cached(cache_root() / "data", place, state, lambda into: _write(source, encoder, into))
        self.facts = Facts(**facts)
        kinds = (encoder.dtype, encoder.dtype, np.bool_, np.int64)
        arrays = [mapped(self.folder / name, kind) for name, kind in zip(_ARRAYS, kinds, strict=True)]
        self.text, self._tokens, self._learned, self.ends = arrays
        self.examples = len(self.ends) - 1
        if blank := self.facts.blank_documents:
            warnings.warn(f"{self.name}: texts that are empty are left out, {blank} in all", LooplmWarning, 2)

    def example(self, index: int, context: int) -> Run:
        """Cut to what a row of `context` positions can hold."""
        start, end = self.ends[index : index + 2]
        end = min(end, start + context + 1)
        return Run(self._tokens[start:end], self._learned[start:end])


def _state(path: Path) -> tuple[Any, ...]:
    """Changes whenever the file does, even if it keeps its size and date."""
    with reading(path):
        file = path.stat()
    return str(path.resolve()), file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino


def _write(source: Files, encoder: Encoder, folder: Path) -> dict[str, Any]:
    facts, hashes, example_tokens, count = Facts(), {name: hashlib.sha256() for name in _ARRAYS}, 0, 0
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        status = stack.enter_context(Console(stderr=True).status("tokenising"))

        def append(name: str, values: Any, dtype: Any = encoder.dtype) -> None:
            data = np.asarray(values, dtype).tobytes()
            files[name].write(data)
            hashes[name].update(data)

        append("ends", [0], np.int64)
        for batch in _batches(chain.from_iterable(source.streams())):
            texts = [record for record in batch if isinstance(record, Text) and record.text]
            facts.blank_documents += sum(record == Text("") for record in batch)
            facts.chats += sum(isinstance(record, Chat) for record in batch)
            facts.completions += sum(isinstance(record, Completion) for record in batch)
            for piece, ids in zip(texts, encoder.encode_all([piece.text for piece in texts]), strict=True):
                append("text", encoder.separator(first=not facts.documents) + ids if piece.opens else ids)
                facts.documents += piece.opens
            for place, run in encoder.examples([record for record in batch if not isinstance(record, Text)]):
                example_tokens += len(run.tokens)
                append("tokens", run.tokens)
                append("learned", run.learned, np.bool_)
                append("ends", [example_tokens], np.int64)
                if run.length > facts.longest:
                    facts.longest, facts.longest_place = run.length, place
            count = example_tokens + files["text"].tell() // encoder.dtype.itemsize
            status.update(f"tokenising: {count:,} tokens")
        if facts.documents and encoder.opening_id != encoder.end_id:  # otherwise the first token ends the last document
            append("text", [encoder.end_id])
        if not count:
            raise LooplmError(f"{source.name} holds no text and no examples")
    facts.fingerprint = hashlib.sha256(b"".join(each.digest() for each in hashes.values())).hexdigest()
    return asdict(facts)


def _batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    """Enough to keep the tokenizer's threads busy."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += 64 + sum(map(len, texts_of(record)))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
