"""A folder in a family's published format: the adapter's table of tensors, read from right to left."""

import json
import math
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from looplm.checkpoint.families.common import Sources
from looplm.checkpoint.generation import GENERATION_CONFIG
from looplm.checkpoint.tensors import INDEX, WEIGHTS, write_tensors
from looplm.checkpoint.translation import CONFIG
from looplm.checkpoint.weights import Weights
from looplm.export.hf_config import published
from looplm.util.errors import LooplmError, LooplmWarning

SHARD_BYTES = 2 << 30  # about the most that is in memory at once


def write(source: Weights, folder: Path) -> str:
    config, translation = published(source.spec)
    if "layer_loop_times" in config:
        risk = "stock transformers and vLLM ignore layer_loop_times, and would silently run each block once"
        warnings.warn(f"{risk}; use Loopie's forks of them, or --unroll", LooplmWarning, stacklevel=3)
    shards, size = list[list[str]](), 0
    for tensors in _shards(source, translation.sources):
        write_tensors(tensors, folder / str(len(shards)))
        shards.append(list(tensors))
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    count = len(shards)
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS for index in range(count)]
    for index, file in enumerate(files):
        (folder / str(index)).rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))

    # transformers cannot generate with an empty list of stop tokens.
    settings = json.loads(source.companions.get(GENERATION_CONFIG, "{}"))
    settings = {key: value for key, value in settings.items() if value != []}
    for name, content in (source.companions | {GENERATION_CONFIG: json.dumps(settings, indent=2).encode()}).items():
        (folder / name).write_bytes(content)
    # Left out, these would take a family's defaults, which belong to another tokenizer.
    config |= {key: settings.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if isinstance(stops := config["eos_token_id"], list) and len(stops) == 1:
        config["eos_token_id"] = stops[0]
    config["torch_dtype"] = str(source.dtype).removeprefix("torch.")
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return str(config["model_type"])


def narrowed(value: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = value.to(dtype)
    if dtype == torch.float16 and not result.isfinite().all():
        raise LooplmError(f"{name} has values that float16 cannot hold; use bfloat16 or float32")
    return result


def _shards(source: Weights, sources: Sources) -> Iterator[dict[str, Tensor]]:
    tensors, size = dict[str, Tensor](), 0
    for name, pieces in sources.items():
        value = narrowed(source.read(name), source.dtype, name)
        if tensors and size + value.nbytes > SHARD_BYTES:
            yield tensors
            tensors, size = {}, 0
        shapes = [piece.shape or value.shape for piece in pieces]
        parts = value.flatten().split([math.prod(shape) for shape in shapes])
        # Copies, since safetensors refuses tensors that share memory.
        tensors |= {
            piece.name: part.view(shape).clone() for piece, part, shape in zip(pieces, parts, shapes, strict=True)
        }
        size += value.nbytes
    yield tensors
