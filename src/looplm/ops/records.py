"""The sizes in the cache. A record is one head's key, then its value; in int8, a float32 scale for each follows."""

PAGE_SLOTS = 16


def record_bytes(head_dim: int, number_bytes: int) -> int:
    scale_bytes = 8 if number_bytes == 1 else 0
    return 2 * head_dim * number_bytes + scale_bytes
