"""The layout of the cache's records. A record is one head's key, then its value, then the numbers that scale them.

| Bytes of a number | Holds | Ends in |
| 4, 2 | float32, bfloat16 | nothing |
| 1 | int8 | a float32 step for each |
| ANCHOR | 4-bit levels | a bfloat16 step for each |
| DIFFERENCE | 2-bit levels, of what a multiple of the anchor leaves | those steps, then a bfloat16 multiple for each |

The last two make the residual cache. There a head's channels are first mixed by a Hadamard matrix, which leaves a
query's product with a key as it was, and makes the channels nearly normal, with one variance. Level l of 2^b stands for
(l - (2^b - 1) / 2) steps. A key's bytes hold its first channels in their lowest bits, and the next ones above those.
"""

from looplm.util.errors import LooplmError

PAGE_SLOTS = 16
ANCHOR = 1 / 2
DIFFERENCE = 1 / 4
ANCHOR_STEP = 0.3352  # in standard deviations: the even steps that round a normal variable best (Max, 1960)
DIFFERENCE_STEP = 0.9957
LOSSY_CACHES = {"int8": 1, "residual": ANCHOR}  # the bytes of a number, by `cache_dtype`
_SCALE_BYTES = {4: 0, 2: 0, 1: 8, ANCHOR: 4, DIFFERENCE: 8}


def record_bytes(head_dim: int, number_bytes: float) -> int:
    if number_bytes < 1 and head_dim % 4:
        raise LooplmError(f"a residual cache needs heads whose size is a multiple of 4, not {head_dim}")
    return int(2 * head_dim * number_bytes) + _SCALE_BYTES[number_bytes]


def difference_offset(anchor_offset: int, head_dim: int) -> int:
    """Where a block's differences lie in their page, which has as many records as a page of anchors."""
    return anchor_offset // record_bytes(head_dim, ANCHOR) * record_bytes(head_dim, DIFFERENCE)


def mixed_together(head_dim: int) -> int:
    """How many neighbouring channels one Hadamard matrix mixes: the largest power of two that divides a head."""
    return head_dim & -head_dim


def lossy_number_bytes(cache_dtype: object) -> float:
    if not isinstance(cache_dtype, str) or cache_dtype not in LOSSY_CACHES:
        raise LooplmError(f"cache_dtype must be {' or '.join(LOSSY_CACHES)}, not {cache_dtype!r:.40}")
    return LOSSY_CACHES[cache_dtype]
