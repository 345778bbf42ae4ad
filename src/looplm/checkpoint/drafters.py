"""Opens and writes the checkpoints of block drafters. As for a model, all is checked before any weight is read."""

import json
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from looplm.checkpoint.drafter_config import describes_block_drafter, drafter_config, drafter_spec
from looplm.checkpoint.families.common import Piece, Sources
from looplm.checkpoint.families.llama import stacked
from looplm.checkpoint.folder import check_tensors, fetch_weights, origin_of, read_pieces
from looplm.checkpoint.gguf.finding import by_format
from looplm.checkpoint.locate import locate
from looplm.checkpoint.source import Origin
from looplm.checkpoint.tensors import WEIGHTS, list_tensors, write_tensors
from looplm.checkpoint.translation import CONFIG, config_folder, read_config
from looplm.model.block_drafter import BlockDrafter, BlockDrafterSpec
from looplm.spec import ModelSpec
from looplm.util.atomic import Snapshot, creating
from looplm.util.errors import LooplmError
from looplm.util.files import read_json, reading

_MASK_EMBEDDING = "mask_embedding.pt"
_STORED_NAMES = {
    "embedding": "embed_tokens.weight",
    "head.weight": "lm_head.weight",
    "fuse.weight": "fc.weight",
    "context_norm.weight": "hidden_norm.weight",
    "norm.weight": "norm.weight",
    "markov_table": "markov_head.markov_w1.weight",
    "markov_head.weight": "markov_head.markov_w2.weight",
    "confidence_head.weight": "confidence_head.proj.weight",
    "confidence_head.bias": "confidence_head.proj.bias",
}
_STORED_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "down": "mlp.down_proj",
}


@dataclass(frozen=True)
class DrafterSource:
    spec: BlockDrafterSpec
    read: Callable[[str], Tensor]  # as `ModelSource.read`, by the names of `BlockDrafter`'s parameters
    origin: Origin


def is_block_drafter(drafter: str | os.PathLike[str]) -> bool:
    """Whether a folder or a Hugging Face id holds a block drafter, and not a model. Only the config is read."""
    return by_format(drafter, lambda _: False, lambda each: describes_block_drafter(read_config(config_folder(each))))


def fetch_block_drafter(drafter: str | os.PathLike[str]) -> Path:
    return fetch_weights(drafter, WEIGHTS, [_MASK_EMBEDDING])


def open_block_drafter(drafter: str | os.PathLike[str], target: ModelSpec) -> DrafterSource:
    """A folder or a Hugging Face id. A drafter that cannot serve `target` is refused before its weights download."""
    _checked_spec(Snapshot(locate(drafter, [CONFIG])), drafter, target)
    files = Snapshot(fetch_block_drafter(drafter))
    with files.unchanged():
        tensors = list_tensors(files)
        spec = replace(
            _checked_spec(files, drafter, target),
            has_embedding=_STORED_NAMES["embedding"] in tensors,
            has_head=_STORED_NAMES["head.weight"] in tensors,
            has_mask_embedding=files.has(_MASK_EMBEDDING),
        )
        shapes = {name: value.shape for name, value in BlockDrafter(spec).named_parameters()}
        sources = _sources(spec)
        check_tensors(files.folder, tensors, sources, shapes, derived=("rotary_emb.inv_freq",))
        mask_embedding = _mask_embedding(files.path(_MASK_EMBEDDING), spec.width) if spec.has_mask_embedding else None
        origin = origin_of(files, read_json(files.path(CONFIG)), tensors)

    def read(name: str) -> Tensor:
        if name == "mask_embedding" and mask_embedding is not None:
            return mask_embedding.clone()
        return read_pieces(tensors, sources[name], shapes[name])

    return DrafterSource(spec, read, origin)


def write_block_drafter(drafter: BlockDrafter, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
    """In DSpark's published layout. The folder must be new, or empty."""
    assert not drafter.spec.has_mask_embedding  # which that layout has no place for
    tensors = {}
    for name, pieces in _sources(drafter.spec).items():
        value = drafter.get_parameter(name).detach().to("cpu", dtype)
        for piece, part in zip(pieces, value.chunk(len(pieces)), strict=True):
            tensors[piece.name] = part.clone()
    config = drafter_config(drafter.spec, str(dtype).removeprefix("torch."))
    with creating(folder, folder=True) as partial:
        write_tensors(tensors, partial / WEIGHTS)
        (partial / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _checked_spec(files: Snapshot, name: str | os.PathLike[str], target: ModelSpec) -> BlockDrafterSpec:
    config = read_json(files.path(CONFIG))
    try:
        spec = drafter_spec(config)
    except LooplmError as error:
        raise LooplmError(f"{files.folder / CONFIG}: {error}") from None
    for mismatch in spec.mismatches(target):
        raise LooplmError(f"the drafter {name} is for another model: {mismatch}")
    return spec


def _sources(spec: BlockDrafterSpec) -> Sources:
    """The stored tensors that make up each parameter."""
    names = dict(BlockDrafter(spec).named_parameters())
    sources: Sources = {ours: [Piece(stored)] for ours, stored in _STORED_NAMES.items() if ours in names}
    for index in range(spec.layers):
        layer = f"layers.{index}"
        for ours, stored in _STORED_IN_A_LAYER.items():
            sources[f"{layer}.{ours}.weight"] = [Piece(f"{layer}.{stored}.weight")]
        kv = {f"{layer}.self_attn.{name}_proj": spec.kv_heads * spec.head_dim for name in "kv"}
        up = {f"{layer}.mlp.{name}_proj": spec.mlp_width for name in ("gate", "up")}
        sources |= stacked(f"{layer}.kv", kv, spec.width, bias=False)
        sources |= stacked(f"{layer}.up", up, spec.width, bias=False)
    return sources


def _mask_embedding(path: Path, width: int) -> Tensor:
    """2DSD keeps it in a pickle. `weights_only` builds nothing but tensors and plain data from that."""
    with reading(path):
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError("it is damaged, or holds more than tensors and plain data") from None
        embedding = stored.get("embedding") if isinstance(stored, dict) else None
        if not isinstance(embedding, Tensor) or embedding.numel() != width:
            raise ValueError(f"it must hold an 'embedding' of {width} numbers")
        return embedding.detach().reshape(width)
