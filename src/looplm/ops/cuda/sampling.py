"""Picks each row's token by the Gumbel-max rule, with the noise of `reference.gumbel`.

One program takes a row. As on the CPU, top-k, top-p and min-p become a floor on a token's weight. Here each sweep over
the vocabulary tries PROBES floors, and so fixes three more of its bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from looplm.ops import backend

CANDIDATES = tl.constexpr(backend.CANDIDATES)
PROBES = tl.constexpr(8)  # floors tried in one sweep over the vocabulary


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(token.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Rare tokens win on tiny u, where 1 - u would round away the digits that matter.
    return -tl.log(tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _above(
    logits: tl.tensor,
    peak: tl.tensor,
    divisor: tl.tensor,
    floors: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """For each floor, given by its bits, the mass or the number of the weights above it."""
    found = tl.zeros((PROBES, TILE), tl.float32)
    for start in range(0, VOCAB, TILE):
        token = start + tl.arange(0, TILE)
        weights = tl.exp((tl.load(logits + token, token < VOCAB, float("-inf")) - peak) / divisor)[None, :]
        above = weights.to(tl.int32, bitcast=True) > floors[:, None]
        found += tl.where(above, weights, 0.0) if BY_MASS else above.to(tl.float32)
    return tl.sum(found, 1)


@triton.jit
def _lowest_floor(
    logits: tl.tensor,
    peak: tl.tensor,
    divisor: tl.tensor,
    limit: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The bits of the smallest weight with less than `limit` above it, found three at a time."""
    low = tl.zeros((), tl.int32)
    for sweep in range(10):
        shift = 27 - 3 * sweep
        floors = low + ((tl.arange(0, PROBES) + 1) << shift) - 1
        too_low = _above(logits, peak, divisor, floors, VOCAB, TILE, BY_MASS) >= limit
        low += tl.minimum(tl.sum(too_low.to(tl.int32)), PROBES - 1) << shift
    return low


@triton.jit
def _sample(
    out: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rules: tl.tensor,
    keys: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lane = tl.arange(0, TILE)
    logits = logits + row * stride
    rule = rules + 4 * row
    key = tl.load(keys + row)
    temperature = tl.load(rule)
    top_k = tl.load(rule + 1)
    top_p = tl.load(rule + 2)
    min_p = tl.load(rule + 3)
    highest = tl.full((TILE,), float("-inf"), tl.float32)
    broken = tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCAB, TILE):
        values = tl.load(logits + tl.minimum(start + lane, VOCAB - 1))
        highest = tl.maximum(highest, values)
        broken = broken | tl.where(tl.abs(values) < float("inf"), 0, 1)
    peak = tl.max(highest)
    samples = temperature > 0
    floor = tl.zeros((), tl.int32)
    divisor = tl.where(samples, temperature, 1.0)
    if samples & (top_k > 0):
        floor = _lowest_floor(logits, peak, divisor, top_k, VOCAB, TILE, False)
    if samples & (top_p < 1):
        mass = tl.max(_above(logits, peak, divisor, tl.zeros((PROBES,), tl.int32) + floor - 1, VOCAB, TILE, True))
        floor = tl.maximum(floor, _lowest_floor(logits, peak, divisor, top_p * mass, VOCAB, TILE, True))
    least = tl.maximum(tl.maximum(floor.to(tl.float32, bitcast=True), min_p), 1e-37)

    # Each lane keeps its best. A runner-up in the winner's lane is lost, which costs only a guess.
    best = tl.full((TILE,), float("-inf"), tl.float32)
    tokens = tl.full((TILE,), VOCAB, tl.int32)
    for start in range(0, VOCAB, TILE):
        scores = (tl.load(logits + start + lane, start + lane < VOCAB, float("-inf")) - peak) / divisor
        if samples:
            scores = tl.where(tl.exp(scores) >= least, scores + _gumbel(key, start + lane), float("-inf"))
        higher = tl.maximum(best, scores)
        tokens = tl.where(scores > best, start + lane, tokens)
        best = higher
    for rank in range(CANDIDATES):
        score = tl.max(best)
        token = tl.min(tl.where(best == score, tokens, VOCAB))
        exists = (score > float("-inf")) & (tl.max(broken) == 0)
        tl.store(out + row * 2 * CANDIDATES + rank, tl.where(exists, token, -1).to(tl.float32))
        tl.store(out + (row * 2 + 1) * CANDIDATES + rank, score)
        best = tl.where(tokens == token, float("-inf"), best)


def sample(logits: Tensor, rules: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, 2 * CANDIDATES.value)
    tile = min(4096, triton.next_power_of_2(vocab))
    _sample[(rows,)](out, logits, logits.stride(0), rules, keys, vocab, tile, num_warps=16)
    return out
