"""The logits of llama.cpp's Q8_0 and Q4_0: from itself, or from its arithmetic in PyTorch where it lacks a design."""

import copy
import ctypes
import logging
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import torch
from torch import Tensor
lazy import llama_cpp

from looplm import Model
from looplm.export import export
from looplm.ops import reference
lazy from benchmarks.peers.llama_cpp_peer import decode, set_row


def untied(model: Model) -> Model:
    """With a head of its own, so that the peer too can quantise the head and keep the embedding as it is stored."""
    apart = Model(model.spec.replace(tied_head=False), model.companions)
    apart.assign(lambda name: (model.head.weight if name == "head.weight" else model.get_parameter(name)).detach())
    return apart.eval()


def real_logits(model: Model, kind: str, rows: list[list[int]], work: Path, mixed: bool = False) -> Tensor:
    """Every matrix is `kind`, unless `mixed` lets llama.cpp give the head more bits, as it does by default."""
    exact = work / "exact.gguf"
    if not exact.exists():
        export(untied(model), "gguf", exact, dtype="float32")
    rules = {"pure": not mixed, "token_embedding_type": llama_cpp.GGML_TYPE_F32}
    return file_logits(quantize_file(exact, kind, work / "quantized.gguf", **rules), rows)


def _start() -> None:
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    llama_cpp.llama_backend_init()


def quantize_file(source: Path, kind: str, out: Path, **changes: object) -> Path:
    """As `llama-quantize` does. `changes` are fields of its parameters."""
    _start()
    rules = llama_cpp.llama_model_quantize_default_params()
    for name, value in {
        "ftype": gguf.LlamaFileType[f"MOSTLY_{kind}"],
        "nthread": torch.get_num_threads(),
        **changes,
    }.items():
        setattr(rules, name, value)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(rules)):
        raise RuntimeError(f"llama.cpp could not quantise to {kind}")
    return out


def file_logits(path: Path, rows: list[list[int]]) -> Tensor:
    """For each token of each row but its last."""
    _start()
    peer = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(peer))
    settings = llama_cpp.llama_context_default_params()
    longest = max(map(len, rows))
    settings.n_ctx = settings.n_batch = longest
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # which may sum in float16
    context = llama_cpp.llama_init_from_model(peer, settings)
    batch = llama_cpp.llama_batch_init(longest, 0, 1)
    found = []
    for row in rows:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        batch.n_tokens = len(row) - 1
        for position, token in enumerate(row[:-1]):
            set_row(batch, position, token, position)
        decode(context, batch)
        shape = len(row) - 1, vocab_size
        found.append(torch.tensor(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)))
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(peer)
    return torch.cat(found)


def _rounded(x: Tensor, kind: str) -> Tensor:
    form = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.detach().contiguous().numpy(), form), form))


@torch.no_grad()
def modelled_logits(model: Model, kind: str, rows: list[list[int]]) -> Tensor:
    """Weights rounded by the gguf library, inputs in Q8_0, and keys and values in float16."""
    peer = copy.deepcopy(untied(model))
    linear = reference.linear
    attend = reference.attend
    peer.head.weight = torch.nn.Parameter(peer.head.weight.clone())
    for _, part, attribute in peer.places():
        if attribute in part.matrices and not part.precise:
            getattr(part, attribute).copy_(_rounded(getattr(part, attribute), kind))
    with (
        patch.object(reference, "linear", lambda x, weight: linear(_rounded(x, "Q8_0"), weight)),
        patch.object(reference, "attend", lambda q, k, v, *rest: attend(q, k.half().float(), v.half().float(), *rest)),
    ):
        return torch.cat([peer(torch.tensor([row[:-1]])).logits[0] for row in rows])
