"""The most memory that Inkling-2-Mini takes to load and to answer, with the release's shapes and number types.

The file is all zeros, so it takes no room on a disk that allows holes. No kernel's time depends on the values.
"""

import argparse
import json
import math
import struct
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.decode.inkling import RELEASED
from benchmarks.turns import peak_memory, processor
from looplm import LLM
from looplm.checkpoint.source import parameter_shapes
from looplm.checkpoint.translation import translate

FIRST_MXFP8_LAYER = 20
TYPE_BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}
DENOMINATOR = "_outer_scale_denominator"

type Tensors = dict[str, tuple[str, tuple[int, ...]]]  # by name, the type and the shape


def quantized(name: str, experts: int, outputs: int, inputs: int) -> Tensors:
    if int(name.split(".")[2]) >= FIRST_MXFP8_LAYER:
        return {
            name: ("F8_E4M3", (experts, outputs, inputs)),
            f"{name}_scale": ("U8", (experts, outputs, inputs // 32)),
        }
    return {
        name: ("U8", (experts, outputs, inputs // 2)),
        f"{name}_scale": ("F8_E4M3", (experts, outputs, inputs // 16)),
        f"{name}_amax": ("F32", (experts,)),
        name + DENOMINATOR: ("F32", (1,)),
    }


def write_release(folder: Path, experts: int) -> None:
    config = json.loads((RELEASED / "config.json").read_text())
    config["text_config"]["n_routed_experts"] = experts
    (folder / "config.json").write_text(json.dumps(config))
    translation = translate(config)
    shapes = parameter_shapes(translation.spec)
    tensors: Tensors = {}
    for ours, pieces in translation.sources.items():
        for piece in pieces:
            shape = piece.shape or tuple(shapes[ours])
            tensors |= quantized(piece.name, *shape) if ".experts." in piece.name else {piece.name: ("BF16", shape)}

    header = {}
    end = 0
    for name, (kind, shape) in tensors.items():
        size = TYPE_BYTES[kind] * math.prod(shape)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(start + end)
        for name, entry in header.items():
            if name.endswith(DENOMINATOR):
                file.seek(start + entry["data_offsets"][0])
                file.write(struct.pack("<f", 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128, help="stored in each layer")
    parser.add_argument("--prompt-tokens", type=int, default=160)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_release(Path(folder), args.experts)
        began = perf_counter()
        llm = LLM(folder, device="cpu", store_quantized=False)
        loading = perf_counter() - began
        (result,) = llm.generate([list(range(args.prompt_tokens))], max_tokens=8, ignore_eos=True)
    assert len(result.token_ids) == 8
    print(f"{processor()}, {args.experts} stored experts, loaded in {loading:.0f} s.")
    print(f"Weights: {llm.weight_bytes / 1e9:.2f} GB. Peak resident: {peak_memory() / 1e9:.2f} GB.")
