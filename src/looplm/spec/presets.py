"""The published designs, each as a few choices over a plain transformer."""

from typing import Any

from looplm.spec.model import ModelSpec
from looplm.util.errors import LooplmError

TEXT_PRESETS = (
    "vanilla",
    "nanbeige",
    "ouro",
    "huginn",
    "universal",
    "ponder",
    "tmlt",
    "mor-expert",
    "mor-token",
    "relaxed",
    "plt",
    "lt2-linear",
    "lt2-sparse",
    "lt2-hybrid",
    "loopie",
    "parcae",
    "dory",
    "inkling",
)
PRESETS = (*TEXT_PRESETS, "hrm", "trm")  # those two answer in place
DEFAULT_SIZE = 2


def preset(name: str, size: int = DEFAULT_SIZE) -> ModelSpec:
    """A named design. `size` is the one dial: the width is 64 * size, and there are about `size` looped blocks."""
    if name not in PRESETS:
        raise LooplmError(f"unknown design {name!r}; the presets are {', '.join(PRESETS)}")
    if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= 256:
        raise LooplmError(f"size must be a whole number from 1 to 256, not {size!r}")
    width = 64 * size
    head_dim = _head_dim(size)
    heads = width // head_dim
    full = {"kind": "attention", "heads": heads, "kv_heads": heads, "head_dim": head_dim}
    grouped = full | {"kv_heads": heads if heads % 2 else heads // 2}
    gated = full | {"output_gate": True}
    linear = {"kind": "deltanet", "heads": heads, "head_dim": head_dim}
    unit = grouped | {"qk_norm": "unit", "output_gate": True, "gate_gain": True, "unit_output": True}
    relative = grouped | {"kind": "relative", "extent": min(1024, width)}
    far = relative | {"apart": True, "dynamic_taps": True, "log_scale": {"start": 8192, "strength": 0.1}}
    group = min(6, max(2, size // 2))
    swiglu = {"kind": "swiglu", "width": 32 * round(width / 12)}
    gelu = {"kind": "gelu", "width": 4 * width}
    experts = {"kind": "experts", "width": 32 * size, "count": 8, "top_k": 2}
    ends = max(1, size // 4)
    any_depth = {"loops": 4, "trained_loops": (1, 4)}
    recurrent = {"shape": {"prelude": ends, "core": size, "coda": ends}, "tied_head": True}
    routed = {"shape": {"prelude": 1, "core": size, "coda": 1}, "loops": 3, "trained_loops": (1, 3), "kv": "active"}
    universal = any_depth | {"mlp": gelu, "norms": "after-sum", "positions": "none", "conditioning": "step-code"}
    two_states = {
        "in_place": True,
        "carry": {"kind": "slow", "inject_input": True},
        "norms": "after-sum",
        "plain_norms": True,
        "norm_eps": 1e-5,
        "embed_scale": width**0.5,
        "mlp": {"kind": "swiglu", "width": 3 * width},
        "vocab_size": 256,
    }
    half = (size + 1) // 2
    solved = {"kind": "solved", "reads": "first"}
    designs: dict[str, dict[str, Any]] = {
        "vanilla": {},
        "nanbeige": {"loops": 2, "carry": "norm", "mixers": [grouped]},
        "ouro": any_depth | {"carry": "norm", "norms": "around-branch", "halting": "gate"},
        "huginn": recurrent
        | {
            "loops": 8,
            "trained_loops": (1, 32),
            "carry": {"kind": "adapter", "norm_output": True},
            "norms": "around-sum",
            "mixers": [full | {"qk_bias": True}],
            "positions": {"kind": "rope", "theta": 50000, "adjacent": True},
            "embed_scale": width**0.5,
        },
        "universal": universal | {"halting": "act"},
        "ponder": universal | {"halting": "ponder"},
        "tmlt": {"loops": 4, "mlp": gelu, "positions": "learned", "conditioning": "modulation", "tied_head": True},
        "mor-expert": routed | {"halting": "expert-choice"},
        "mor-token": routed | {"halting": "token-choice"},
        "relaxed": {"loops": 2, "conditioning": {"kind": "lora", "rank": 4 * size}},
        "plt": {"loops": 2, "carry": "shift", "kv": "shared-window"},
        "lt2-linear": {"loops": 4, "carry": "gated", "mixers": [linear], "positions": "none"},
        "lt2-sparse": {"loops": 4, "carry": "gated", "mixers": [gated | {"window": 128}]},
        "lt2-hybrid": {
            "loops": 4,
            "carry": "gated",
            "shape": {"core": 5 * max(1, round(size / 5))},
            "mixers": [linear] * 4 + [gated],
        },
        "loopie": {
            "loops": 2,
            "shape": {"core": size, "order": "sequence"},
            "mixers": [grouped | {"qk_norm": "head"}],
            "mlp": experts,
        },
        "parcae": recurrent | {"loops": 8, "trained_loops": (1, 16), "carry": "decay", "mlp": gelu},
        "dory": {
            "loops": 2,
            "trained_loops": (1, 4),
            "shape": recurrent["shape"],
            "carry": "unit-input",
            "norms": "sphere",
            "mixers": ([unit | {"window": min(1024, width)}] * 3 + [unit])[-(size + 2 * ends) :],
            "mlp": swiglu | {"up_gain": True, "unit_hidden": True},
            "unit_head": True,
        },
        "hrm": two_states
        | {
            "loops": 32,
            "trained_loops": (1, 32),
            "shape": {"core": 2 * half, "inner": [{"blocks": half, "loops": 2, "carry": "fast", "backprop_loops": 1}]},
            "halting": solved | {"segment": 2, "q_learning": True},
            "scratch": 1,
        },
        "trm": two_states
        | {
            "loops": 48,
            "trained_loops": (1, 48),
            "shape": {"core": 2, "inner": [{"blocks": 2, "loops": 6, "carry": "fast", "once_more": True}]},
            "halting": solved | {"segment": 3},
            "scratch": 16,
        },
        "inkling": {
            "loops": 3,
            "shape": {"prelude": ends, "core": max(2, size), "coda": ends},
            "carry": {"kind": "messages", "rank": 32 if size < 16 else 64},
            "pooled_blocks": group,
            "branch_taps": 4,
            "mixers": [relative | {"window": min(1024, width)}] * (group - 1) + [far],
            "positions": "none",
            "mlp": experts | {"sigmoid": True, "scale": 2, "caps": (4, 25)},
            "embed_norm": True,
            "logit_cap": 30,
        },
    }
    plain = {
        "vocab_size": 256 if size <= DEFAULT_SIZE else min(32768, 256 * size**2),
        "width": width,
        "context": 1024 * min(size, 32),
        "shape": {"core": size},
        "mixers": [full],
        "mlp": swiglu,
    }
    return ModelSpec(**(plain | designs[name]))


def _head_dim(size: int) -> int:
    if size < 4:
        return 32
    return 64 if size < 16 or size % 2 else 128
