"""What every engine in a comparison reports for one run from a cold cache."""

from typing import NamedTuple


class Timing(NamedTuple):
    prefill_seconds: float  # until the first new token's logits exist
    decode_seconds: float  # the remaining new_tokens - 1 single-token steps
