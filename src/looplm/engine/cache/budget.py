"""How much memory an engine's cache may take.

Free memory is measured again as a cache grows, so an engine leaves room for whatever else has come since it started.
The engines of one process also see what the others have promised their sequences and not yet touched.
"""

import threading
from time import monotonic
from weakref import WeakSet

from looplm.engine.cache.pages import Cache
from looplm.engine.weights_copy import mapped_bytes
from looplm.ops.devices import free_memory

_SHARE = 0.9  # of the memory that is free or in a cache, for all caches together
_LAST_SHARE = 0.98  # for a sequence that runs alone, and would otherwise fail
_FRESH_SECONDS = 0.1  # how long a measurement stands

_budgets = WeakSet["Budget"]()
_budgets_lock = threading.Lock()


class Budget:
    def __init__(self, cache: Cache, most: int | None) -> None:
        self._cache = cache
        self.reserved = 0  # promised to running sequences
        with _budgets_lock:
            _budgets.add(self)
        self._measure()
        self.limit = min(most or 1 << 60, int(_SHARE * self._pool))  # no request may need more

    def unreserved(self, is_last_resort: bool = False) -> int:
        """Bytes that may still be promised. Negative if memory has become scarcer than was promised."""
        if monotonic() > self._measured_at + _FRESH_SECONDS:
            self._measure()
        others = sum(max(other.reserved, other._cache.bytes_allocated) for other in self._others())
        share = _LAST_SHARE if is_last_resort else _SHARE
        return min(self.limit, int(share * self._pool) - others) - self.reserved

    def _measure(self) -> None:
        in_caches = sum(budget._cache.bytes_allocated for budget in (self, *self._others()))
        device = self._cache.backend.device
        in_weights = mapped_bytes() if device.type == "cpu" else 0
        self._pool = max(0, free_memory(device) - in_weights) + in_caches
        self._measured_at = monotonic()

    def _others(self) -> list[Budget]:
        device = self._cache.backend.device
        with _budgets_lock:
            return [other for other in _budgets if other is not self and other._cache.backend.device == device]
