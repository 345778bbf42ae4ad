"""The items of recent answers. Some clients, such as Vercel's, send back an item's id in the place of its text."""

import threading
from collections import OrderedDict

from looplm.serve.encoding import Json, to_json

MAX_KEPT_BYTES = 64 << 20
_ENTRY_BYTES = 256  # what Python takes besides the text


class KeptItems:
    """Only the client that got an answer knows its ids, which cannot be guessed. Any thread may use this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: OrderedDict[str, str] = OrderedDict()  # as JSON, by id; the most recently used is last
        self._bytes = 0

    def add(self, item: Json) -> None:
        text = to_json(item)
        with self._lock:
            self._items[item["id"]] = text
            self._bytes += len(text) + _ENTRY_BYTES
            while self._bytes > MAX_KEPT_BYTES:
                _, oldest = self._items.popitem(last=False)
                self._bytes -= len(oldest) + _ENTRY_BYTES

    def get(self, item_id: str) -> str | None:
        with self._lock:
            if item_id in self._items:
                self._items.move_to_end(item_id)
            return self._items.get(item_id)
