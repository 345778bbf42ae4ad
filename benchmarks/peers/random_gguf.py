"""GGUF files of random weights, in a model's shape. The time of a pass does not depend on their values."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from benchmarks.peers import inkling_gguf
from looplm.export.gguf_file import architecture, describe, shapes
from looplm.model.block_drafter import BlockDrafterSpec
from looplm.spec import ModelSpec
from looplm.util.atomic import replacing

type Shapes = dict[str, tuple[int, ...]]


def unrolled(spec: ModelSpec) -> ModelSpec:
    """A Llama with a block for each visit."""
    return _of_llama_blocks(spec, shape={"core": spec.visits})


def nearest(spec: ModelSpec) -> ModelSpec:
    """The same blocks as llama.cpp can run them. Whatever it lacks is left out, which favours it.

    It loops only whole stacks of Llama's blocks, so a prelude and a coda go, and other loops are unrolled.
    """
    looped = _of_llama_blocks(spec, shape={"core": spec.shape.core}, loops=spec.loops, carry="norm")
    return looped if architecture(looped) == "nanbeige" else unrolled(spec)


def _of_llama_blocks(spec: ModelSpec, **depth: object) -> ModelSpec:
    if len(set(spec.mixers)) > 1 or spec.mixers[0].kind != "attention" or spec.mlp.kind == "gelu":
        raise SystemExit("llama.cpp has nothing like this model's blocks to compare with")
    kept = {name: getattr(spec, name) for name in ("vocab_size", "width", "context", "mixers", "mlp", "tied_head")}
    return ModelSpec(**kept, **depth)


def model_gguf(spec: ModelSpec, kind: str, work: Path, overlap: bool = False) -> Path:
    """Made on first use, with its matrices stored as `kind`, such as Q8_0, Q4_K_M or BF16.

    With `overlap` the tensors share their bytes in the file, which saves gigabytes. That is only for a program that
    reads each into memory of its own.
    """
    path = _path(spec, f"{kind}-overlapping" if overlap else kind, work)
    if not path.exists():
        metadata = partial(describe, spec=spec)
        _write(path, architecture(spec), metadata, spec.vocab_size, shapes(spec), kind, overlap)
    return path


def inkling_file(spec: ModelSpec, kind: str, work: Path) -> Path:
    path = _path(spec, kind, work)
    if not path.exists():
        metadata = partial(inkling_gguf.describe, spec=spec)
        _write(path, inkling_gguf.ARCHITECTURE, metadata, spec.vocab_size, inkling_gguf.shapes(spec), kind)
    return path


def dspark_gguf(spec: BlockDrafterSpec, kind: str, work: Path) -> Path:
    path = _path(spec, kind, work)
    if not path.exists():
        _write(path, "dflash", partial(_describe_dspark, spec=spec), spec.vocab_size, _dspark_shapes(spec), kind)
    return path


def hrm_text_gguf(spec: ModelSpec, kind: str, work: Path) -> Path:
    path = _path(spec, kind, work)
    if not path.exists():
        _write(path, "hrm_text", partial(_describe_hrm_text, spec=spec), spec.vocab_size, _hrm_text_shapes(spec), kind)
    return path


def _hrm_text_llama(spec: ModelSpec, blocks: int) -> ModelSpec:
    ungated = spec.mixers[0].replace(output_gate=False)
    return _of_llama_blocks(spec.replace(mixers=[ungated]), shape={"core": blocks})


def _describe_hrm_text(writer: gguf.GGUFWriter, spec: ModelSpec) -> None:
    (low,) = spec.shape.inner
    describe(writer, _hrm_text_llama(spec, spec.visits))  # its block count is that of the visits
    writer.add_embedding_scale(spec.embed_scale)
    for key, value in {"layers_per_stack": low.blocks, "h_cycles": spec.loops, "l_cycles": low.loops}.items():
        writer.add_uint32(f"hrm_text.hrm.{key}", value)


def _hrm_text_shapes(spec: ModelSpec) -> Shapes:
    llama = shapes(_hrm_text_llama(spec, spec.blocks))
    matrices = {name: shape for name, shape in llama.items() if "norm" not in name}
    gates = {name.replace("attn_q", "attn_gate"): shape for name, shape in matrices.items() if "attn_q" in name}
    return matrices | gates | {"hrm.z_l_init": (spec.width,)}


def _path(spec: object, variant: str, work: Path) -> Path:
    return work / f"{hashlib.sha256(repr(spec).encode()).hexdigest()[:12]}-{variant}.gguf"


def _describe_dspark(writer: gguf.GGUFWriter, spec: BlockDrafterSpec) -> None:
    writer.add_block_count(spec.layers)
    writer.add_context_length(spec.context)
    writer.add_embedding_length(spec.width)
    writer.add_feed_forward_length(spec.mlp_width)
    writer.add_rope_freq_base(spec.rope.theta)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_uint32("dflash.block_size", spec.block_size)
    writer.add_bool("dflash.sample_from_anchor", True)
    writer.add_bool("dflash.has_confidence_head", True)
    writer.add_array("dflash.target_layers", [tap + 1 for tap in spec.taps])
    writer.add_mask_token_id(spec.mask_token)


def _dspark_shapes(spec: BlockDrafterSpec) -> Shapes:
    width = spec.width
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    weights = {
        "fc": (width, len(spec.taps) * width),
        "enc.output_norm": (width,),
        "output_norm": (width,),
        "markov_w1": (spec.vocab_size, spec.markov_rank),
        "markov_w2": (spec.vocab_size, spec.markov_rank),
        "conf_proj": (1, width + spec.markov_rank),
    }
    in_a_layer = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "attn_q_norm": (spec.head_dim,),
        "attn_k_norm": (spec.head_dim,),
        "ffn_norm": (width,),
        "ffn_gate": (spec.mlp_width, width),
        "ffn_up": (spec.mlp_width, width),
        "ffn_down": (width, spec.mlp_width),
    }
    for layer in range(spec.layers):
        weights |= {f"blk.{layer}.{name}": shape for name, shape in in_a_layer.items()}
    return {f"{name}.weight": shape for name, shape in weights.items()} | {"conf_proj.bias": (1,)}


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """llama-server drafts only for a model that has one."""
    words = [f"▁{index}" for index in range(size - 259)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    writer.add_token_types([TokenType.CONTROL] * 3 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * len(words))


def _type_of(name: str, shape: tuple[int, ...], kind: str, layers: int) -> Type:
    """As in llama.cpp's default mixes. Our int4 keeps a finer head too."""
    if len(shape) == 1 or inkling_gguf.NEVER_QUANTIZED.search(name):
        return Type.F32
    if name == "output.weight" and kind.startswith("Q4") and shape[1] % gguf.QK_K == 0:
        return Type.Q6_K
    if kind == "Q4_K_M" and name.endswith(("attn_v.weight", "ffn_down.weight")):
        layer = int(name.split(".")[1])
        if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2:
            return Type.Q6_K
    return Type[kind.removesuffix("_M")]


def _tile(kind: Type) -> np.ndarray:
    """Bytes to repeat. A prime number of blocks, so that rows differ, and no value is small enough to be denormal."""
    random = np.random.default_rng(0)
    if kind in (Type.Q6_K, Type.Q4_K):  # the library cannot quantise to these, but any bytes will do beside the scales
        blocks = random.integers(256, size=(8191, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        if kind == Type.Q6_K:
            blocks.view(np.float16)[:, -1] = 1e-4
        else:
            blocks.view(np.float16)[:, :2] = 1e-4, 7.5e-4  # the minimum centres the levels
        return blocks.ravel()
    values = random.uniform(0.002, 0.03, (8191, 32)) * random.choice([-1, 1], (8191, 32))
    return gguf.quantize(values.astype(np.float32), kind).view(np.uint8).ravel()


def _write(
    path: Path,
    arch: str,
    add_metadata: Callable[[gguf.GGUFWriter], None],
    vocab_size: int,
    tensors: Shapes,
    kind: str,
    overlap: bool = False,
) -> None:
    layers = sum(name.endswith("ffn_down.weight") for name in tensors)
    types = {name: _type_of(name, shape, kind, layers) for name, shape in tensors.items()}
    tiles = {each: _tile(each) for each in set(types.values())}
    byte_shapes = {name: gguf.quant_shape_to_byte_shape(shape, types[name]) for name, shape in tensors.items()}
    sizes = {name: math.prod(shape) for name, shape in byte_shapes.items()}
    if overlap:  # tensors that take no room start where the next one does, and the largest of each type comes last
        names = sorted(sizes, key=lambda name: (types[name], sizes[name]))
        largest = {types[name]: name for name in names}.values()
        sizes = {name: sizes[name] if name in largest else 0 for name in names}

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as unfinished:
        writer = gguf.GGUFWriter(unfinished, arch)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
        add_metadata(writer)
        _add_vocabulary(writer, vocab_size)
        for name, size in sizes.items():
            writer.add_tensor_info(name, byte_shapes[name], np.dtype(np.uint8), size, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, size in sizes.items():
            tile = tiles[types[name]] if len(tensors[name]) > 1 else np.ones(1, np.float32).view(np.uint8)
            writer.write_tensor_data(np.tile(tile, size // len(tile) + 1)[:size])
        writer.close()
