"""Picks a row's token by the Gumbel-max rule, with its runners-up.

The token with the highest logit plus Gumbel noise is a sample from the softmax. The noise is a hash of the key and the
token, so a draft and its check see the same. Top-k, top-p and min-p each come down to a floor on a token's weight,
which is found by bisection and not by sorting: the time does not depend on the logits.
"""

from typing import Any

import numpy as np

from looplm.ops.backend import CANDIDATES
from looplm.ops.cpu.kernel import Floats, Longs, helper
from looplm.ops.cpu.scalar import bits_of, exp, f32, from_bits, log

TEMPERATURE, TOP_K, TOP_P, MIN_P = range(4)


@helper
def _mix(bits: Any) -> Any:
    bits = np.uint32((bits ^ np.uint32(bits >> 16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ np.uint32(bits >> 13)) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ np.uint32(bits >> 16))


@helper
def _gumbel(key: int, token: int) -> Any:
    bits = _mix(np.uint32(_mix(np.uint32(token ^ key)) ^ np.uint32(key >> 32)))
    u = min((f32(np.int32(bits >> 1)) + f32(0.5)) * f32(2.0**-31), f32(1 - 2.0**-24))
    # Rare tokens win on tiny u, where 1 - u would round away the digits that matter.
    series = u * (f32(1) + u * (f32(1 / 2) + u * (f32(1 / 3) + u * f32(1 / 4))))
    return -log(series if u < f32(1 / 32) else -log(f32(1) - u))


@helper
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer of the same rank, and back. Integer maxima vectorise."""
    return np.int32(bits ^ (bits >> 31) & 0x7FFFFFFF)


@helper
def _measure(weights: Floats, count: int, floor: Any, by_mass: bool) -> Any:
    """The mass, or the number, of the weights above `floor`."""
    found = f32(0)
    for i in range(count):
        found += (weights[i] if by_mass else f32(1)) if weights[i] > floor else f32(0)
    return found


@helper
def _lowest_floor(weights: Floats, count: int, limit: Any, by_mass: bool) -> Any:
    """The smallest weight with less than `limit` above it, by bisection over float32's bit patterns."""
    low = 0
    high = 0x3F800000  # the bits of 1.0
    while low < high:
        middle = (low + high) // 2
        if _measure(weights, count, from_bits(middle), by_mass) < limit:
            high = middle
        else:
            low = middle + 1
    return from_bits(low)


def sample(tokens: Floats, best: Floats, scores: Floats, logits: Floats, count: int, rule: Floats, key: Longs) -> None:
    """The top CANDIDATES of `reference.sampling_scores`. Missing ones are -1: all of them, if a logit is not finite."""
    for rank in range(CANDIDATES):
        tokens[rank] = -1
        best[rank] = -np.inf
    highest = np.int32(-(1 << 31))
    largest_magnitude = np.int32(0)
    for i in range(count):
        highest = max(highest, _ordered(bits_of(logits[i])))
        largest_magnitude = max(largest_magnitude, np.int32(bits_of(logits[i]) & 0x7FFFFFFF))
    if largest_magnitude >= 0x7F800000:  # infinite or NaN
        return
    peak = from_bits(_ordered(highest))
    temperature = rule[TEMPERATURE]
    noise_key = key[0]
    if temperature == 0:
        for i in range(count):
            scores[i] = logits[i] - peak
    else:
        for i in range(count):
            scores[i] = exp((logits[i] - peak) / temperature)
        floor = _lowest_floor(scores, count, rule[TOP_K], False) if rule[TOP_K] > 0 else f32(0)
        if rule[TOP_P] < 1:
            mass = _measure(scores, count, from_bits(max(bits_of(floor) - 1, 0)), True)
            floor = max(floor, _lowest_floor(scores, count, rule[TOP_P] * mass, True))
        floor = max(floor, rule[MIN_P], f32(1e-37))
        for i in range(count):
            score = (logits[i] - peak) / temperature + _gumbel(noise_key, i)
            scores[i] = score if scores[i] >= floor else f32(-np.inf)
    threshold = f32(-np.inf)  # the score to beat, in an insertion sort of the best so far
    for i in range(count):
        if scores[i] > threshold:
            rank = CANDIDATES - 1
            while rank > 0 and scores[i] > best[rank - 1]:
                beaten_token = tokens[rank - 1]
                beaten_score = best[rank - 1]
                tokens[rank] = beaten_token
                best[rank] = beaten_score
                rank -= 1
            entering = scores[i]
            tokens[rank] = i
            best[rank] = entering
            threshold = best[CANDIDATES - 1]
