"""Shuffling with no table, so that any place in any epoch is found at once."""

import hashlib


def keyed(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())


def permuted(index: int, size: int, key: str) -> int:
    """Where a random order of range(size) puts `index`: a Feistel network, applied until it lands in range."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left = index >> bits
        right = index & mask
        for step in range(4):
            mixed = left ^ (keyed(f"{key} {step} {right}") & mask)
            left = right
            right = mixed
        index = (left << bits) | right
        if index < size:
            return index
