"""A checkpoint's folder, as a source.

The config gives the spec, and says which stored tensors make up each parameter. Every name and shape is checked before
any weight is read. If a file changes afterwards, reading it fails, so a model never has parts of two saves.
An adapter's folder stands for its base model's, with the adapter's tensors and tokenizer laid over it.
"""

import glob
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from looplm.checkpoint.adapter import ADAPTER_WEIGHTS, Adapter, open_adapter
from looplm.checkpoint.adapter_config import ADAPTER_CONFIG
from looplm.checkpoint.companions import COMPANION_FILES, read_companions
from looplm.checkpoint.drafter_config import describes_block_drafter
from looplm.checkpoint.families.common import Piece, Sources, Translation
from looplm.checkpoint.generation import GENERATION_CONFIG, gather_settings
from looplm.checkpoint.locate import locate
from looplm.checkpoint.microscaled import Microscaled, QuantizedRead, with_microscaled
from looplm.checkpoint.source import ModelSource, Origin, first_few, parameter_shapes
from looplm.checkpoint.tensors import INDEX, WEIGHTS, Stored, list_tensors, read_index, read_joined, unfused
from looplm.checkpoint.translation import (
    CONFIG,
    MODEL_TYPE,
    described_folder,
    name_unknown_keys,
    read_config,
    translate,
)
from looplm.text import Tokenizer
from looplm.text.files import read_tokenizer_files
from looplm.text.vocab_and_merges import VOCAB_AND_MERGES
from looplm.util.atomic import FileState, Snapshot
from looplm.util.errors import LooplmError, LooplmWarning
from looplm.util.files import is_file_name, read_json

OWN_DRAFTER = "drafter"  # the subfolder in which a model's folder may hold its drafter
_OWN_DRAFTER_FILES = (f"{OWN_DRAFTER}/{CONFIG}", f"{OWN_DRAFTER}/*.safetensors")
_TOKENIZER = "tokenizer.json"


def folder_source(model: str | os.PathLike[str]) -> ModelSource:
    folder = _fetch(model)
    if not _is_adapter(folder):
        return _source(Snapshot(folder))
    adapter = open_adapter(locate(model, [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *COMPANION_FILES]))
    with adapter.config.opening_base():
        base = _fetch(adapter.config.base)
        if _is_adapter(base):
            raise LooplmError(f"{base} is an adapter too; merge it into its own base first")
    return _source(Snapshot(base), adapter)


def stored_translation(model: str | os.PathLike[str]) -> Translation:
    """How the tensors in a model's folder make up its parameters."""
    folder = None if Path(model).expanduser().is_file() else _fetch(model)
    if folder is None or _is_adapter(folder):
        raise LooplmError(f"{model} is not a folder of whole weights in safetensors")
    files = Snapshot(folder)
    config = read_json(files.path(CONFIG))
    return translate(config, with_microscaled(list_tensors(files, weights_file(config))), folder)


def _source(files: Snapshot, adapter: Adapter | None = None) -> ModelSource:
    with files.unchanged():
        config = read_json(files.path(CONFIG))
        tensors = with_microscaled(list_tensors(files, weights_file(config)))
        translation = translate(config, tensors, files.folder)
        tensors = unfused(tensors, translation.fused)
        origin = origin_of(files, config, tensors)
        if adapter:
            translation, tensors = adapter.applied_to(translation, tensors)
            origin = _with_adapter(origin, adapter)
        translation = _settle_ties(translation, tensors)
        shapes = parameter_shapes(translation.spec)
        sources = translation.sources or {name: [Piece(name)] for name in shapes}
        place = f"the adapter {origin.folder}, on the base {files.folder}" if adapter else files.folder
        check_tensors(place, tensors, sources, shapes, translation.derived)
        companions = _companions([adapter.files, files] if adapter else [files], config, translation)
    name_unknown_keys(translation, files.folder)
    if files.has(ADAPTER_CONFIG):  # whether it has been merged already, nothing tells
        message = f"{files.folder} holds whole weights and an adapter; the weights are loaded, without the adapter"
        warnings.warn(message, LooplmWarning, stacklevel=1)

    def read(name: str) -> Tensor:
        return read_pieces(tensors, sources[name], shapes[name])

    numbers = Counter[torch.dtype]()
    for pieces in sources.values():
        for piece in pieces:
            numbers[tensors[piece.name].stored_dtype] += tensors[piece.name].numbers
    dtype = numbers.most_common(1)[0][0]
    is_quantized = any(isinstance(stored, Microscaled) for stored in tensors.values())
    reader = QuantizedRead(read, tensors, sources, shapes) if is_quantized else read
    return ModelSource(translation.spec, reader, dtype, companions, origin)


def read_pieces(tensors: dict[str, Stored], pieces: Sequence[Piece], shape: torch.Size) -> Tensor:
    parts = [tensors[piece.name] for piece in pieces]
    joined = read_joined(parts)
    if any(piece.scale != 1 or piece.arranged for piece in pieces):
        values = joined.split([part.numbers for part in parts])
        changed = [
            _changed(value.view(part.shape), piece) for value, part, piece in zip(values, parts, pieces, strict=True)
        ]
        joined = torch.cat(changed) if len(changed) > 1 else changed[0]
    return joined[: shape.numel()].view(shape)


def _changed(value: Tensor, piece: Piece) -> Tensor:
    if piece.arranged:
        value = piece.arranged(value).clone(memory_format=torch.contiguous_format)
    if piece.scale != 1:  # in float32, so that nothing is rounded a second time
        value = value.float() * piece.scale
    return value.flatten()


def weights_file(config: dict[str, Any]) -> str:
    key = "weights" if config.get("model_type") == MODEL_TYPE else "transformers_weights"
    name = config.get(key) or WEIGHTS
    if not is_file_name(name):
        raise LooplmError(f"{CONFIG}: {key} must name a file in the same folder")
    return WEIGHTS if name == INDEX else str(name)


def _fetch(model: str | os.PathLike[str]) -> Path:
    """The model's folder, with all that we read. Of a Hugging Face id, nothing else is downloaded."""
    folder = described_folder(model)
    if not Snapshot(folder).has(CONFIG) and _is_adapter(folder):
        return folder
    config = read_config(folder)
    if describes_block_drafter(config):
        raise LooplmError(f"{model} is a block drafter, not a model; give it as the drafter of its model")
    translate(config, folder=folder)  # a config that we refuse should cost no download of weights
    folder = fetch_weights(model, weights_file(config), [*COMPANION_FILES, *_OWN_DRAFTER_FILES, ADAPTER_CONFIG])
    return folder if (folder / _TOKENIZER).exists() else locate(model, [CONFIG, *VOCAB_AND_MERGES])


def _is_adapter(folder: Path) -> bool:
    """Some trainers save the base's config beside an adapter, so it is the weights that tell."""
    files = Snapshot(folder)
    if not files.has(ADAPTER_CONFIG):
        return False
    return not files.has(CONFIG) or not (files.has(INDEX) or files.has(weights_file(read_config(folder))))


def fetch_weights(model: str | os.PathLike[str], single: str, others: Sequence[str]) -> Path:
    """The folder, with its one file of weights or all its shards, and the files that match `others`."""
    files = Snapshot(locate(model, [CONFIG, INDEX, glob.escape(single), *others]))
    if files.has(single) or not files.has(INDEX):
        return files.folder
    return locate(model, [CONFIG, *map(glob.escape, sorted(set(read_index(files).values())))])


def _settle_ties(translation: Translation, tensors: dict[str, Stored]) -> Translation:
    """Leaves in `tensors` one copy of a tied embedding, under the embedding's name.

    A head that is stored with other values was trained apart, whatever the config says, and transformers keeps it too.
    """
    head = translation.tied_head
    if head is None or head not in tensors:
        return translation
    (embedding,) = translation.sources["embedding"]
    if embedding.name not in tensors or tensors[head].equals(tensors[embedding.name]):
        tensors.setdefault(embedding.name, tensors.pop(head))
        return translation
    sources = translation.sources | {"head.weight": [embedding._replace(name=head)]}
    return replace(translation, spec=translation.spec.replace(tied_head=False), sources=sources, tied_head=None)


def check_tensors(
    folder: Path | str,
    tensors: dict[str, Stored],
    sources: Sources,
    shapes: dict[str, torch.Size],
    derived: tuple[str, ...],
) -> None:
    wanted = {piece.name: piece.shape or tuple(shapes[name]) for name, pieces in sources.items() for piece in pieces}
    padded = {piece.name for pieces in sources.values() for piece in pieces if piece.padded}
    missing = [name for name in wanted if name not in tensors]
    if missing:
        raise LooplmError(f"{folder}: missing tensor {first_few(missing)}")
    extra = [name for name in tensors if name not in wanted and not name.endswith(derived)]
    if extra:
        raise LooplmError(f"{folder}: left-over tensor {first_few(extra)}, which the config does not explain")
    for name, shape in wanted.items():
        stored = tensors[name].shape
        has_spare_rows = name in padded and stored[1:] == shape[1:] and stored > shape
        if stored != shape and not has_spare_rows:
            raise LooplmError(f"{folder}: tensor {name} has shape {list(stored)}, not {list(shape)}")


def _companions(folders: list[Snapshot], config: dict[str, Any], translation: Translation) -> dict[str, bytes]:
    """The tokenizer and the generation config among them are complete, so that no other file need travel with them.

    The tokenizer is that of the first folder to have one, with any files that the folders before it add.
    """
    companions: dict[str, bytes] = {}
    for files in folders:
        companions = read_companions(files) | companions
        if _TOKENIZER not in companions and (built := read_tokenizer_files(files.folder)):
            companions[_TOKENIZER] = built.backend.to_str().encode()
        if _TOKENIZER in companions:
            break
    if translation.chat_template and _takes_template(companions, translation.chat_template):
        companions["chat_template.jinja"] = translation.chat_template.encode()
    files = next((each for each in folders if each.has(GENERATION_CONFIG)), folders[-1])
    own = read_json(files.path(GENERATION_CONFIG)) if files.has(GENERATION_CONFIG) else None
    try:
        settings = gather_settings(own, config, translation.chat_sampling)
    except LooplmError as error:
        raise LooplmError(f"{files.folder}: {error}") from None
    if settings != own or GENERATION_CONFIG not in companions:
        companions[GENERATION_CONFIG] = json.dumps(settings, indent=2).encode()
    return companions


def _takes_template(companions: dict[str, bytes], template: str) -> bool:
    tokenizer = Tokenizer.from_files(companions)
    if tokenizer is None or tokenizer.has_chat_template:
        return False
    return all(tokenizer.backend.token_to_id(tag) is not None for tag in re.findall(r"<\|\w+\|>", template))


def origin_of(files: Snapshot, config: dict[str, Any], tensors: dict[str, Stored]) -> Origin:
    def states(*names: str) -> list[FileState]:
        return [state for state in map(files.state, names) if state]

    weights = states(*sorted({stored.file for stored in tensors.values()}))
    # Calibrations that earlier releases stored are found by this very text.
    fingerprint = repr((config, [tuple(state) for state in weights]))
    changed_at = max(max(state.changed, state.modified) for state in weights + states(CONFIG))
    return Origin(files.folder, fingerprint, changed_at)


def _with_adapter(base: Origin, adapter: Adapter) -> Origin:
    own = origin_of(adapter.files, read_json(adapter.files.path(ADAPTER_CONFIG)), adapter.tensors)
    return Origin(own.folder, own.fingerprint + base.fingerprint, max(own.changed_at, base.changed_at))
