"""A GGUF file, as a source. As with a folder, every name and shape is checked first, and nothing is mapped."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import gguf

from looplm.checkpoint.families.common import Piece, Sources, block_names
from looplm.checkpoint.folder import check_tensors
from looplm.checkpoint.gguf import names
from looplm.checkpoint.gguf.finding import OnDisk, OnHub
from looplm.checkpoint.gguf.header import Part, StoredTensor
from looplm.checkpoint.gguf.spec import translate_gguf
from looplm.checkpoint.gguf.tokenizer import gguf_companions
from looplm.checkpoint.source import ModelSource, Origin, parameter_shapes
from looplm.ops.cpu.memory import allocate
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPANDED_AT_ONCE = 1 << 20  # weights


@dataclass(frozen=True)
class _Rows:
    """A stored tensor, with its rows in our order."""

    tensor: StoredTensor
    interleaved_head: int | None  # the size of a head, where `names.is_interleaved`

    @property
    def kind(self) -> str:
        return self.tensor.kind

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def blocks(self) -> np.ndarray:
        data = allocate(self.tensor.size)
        self.tensor.read_into(data)
        if self.interleaved_head:
            heads = self.shape[0] // self.interleaved_head
            data = data.reshape(heads, self.interleaved_head // 2, 2, -1).swapaxes(1, 2)
        return data.reshape(-1, self.tensor.row_bytes)

    def values(self) -> Tensor:
        blocks = self.blocks()
        if self.kind in FLOATS:
            return torch.from_numpy(blocks).view(FLOATS[self.kind]).view(self.shape)
        values = allocate(4 * math.prod(self.shape)).view(np.float32).reshape(len(blocks), -1)
        step = max(1, _EXPANDED_AT_ONCE // self.shape[-1])

        def expand(first: int) -> None:
            rows = slice(first, first + step)
            values[rows] = gguf.dequantize(blocks[rows], gguf.GGMLQuantizationType[self.kind])

        expand(0)  # alone, since the library fills its tables on first use
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(expand, range(step, len(blocks), step)))
        return torch.from_numpy(values).view(self.shape)


class _Read:
    def __init__(self, pieces: dict[str, list[_Rows]]) -> None:
        self._pieces = pieces

    def __call__(self, name: str) -> Tensor:
        values = [piece.values() for piece in self._pieces[name]]
        return torch.cat(values) if len(values) > 1 else values[0]


class _QuantizedRead(_Read):
    def pieces(self, name: str) -> list[_Rows]:
        """See `engine.quantized_file`."""
        return self._pieces[name]


def gguf_source(found: OnDisk | OnHub) -> ModelSource:
    if isinstance(found, OnHub):
        if not found.cached():
            _source(found.parts(), None)  # a file that we refuse should cost no download
        found = found.download()
    states = [state for state in map(found.files.state, found.names) if state]
    changed_at = max((max(state.changed, state.modified) for state in states), default=0)
    return _source(found.parts(), Origin(found.path, repr([tuple(state) for state in states]), changed_at))


def _source(parts: Sequence[Part], origin: Origin | None) -> ModelSource:
    header, translation = translate_gguf(parts)
    spec = translation.spec
    mixer = names.attention(spec)
    shapes = parameter_shapes(spec)
    sources = _sources(spec, shapes)
    tensors: dict[str, Any] = _unfused(header.tensors, spec)
    check_tensors(Path(parts[0].name), tensors, sources, shapes, derived=(names.ROPE_DIVISORS,))
    try:
        companions = gguf_companions(header.metadata, spec.vocab_size, translation.chat_sampling)
    except LooplmError as error:
        raise LooplmError(f"{parts[0].name}: {error}") from None

    def rows(name: str) -> _Rows:
        return _Rows(tensors[name], mixer.head_dim if names.is_interleaved(name.split(".")[-2], mixer) else None)

    pieces = {ours: [rows(piece.name) for piece in theirs] for ours, theirs in sources.items()}
    numbers = Counter[str]()
    for tensor in tensors.values():
        numbers[tensor.kind] += math.prod(tensor.shape)
    if numbers.keys() <= FLOATS.keys():
        return ModelSource(spec, _Read(pieces), FLOATS[numbers.most_common(1)[0][0]], companions, origin)
    return ModelSource(spec, _QuantizedRead(pieces), torch.float32, companions, origin)


def _sources(spec: ModelSpec, shapes: dict[str, torch.Size]) -> Sources:
    sources: Sources = {ours: [Piece(theirs)] for ours, theirs in names.outside_blocks(spec).items()}
    for index, block in enumerate(block_names(spec)):
        for module, theirs in names.MODULES.items():
            for suffix in ("weight", "bias"):
                ours = f"{block}.{module}.{suffix}"
                if ours in shapes:
                    rows, *inputs = shapes[ours]
                    counts = zip(theirs, names.row_counts(module, rows, names.attention(spec)), strict=True)
                    sources[ours] = [Piece(f"blk.{index}.{name}.{suffix}", (count, *inputs)) for name, count in counts]
    return sources


def _unfused(tensors: dict[str, StoredTensor], spec: ModelSpec) -> dict[str, StoredTensor]:
    """A file may hold q, k and v in one tensor."""
    counts = names.row_counts("mixer.qkv", 0, names.attention(spec))
    apart = {}
    for name, tensor in tensors.items():
        if not name.endswith(".attn_qkv.weight") or tensor.shape != (sum(counts), spec.width):
            apart[name] = tensor
            continue
        for part, count, first in zip(names.MODULES["mixer.qkv"], counts, accumulate(counts, initial=0), strict=False):
            offset = tensor.offset + first * tensor.row_bytes
            apart[name.replace("attn_qkv", part)] = tensor._replace(offset=offset, shape=(count, spec.width))
    return apart
