"""What llama.cpp's architectures can express. Its one with a plain loop is `nanbeige`."""

from typing import NamedTuple

from looplm.export.expressible import ANY, Kinds, Settings, unlisted
from looplm.spec import ModelSpec, axes

MAX_VISITS = 512  # llama.cpp's limit on layers, which counts every visit


class Architecture(NamedTuple):
    name: str
    summary: str
    settings: Settings


_HEADS: Settings = {"heads": ANY, "kv_heads": ANY, "head_dim": ANY}
_SCALINGS = Kinds({None: {}, "linear": {"factor": ANY}, "yarn": {"factor": ANY, "original_context": ANY}})
_BY_TABLE = Kinds(  # scalings that are stored as a divisor for each pair's frequency
    {
        "llama3": dict.fromkeys(["factor", "original_context", "low_freq_factor", "high_freq_factor"], ANY),
        "per-pair": {"multipliers": ANY},
    }
)
_QWEN3: Settings = {
    "norms": ("before",),
    "carry": Kinds({"none": {}}),
    "conditioning": Kinds({"none": {}}),
    "halting": Kinds({"fixed": {"threshold": ANY}}),
    "kv": Kinds({"per-loop": {}, "active": {}}),  # they differ only where tokens exit early
    "loops": (1,),
    "mixers": Kinds({"attention": _HEADS | {"qk_norm": ("head",)}}),
    "mlp": Kinds({"swiglu": {"width": ANY}}),
    "positions": Kinds({"rope": {"theta": ANY, "scaling": _SCALINGS}}),
    "shape": {"core": ANY},
    **dict.fromkeys(["vocab_size", "width", "context", "norm_eps", "tied_head", "trained_loops"], ANY),
}
_QWEN3_MOE: Settings = _QWEN3 | {"mlp": Kinds({"experts": {"width": ANY, "count": ANY, "top_k": ANY}})}
_NANBEIGE: Settings = _QWEN3 | {
    "carry": Kinds({"none": {}, "norm": {}}),
    "loops": ANY,
    "mixers": Kinds({"attention": _HEADS}),
    "positions": Kinds({"rope": {"theta": ANY, "scaling": Kinds(_SCALINGS.settings | _BY_TABLE.settings)}}),
}
_LLAMA: Settings = _NANBEIGE | {
    "loops": (1,),
    "mixers": Kinds({"attention": _HEADS | {"qkv_bias": ANY, "out_bias": ANY}}),
    "mlp": Kinds({"swiglu": {"width": ANY, "bias": ANY}}),
}


def nearest(spec: ModelSpec) -> Architecture:
    if isinstance(spec.mlp, axes.Experts):
        return Architecture("qwen3moe", "runs Qwen3's blocks once, with experts", _QWEN3_MOE)
    if getattr(spec.mixers[0], "qk_norm", None) == "head":
        return Architecture("qwen3", "runs Qwen3's blocks once", _QWEN3)
    if spec.loops > 1:
        return Architecture("nanbeige", "loops over Llama's blocks with none before or after", _NANBEIGE)
    return Architecture("llama", "runs Llama's blocks once", _LLAMA)


def refusal(spec: ModelSpec) -> str | None:
    architecture = nearest(spec)
    lacking = unlisted(_simplified(spec), architecture.settings)
    if lacking:
        return f"llama.cpp's {architecture.name}, which {architecture.summary}, has no {lacking}"
    if len(set(spec.mixers)) > 1:
        return "llama.cpp's architectures have the same attention in every block"
    if spec.blocks * spec.loops > MAX_VISITS:
        return f"llama.cpp has at most {MAX_VISITS} block applications"
    return None


def _simplified(spec: ModelSpec) -> ModelSpec:
    """Without settings that change nothing: the order of a single block, and a window that holds the whole context."""
    shape = spec.shape.replace(order="cycle") if spec.shape.core == 1 else spec.shape
    mixers = []
    for mixer in spec.mixers:
        sees_all = isinstance(mixer, axes.Attention) and mixer.window and mixer.window >= spec.context
        mixers.append(mixer.replace(window=None) if sees_all else mixer)
    return spec.model_copy(update={"shape": shape, "mixers": tuple(mixers)})
