import json

from hypothesis import reject
from hypothesis import strategies as st
from support import lively

import looplm
from looplm.export import export

SCALINGS = [
    None,
    {"kind": "linear", "factor": 3},
    {"kind": "linear", "factor": 0.5},
    {"kind": "yarn", "factor": 4, "original_context": 64},
    {"kind": "yarn", "factor": 4, "original_context": 64, "attention_factor": 1.5, "beta_fast": 4},
    {"kind": "llama3", "factor": 8, "original_context": 16, "low_freq_factor": 1, "high_freq_factor": 4},
    {"kind": "per-pair", "multipliers": [0.5] * 8},
]
MLPS = [
    {"kind": "swiglu", "width": 32},
    {"kind": "swiglu", "width": 32, "bias": True},
    {"kind": "experts", "width": 32, "count": 3, "top_k": 2},
    {"kind": "experts", "width": 32, "count": 3, "top_k": 2, "renormalize": False},
]


@st.composite
def designs(draw):
    """Changes to a plain model, of which each format can express some."""
    attention = {"kind": "attention", "heads": 2, "kv_heads": draw(st.integers(1, 2)), "head_dim": 16}
    attention["qk_norm"] = draw(st.sampled_from(["none", "head"]))
    attention |= draw(st.sampled_from([{}, {"qkv_bias": True}, {"qkv_bias": True, "out_bias": True}]))
    windows = draw(st.sampled_from([[None], [4], [None, 4]]))
    return {
        "width": 32,
        "shape": {"core": 2},
        "mixers": [attention | {"window": window} for window in windows],
        "mlp": draw(st.sampled_from(MLPS)),
        "positions": {"kind": "rope", "scaling": draw(st.sampled_from(SCALINGS))},
        "tied_head": draw(st.booleans()),
    }


def exported(changes, format, path):
    """The model. Hypothesis draws another if this one is refused."""
    model = lively("vanilla", **changes)
    try:
        export(model, format, path)
    except looplm.LooplmError as error:
        assert "cannot express" in str(error)
        reject()
    return model


def with_turn_tokens():
    """A model with a named template. Only its default template says that token 4096 ends a turn."""
    model = looplm.build("vanilla", size=1, vocab_size=4100)
    settings = {"eos_token": "<|endoftext|>", "additional_special_tokens": ["<|over|>"]}
    model.companions = {
        "tokenizer.json": looplm.load("demo", device="cpu").companions["tokenizer.json"],
        "tokenizer_config.json": json.dumps(settings).encode(),
        "chat_template.jinja": b"{% for m in messages %}{{ m.role }}: {{ m.content }}<|over|>{% endfor %}"
        b"{% if add_generation_prompt %}assistant: {% endif %}",
        "additional_chat_templates/tool_use.jinja": b"with tools",
    }
    return model
