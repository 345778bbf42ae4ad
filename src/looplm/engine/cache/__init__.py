"""The paged cache: keys, values and recurrent states, for every visit of every running sequence.

`pages` owns the memory. A sequence lays `tracks` over its pages, one for each store and each loop that keeps entries of
its own, and `sequence_cache` says through them what each row of a pass reads and writes. `prefixes` keeps what ended
sequences computed, and `budget` says how much memory all of that may take. `prefix_store` keeps prefixes on disk too.
"""

from looplm.engine.cache.budget import Budget
from looplm.engine.cache.pages import Cache, Pages
from looplm.engine.cache.prefixes import Prefix, Prefixes
from looplm.engine.cache.sequence_cache import SequenceCache

__all__ = ["Budget", "Cache", "Pages", "Prefix", "Prefixes", "SequenceCache"]
