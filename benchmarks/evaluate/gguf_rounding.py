"""What looplm adds to the error of GGUF files that llama.cpp has quantised, as KL from each file's own logits.

python -m benchmarks gguf-rounding TEXT_FILE

K types need rows of a multiple of 256 weights, and llama.cpp falls back on older types for others, as for most of
SmolLM2-135M's. `--widen` pads the model with zeros, which keeps its logits, so that every matrix gets the named type.
"""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor

import looplm
from benchmarks.peers.llama_cpp_logits import file_logits, quantize_file
from benchmarks.turns import table
from looplm.checkpoint.opening import open_source
from looplm.engine.quantized_file import pieces_of, stacked_matrix
from looplm.export import export
from looplm.ops.cpu.backend import CpuBackend
from looplm.ops.cpu.memory import round_up
from looplm.tune.predictions import divergences, log_probabilities

TYPES = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K"]
ROW_TOKENS = 128
K_BLOCK = 256


def widened(model: looplm.Model) -> looplm.Model:
    spec = model.spec
    (mixer,) = spec.mixers
    width = round_up(spec.width, K_BLOCK)
    group = mixer.heads // mixer.kv_heads
    kv_heads = round_up(mixer.kv_heads, K_BLOCK // math.gcd(K_BLOCK, group * mixer.head_dim))
    share = spec.width / width  # of the mean square that is left
    mixers = [mixer.replace(heads=group * kv_heads, kv_heads=kv_heads)]
    wide = looplm.Model(spec.replace(width=width, norm_eps=spec.norm_eps * share, mixers=mixers), model.companions)

    def padded(name: str) -> Tensor:
        value = model.get_parameter(name).detach()
        shape = wide.get_parameter(name).shape
        if value.ndim == 1:
            return F.pad(value * math.sqrt(share), (0, width - len(value)))
        parts = value.split([len(value) // (group + 2) * each for each in (group, 1, 1)]) if "qkv" in name else [value]
        spare_rows = [len(part) * shape[0] // len(value) - len(part) for part in parts]
        spare_inputs = shape[1] - value.shape[1]
        return torch.cat(
            [F.pad(part, (0, spare_inputs, 0, rows)) for part, rows in zip(parts, spare_rows, strict=True)]
        )

    wide.assign(padded)
    return wide.eval()


def in_int8(weight: Tensor, backend: CpuBackend) -> Tensor:
    """The kernel's product with the identity, whose rounding loses nothing."""
    size = weight.shape[1]
    ops = backend.recorder(size)
    x = ops.new(size)
    ops.pin(x)[:] = torch.eye(size).numpy()
    product = ops.pin(ops.linear(x, backend.packed(weight, 8)))
    ops.seal()
    ops.run(size)
    return torch.from_numpy(product.copy()).T


def round_again(model: looplm.Model, path: Path) -> float:
    """As the engine does. Returns the share of the matrices' weights that this changes."""
    pieces = pieces_of(open_source(path).read)
    backend = CpuBackend(torch.get_num_threads())
    counts = {True: 0, False: 0}
    for name, part, attribute in list(model.places()):
        if attribute in part.matrices:
            matrices = stacked_matrix(pieces(name), 32).parts
            values = getattr(part, attribute).detach().split([matrix.shape[0] for matrix in matrices])
            rounded = []
            for matrix, value in zip(matrices, values, strict=True):
                rounded.append(in_int8(value, backend) if matrix.is_rounded else value)
                counts[matrix.is_rounded] += value.numel()
            setattr(part, attribute, torch.nn.Parameter(torch.cat(rounded)))
    return counts[True] / sum(counts.values())


@torch.no_grad()
def logits_of(model: looplm.Model, rows: list[list[int]]) -> Tensor:
    return model(torch.tensor(rows)[:, :-1]).logits.flatten(0, 1)


def measured(path: Path, rows: list[list[int]], original: Tensor) -> list[str]:
    model = looplm.load(path, device="cpu")
    own = logits_of(model, rows)
    share = round_again(model, path)
    with looplm.LLM(path, device="cpu", store_quantized=False) as llm:
        (ours,) = log_probabilities(llm, [row[:1] for row in rows], [row[1:] for row in rows], [llm.spec.loops])
    others = [logits_of(model, rows) if share else own, ours, file_logits(path, rows)]
    error = divergences(original, own).mean()
    return [f"{error:.5f}", f"{share:.0%}", *(f"{divergences(own, each).mean() / error:.3f}" for each in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=TYPES)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--widen", action="store_true")
    args = parser.parse_args()
    model = looplm.load(args.model, device="cpu")
    ids = open_source(args.model).tokenizer.encode(args.text.read_text(encoding="utf-8-sig"))
    count = args.tokens // ROW_TOKENS
    rows = [ids[start : start + ROW_TOKENS + 1] for start in range(0, len(ids), len(ids) // (count + 1))[1 : count + 1]]
    original = logits_of(model, rows)
    print("The last three are KL from the file's logits in float32, as a share of the file's KL from the original.\n")
    header = ["Type", "The file's KL", "Rounded again", "That rounding", "looplm in all", "llama.cpp in all"]
    print(table(header, []), end="")
    with TemporaryDirectory() as work:
        exact = Path(work, "exact.gguf")
        export(widened(model) if args.widen else model, "gguf", exact, dtype="float32")
        for kind in args.types:
            path = quantize_file(exact, kind, Path(work, f"{kind}.gguf"))
            print(f"| {' | '.join([kind, *measured(path, rows, original)])} |", flush=True)
