"""Randomness keyed by (seed, sample index, position), so that nothing depends on batching or on speculation."""

import hashlib

import numpy as np


def position_key(seed: int, sample: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (seed, sample, position), digest_size=8).digest())


def state_noise(key: int, width: int) -> np.ndarray:
    """Standard normal values, cut at three standard deviations."""
    generator = np.random.Generator(np.random.Philox(key=key))
    values = generator.standard_normal(width, np.float32)
    outside = np.abs(values) > 3
    while outside.any():
        values[outside] = generator.standard_normal(int(outside.sum()), np.float32)
        outside = np.abs(values) > 3
    return values
