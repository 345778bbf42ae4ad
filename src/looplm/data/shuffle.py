"""Shuffling with no table, so that any place in any epoch is found at once."""

import hashlib


def keyed(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest())


def permuted(index: int, size: int, key: str) -> int:
    """Where a random order of range(size) puts `index`: a Feistel network, applied until it lands in range."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for step in range(4):
            left, right = right, left ^ keyed(f"{key} {step} {right}") & mask
        if (index := left << bits | right) < size:
            return index
