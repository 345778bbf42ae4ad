"""The sizes in the cache. A record is one head's key, then its value; in int8, a float32 scale for each follows."""

PAGE_SLOTS = 16


def record_bytes(head_dim: int, number_bytes: int) -> int:
    return 2 * head_dim * number_bytes + 8 * (number_bytes == 1)
