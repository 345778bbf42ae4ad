"""Writes a model for other engines, or says why they cannot run it.

Each format says what it can express, and refuses all else by name: `gguf_architectures` in a list, and `hf_config` by
reading its own config back. `gguf_file` and `hf_folder` then write the weights, one tensor at a time.
"""

import os
from dataclasses import replace
from pathlib import Path

import torch

from looplm.checkpoint.model import DTYPES
from looplm.checkpoint.opening import ModelLike, open_source
from looplm.convert.unrolling import obstacle, unrolled
from looplm.export import gguf_architectures, gguf_file, hf_config, hf_folder
from looplm.spec import ModelSpec
from looplm.spec.untied import untied, visits_in_order
from looplm.util.atomic import creating
from looplm.util.errors import LooplmError

_DTYPES = DTYPES | {"float16": torch.float16, "fp16": torch.float16}
_REFUSALS = {"hf": hf_config.refusal, "gguf": gguf_architectures.refusal}


def export(
    model: ModelLike,
    format: str,
    out: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    unroll: bool = False,
) -> str:
    """Write an "hf" folder or a "gguf" file, and return the architecture that it declares.

    `unroll` stores a block for each visit, which makes a stock model of one that only repeats its blocks.
    """
    if format not in _REFUSALS:
        raise LooplmError(f"format must be hf or gguf, not {format!r:.40}")
    if quantize not in (None, *gguf_file.QUANTIZED) or (quantize and format == "hf"):
        raise LooplmError(f"quantize must be int8 or int4, and is for gguf only; not {quantize!r:.40} for {format}")
    precision = _DTYPES.get(str(dtype).removeprefix("torch.").lower())
    if dtype is not None and precision is None:
        raise LooplmError(f"dtype must be float32, bfloat16 or float16, not {dtype!s:.40}")
    with creating(Path(out).expanduser(), folder=format == "hf") as path:
        source = open_source(model)
        own_precision = source.dtype if source.dtype.itemsize == 2 else torch.float32
        source = replace(source, dtype=precision or own_precision)
        runs_once = len(visits_in_order(source.spec, source.spec.loops)) == source.spec.blocks
        if unroll or (runs_once and not obstacle(source.spec)):
            source = unrolled(source)
        _require_expressible(source.spec, format)
        with source.shown("writing") as source:
            return hf_folder.write(source, path) if format == "hf" else gguf_file.write(source, path, quantize)


def _require_expressible(spec: ModelSpec, format: str) -> None:
    refusal = _REFUSALS[format]
    reason = refusal(spec)
    if not reason:
        return
    if not obstacle(spec) and not refusal(untied(spec, spec.loops)):
        reason += "; --unroll writes it as a plain model, with a block for each visit"
    raise LooplmError(f"{format} cannot express this design: {reason}")
