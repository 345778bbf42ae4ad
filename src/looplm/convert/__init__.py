"""Changes a pretrained model's loop structure. Each function takes a MODEL or a loaded model, and returns a new one."""

from looplm.convert.looping import retrofit, upcycle
from looplm.convert.repeating import repeat
from looplm.convert.search import search_repeats
from looplm.convert.tying import tie
from looplm.convert.unrolling import unroll

__all__ = ["repeat", "retrofit", "search_repeats", "tie", "unroll", "upcycle"]
