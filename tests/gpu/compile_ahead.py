"""Replaces each launch by a compilation for one card, and runs the models that use every variant of every kernel."""

import sys
from importlib import import_module
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import looplm
lazy from looplm.ops.cuda.backend import TritonBackend

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
SHARED_BYTES = 99 * 1024  # the least that a block gets on any card since Ampere
seen = set()


def compile_instead(kernel, *arguments, grid, warmup, **options):
    compiler = make_backend(TARGET)
    bound, kinds, rest = create_function_from_signature(kernel.signature, kernel.params, compiler)(
        *arguments, **options
    )
    if (key := (kernel.__name__, str(kinds), str(options))) not in seen:
        seen.add(key)
        parsed, *source = kernel._pack_args(compiler, options, bound, kinds, rest)
        binary = triton.compile(ASTSource(kernel, *source), TARGET, parsed.__dict__)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_BYTES, key
        print(kernel.__name__)


with patch.multiple(torch.cuda, device_count=lambda: 1, get_device_capability=lambda _: divmod(TARGET.arch, 10)):
    import_module("looplm.ops.cuda.overlap")  # which asks for the card
JITFunction.run = compile_instead
TritonBackend.prompts_differ_from = 0
attention = {"kind": "attention", "heads": 2, "kv_heads": 1, "head_dim": 128}
experts = {"kind": "experts", "width": 128, "count": 2, "top_k": 1}
base = {
    "width": 256,
    "vocab_size": 5000,
    "shape": {"core": 1},
    "mixers": [attention],
    "mlp": {"kind": "swiglu", "width": 256},
}
for name, changes, precision in [
    ("ouro", {"halting": {"kind": "gate", "threshold": 0.5}}, {"dtype": "bfloat16"}),
    (
        "vanilla",
        {"mixers": [attention | {"qk_norm": "head", "window": 64}], "mlp": experts},
        {"quantize": "int4", "cache_dtype": "int8"},
    ),
    ("vanilla", {"mixers": [{"kind": "deltanet", "heads": 2, "head_dim": 128}]}, {"quantize": "int8"}),
    ("vanilla", {"mixers": [attention | {"kind": "relative", "rank": 2}]}, {"dtype": "bfloat16"}),
    ("vanilla", {"positions": {"kind": "rope", "adjacent": True}}, {}),
    ("vanilla", {"mlp": base["mlp"] | {"up_gain": True}}, {"dtype": "bfloat16", "cache_dtype": "residual"}),
]:
    llm = looplm.LLM(looplm.build(name, **base | changes), device=TritonBackend(torch.device("cpu")), **precision)
    readout = llm.engine.predictor.readout
    readout.sample = lambda *given, run=readout.sample: ([[0]], *run(*given)[1:])
    llm.generate([[1] * (20 if name == "ouro" else 1)], max_tokens=1)
