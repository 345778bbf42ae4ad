"""Reads a streamed source a block of records at a time, from a place that a few numbers describe.

Each epoch takes the shards in a new order, and reads several of them in turn, so that a block mixes distant parts of
the corpus. What a block holds depends only on the source, the seed and its `Cursor`.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from looplm.data.documents import Text
from looplm.data.ids import Ids
from looplm.data.records import Omission, Record, size_of
from looplm.data.shuffle import permuted
from looplm.data.sources import Files
from looplm.util.errors import LooplmError

# Saved runs rely on both.
BLOCK_CHARACTERS = 1 << 23
_OPEN_SHARDS = 4


class Cursor(NamedTuple):
    epoch: int = 0
    shards_begun: int = 0  # in this epoch
    open_shards: tuple[tuple[int, int], ...] = ()  # each one's index, and the records read from it


class StreamReader:
    def __init__(self, source: Files, seed: int, cursor: Cursor) -> None:
        self._source = source
        self._seed = seed
        self._epoch = cursor.epoch
        self._begun = cursor.shards_begun
        self._open = deque(_Shard(source, index, read) for index, read in cursor.open_shards)

    @property
    def cursor(self) -> Cursor:
        return Cursor(self._epoch, self._begun, tuple((shard.index, shard.read) for shard in self._open))

    def read_block(self) -> list[Record]:
        """An epoch's last block is shorter."""
        count = self._source.shard_count
        records: list[Record] = []
        size = 0
        while size < BLOCK_CHARACTERS:
            while len(self._open) < _OPEN_SHARDS and self._begun < count:
                index = permuted(self._begun, count, f"shards {self._seed} {self._epoch}")
                self._open.append(_Shard(self._source, index, 0))
                self._begun += 1
            shard = self._open.popleft()
            size += shard.read_into(records, BLOCK_CHARACTERS // _OPEN_SHARDS)
            if not shard.has_ended:
                self._open.append(shard)
            elif not self._open and self._begun == count:
                self._epoch += 1
                self._begun = 0
                break
        return records


class _Shard:
    def __init__(self, source: Files, index: int, read: int) -> None:
        self.index = index
        self.read = read  # records, without omissions
        self.has_ended = False
        self._records = _after(source, index, read)

    def read_into(self, records: list[Record], characters: int) -> int:
        """To the end of a document, unless that would take twice as many characters. Returns how many it took."""
        size = 0
        for record in self._records:
            if isinstance(record, Omission):
                records.append(record)
                continue
            if not size and isinstance(record, Text | Ids):  # it follows another shard's text
                record = record._replace(opens=True)
            records.append(record)
            self.read += 1
            size += size_of(record)
            goes_on = isinstance(record, Text | Ids) and not record.closes
            if size >= (2 * characters if goes_on else characters):
                return size
        self.has_ended = True
        return size


def _after(source: Files, index: int, read: int) -> Iterator[Record]:
    """Compressed files cannot be entered midway, so what has been read is passed over, though not tokenised."""
    records = source.shard(index)
    counted = (record for record in records if not isinstance(record, Omission))
    if sum(1 for _ in islice(counted, read)) < read:
        raise LooplmError(f"{source.name} has changed: its shard {index + 1} ends before the place that was reached")
    yield from records
