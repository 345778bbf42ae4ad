"""What every engine in a comparison reports for one run from a cold cache."""

from typing import NamedTuple

NEW_TOKENS = 128
STEADY_TOKENS = 32  # enough without speculation, where every token takes as long


class Timing(NamedTuple):
    prefill_seconds: float  # until the first new token's logits exist
    decode_seconds: float  # the remaining new_tokens - 1 single-token steps
