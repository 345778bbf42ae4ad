"""A few tiny designs that between them hold every choice, and as many pairs of choices as so few can."""

from contextlib import suppress
from itertools import combinations
from random import Random

import looplm

DELTANET = {"kind": "deltanet", "heads": 2, "head_dim": 16}
RELATIVE = {"kind": "relative", "heads": 2, "kv_heads": 1, "head_dim": 16, "rank": 3, "extent": 7, "dynamic_taps": True}
# These thresholds make a random model's tokens leave at different loops.
THRESHOLDS = {"gate": 0.7, "ponder": None, "act": None, "expert-choice": None, "token-choice": None, "latent": 0.6}
THRESHOLDS |= {"entropy": 0.02, "kl": 0.05, "minp-kl": 0.05, "argmax": 1}
EXPERTS = {"kind": "experts", "width": 20, "count": 4, "top_k": 2}
ATTENTION = {
    "kv_heads": [1, 2],
    "window": [None, 1, 5],
    "qk_norm": ["none", "head", "all", "unit"],
    "qk_bias": [False, True],
    "output_gate": [False, True],
    "unit_output": [False, True],
}
SHAPE = {
    "prelude": [0, 1],
    "core": [1, 2],
    "coda": [0, 1],
    "order": ["cycle", "sequence"],
    "inner": [[], [{"blocks": 1, "loops": 2}]],
}
OTHERS = {
    "width": [32, 40],
    "loops": [1, 2, 3, 4],
    "mlp": [
        {"kind": "swiglu", "width": 48},
        {"kind": "gelu", "width": 50},
        {"kind": "swiglu", "width": 40, "up_gain": True, "unit_hidden": True},
        EXPERTS,
        EXPERTS | {"sigmoid": True, "renormalize": False},
    ],
    "norms": ["before", "around-branch", "around-sum", "after-branch", "after-sum", "sphere"],
    "positions": ["rope", "learned", "none"],
    "overrides": [[], [{"blocks": [0], "norms": "after-sum", "mlp": {"kind": "gelu", "width": 24}}]],
    "tied_head": [False, True],
    "branch_taps": [None, 2],
    "unit_head": [False, True],
    "carry": ["none", "norm", "input", "adapter", "decay", "shift", "gated", "unit-input"],
    "conditioning": ["none", "step-code", "modulation", "lora", "residual-scale"],
    "halting": ["fixed"] * 5 + [{"kind": kind, "threshold": value} for kind, value in THRESHOLDS.items()],
    "kv": [
        "per-loop",
        "active",
        "shared",
        "last-loop",
        "shared-last",
        {"kind": "shared-window", "window": 4},
        {"kind": "modulo", "slots": 2},
    ],
}


def drawn(random):
    def pick(table):
        return {key: random.choice(values) for key, values in table.items()}

    def mixer():
        attention = {"kind": "attention", "heads": 2, "head_dim": 16} | pick(ATTENTION)
        return random.choice([attention, attention, DELTANET, RELATIVE])

    mixers = [mixer() for _ in range(random.randint(1, 2))]
    return {"vocab_size": 40, "context": 128, "shape": pick(SHAPE), "mixers": mixers} | pick(OTHERS)


def choices_in(fields):
    """Each as text. In a model of one loop, those about looping do not count."""
    idle = ("carry", "conditioning", "halting", "kv") if fields["loops"] == 1 else ()
    found = {f"{key}={fields[key]}" for key in OTHERS if key not in idle}
    found |= {f"{key}={value}" for key, value in fields["shape"].items()}
    for mixer in fields["mixers"]:
        keys = ["kind", *ATTENTION] if mixer["kind"] == "attention" else ["kind"]
        found |= {f"{key}={mixer[key]}" for key in keys}
    return found


def varied_designs(count, seed=0):
    """Out of many drawn at random, each is the one that adds most choices, and then most pairs, to those before it."""
    random = Random(seed)
    candidates = []
    while len(candidates) < 300:
        fields = drawn(random)
        with suppress(looplm.LooplmError):  # not all choices go together
            spec = looplm.ModelSpec(**fields)
            choices = choices_in(fields)
            candidates.append((spec, choices, set(combinations(sorted(choices), 2))))
    specs, seen = [], set()
    for _ in range(count):
        spec, choices, pairs = max(candidates, key=lambda each: (len(each[1] - seen), len(each[2] - seen)))
        specs.append(spec)
        seen |= choices | pairs
    assert all(choices <= seen for _, choices, _ in candidates), "too few designs to hold every choice"
    return specs
