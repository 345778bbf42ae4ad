"""What a design costs, from its spec alone. Nothing here imports torch."""

from looplm.plan.cache import cache_bytes, kv_bytes_per_token
from looplm.plan.flops import block_applications, decoding_flops, training_flops
from looplm.plan.parameters import parameters, weight_bytes
from looplm.plan.training import activation_bytes, training_bytes

__all__ = [
    "activation_bytes",
    "block_applications",
    "cache_bytes",
    "decoding_flops",
    "kv_bytes_per_token",
    "parameters",
    "training_bytes",
    "training_flops",
    "weight_bytes",
]
