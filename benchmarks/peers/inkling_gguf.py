"""The metadata and the tensors that llama.cpp's `inkling2_loop` reads."""

import re

import gguf

from looplm.spec import ModelSpec

ARCHITECTURE = "inkling2_loop"
NEVER_QUANTIZED = re.compile(r"(_conv|_clip|_query|_rel_bias|_gate_inp)\.weight|\.loop_")  # by llama.cpp's own tools


def describe(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    mixers = [block.mixer for block in spec.block_specs]
    sliding = next(mixer for mixer in mixers if mixer.window)
    full = next(mixer for mixer in mixers if not mixer.window)
    whole_numbers = {
        "block_count": spec.blocks,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "feed_forward_length": spec.mlp.width,
        "expert_feed_forward_length": spec.mlp.width,
        "expert_count": spec.mlp.count,
        "expert_used_count": spec.mlp.top_k,
        "vocab_size": spec.vocab_size,
        "vocab_size_unpadded": spec.vocab_size,
        "attention.head_count": full.heads,
        "attention.head_count_kv": full.kv_heads,
        "attention.key_length": full.head_dim,
        "attention.value_length": full.head_dim,
        "attention.sliding_window": sliding.window,
        "attention.relative_length": full.rank,
        "attention.relative_extent": full.extent,
        "attention.log_scale_floor": full.log_scale.start,
        "attn_res.block_size": spec.pooled_blocks,
        "shortconv.l_cache": full.taps,
        "loop.start": spec.shape.prelude,
        "loop.end": spec.shape.prelude + spec.shape.core,
        "loop.count": spec.loops,
        "loop.gate_rank": spec.carry.rank,
    }
    fractions = {
        "attention.layer_norm_rms_epsilon": spec.norm_eps,
        "attention.qk_clip": full.qk_clip,
        "attention.relative_clip": full.mix_clip,
        "attention.log_scale_alpha": full.log_scale.strength,
        "activation.situ_beta": spec.mlp.caps[0],
        "activation.situ_linear_beta": spec.mlp.caps[1],
        "expert_weights_scale": spec.mlp.scale,
        "final_logit_softcapping": spec.logit_cap,
    }
    for key, value in whole_numbers.items():
        writer.add_uint32(f"{ARCHITECTURE}.{key}", value)
    for key, value in fractions.items():
        writer.add_float32(f"{ARCHITECTURE}.{key}", value)
    writer.add_array(f"{ARCHITECTURE}.attention.sliding_window_pattern", [bool(mixer.window) for mixer in mixers])


def shapes(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    width = spec.width
    weights = dict.fromkeys(("token_embd", "output"), (spec.vocab_size, width))
    weights |= dict.fromkeys(("token_embd_norm", "output_norm", "output_res_query"), (width,))
    for layer in range(spec.blocks):
        weights |= {f"blk.{layer}.{name}": shape for name, shape in _layer_shapes(spec, layer).items()}
    return {f"{name}.weight": shape for name, shape in weights.items()}


def _layer_shapes(spec: ModelSpec, layer: int) -> dict[str, tuple[int, ...]]:
    width = spec.width
    mixer = spec.block_specs[layer].mixer
    mlp = spec.mlp
    shapes = {
        **dict.fromkeys(("attn_q", "attn_gate"), (mixer.q_width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (mixer.kv_width, width)),
        **dict.fromkeys(("attn_k_conv", "attn_v_conv"), (mixer.kv_width, mixer.taps)),
        **dict.fromkeys(("attn_post_conv", "ffn_post_conv"), (width, mixer.taps)),
        **dict.fromkeys(("ffn_res_query", "ffn_norm"), (width,)),
        "attn_output": (width, mixer.q_width),
        "attn_q_clip": (mixer.heads, mixer.head_dim),
        "attn_sink_proj": (mixer.heads, width),
        "attn_rel": (mixer.heads * mixer.rank, width),
        "attn_rel_bias": (mixer.extent, mixer.rank),
        "attn_rel_clip": (mixer.heads, mixer.rank),
        "ffn_gate_inp": (mlp.count, width),
        "ffn_gate_up_exps": (mlp.count, 2 * mlp.width, width),
        "ffn_down_exps": (mlp.count, width, mlp.width),
    }
    if mixer.window:
        shapes["attn_norm"] = (width,)
    else:
        shapes |= {f"attn_{part}_inp_norm": (width,) for part in "qkv"}
        shapes |= {f"attn_{part}_conv_proj": (mixer.kv_heads * mixer.taps, width) for part in "kv"}
    if layer:
        shapes["attn_res_query"] = (mixer.pools, width)
    if 0 <= layer - spec.shape.prelude < spec.shape.core:
        shapes["loop_msg_query"] = (4, width)
        for part in ("q", "k", "v", "ffn"):
            shapes[f"loop_{part}_ctrl_down"] = (spec.carry.rank, 2 * width)
            shapes |= {f"loop_{part}_ctrl_{gate}": (width, spec.carry.rank) for gate in ("gain", "forget")}
    return shapes
