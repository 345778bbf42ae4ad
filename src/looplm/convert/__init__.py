"""Changes a pretrained model's loop structure. Each function takes a MODEL or a loaded model, and returns a new one."""

from looplm.convert.looping import retrofit, upcycle
from looplm.convert.tying import tie
from looplm.convert.unrolling import unroll

__all__ = ["retrofit", "tie", "unroll", "upcycle"]
