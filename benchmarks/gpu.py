"""The GPU's tests, then its speed in bfloat16, as JSON. It needs no network, and no file outside the repository."""

import argparse
import json
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
import transformers

from benchmarks.decode.traffic import bytes_per_token
from benchmarks.prompts import PROMPTS, prompt_ids
from benchmarks.standins.grow import SOURCES, grown
from benchmarks.standins.random_models import near_a_billion
from benchmarks.turns import in_own_process
from looplm import LLM, ModelSpec, build, plan
from looplm.data import Batch
from looplm.spec import preset
from looplm.train import Learner
from looplm.train.compiling import compile_blocks
from looplm.train.methods import own_method
from looplm.train.objective import NextToken
from looplm.train.ranks import Ranks
from looplm.train.unroll import Unrolling

NEW_TOKENS = 128
EAGER_TOKENS = 32
TEST_SECONDS = 180
SHAPES = "Ouro-1.4B", "Nanbeige4.2-3B"
TARGETS = [  # on an H100
    *((shape, "plain_share_of_bandwidth", 0.65) for shape in SHAPES),
    (SHAPES[0], "speculation_against_plain", 2.5),
    (SHAPES[0], "same_tokens", True),
    *((shape, "default_against_eager_transformers", 8) for shape in SHAPES),
    ("training", "share_of_peak_flops", 0.4),
]
SAMPLED = {"max_tokens": NEW_TOKENS, "temperature": 0.7, "seed": 0, "ignore_eos": True}


def seconds(function: Callable[[], object], device: str, repeats: int = 3) -> float:
    """The median, after one call to warm up."""
    times = []
    for _ in range(1 + repeats):
        began = perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        times.append(perf_counter() - began)
    return median(times[1:])


def eager_speed(spec: ModelSpec, device: str) -> float:
    """transformers' Llama, with a layer for each visit."""
    mixer = spec.mixers[0]
    config = transformers.LlamaConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.width,
        intermediate_size=spec.mlp.width,
        num_hidden_layers=spec.blocks * spec.loops,
        num_attention_heads=mixer.heads,
        num_key_value_heads=mixer.kv_heads,
        head_dim=mixer.head_dim,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.ones(1, 40).long()

    def generate(count: int) -> float:
        return seconds(lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count), device, 2)

    return EAGER_TOKENS / (generate(1 + EAGER_TOKENS) - generate(1))


def decoding(folder: Path, device: str) -> dict:
    memory = torch.ones(1 << 28, device=device)
    bandwidth = 10 * memory.nbytes / seconds(lambda: [memory.sum() for _ in range(10)], device)
    results = {}
    for speculate in (False, True):
        llm = LLM(folder, "bfloat16", speculate=speculate, device=device, prefix_cache=False, cache_bytes=4 << 30)
        prompts = [prompt_ids(llm, kind) for kind in PROMPTS]
        for seed in (1, 0):  # the first round captures the graphs
            results[speculate] = [llm.generate([prompt], **SAMPLED | {"seed": seed})[0] for prompt in prompts]
    plain = median(result.tokens_per_second for result in results[False])
    default = median(result.tokens_per_second for result in results[True])
    read = bytes_per_token(llm.spec, 16, median(map(len, prompts)) + NEW_TOKENS / 2, llm.spec.loops)
    return {
        "bandwidth": bandwidth,
        "plain_tokens_per_second": plain,
        "plain_share_of_bandwidth": plain * read / bandwidth,
        "passes_per_token": median(result.passes_per_token for result in results[True]),
        "same_tokens": results[False] == results[True],
        "speculation_against_plain": default / plain,
        "default_against_eager_transformers": default / eager_speed(llm.spec, device),
    }


def training(spec: ModelSpec, rows: int, context: int, peak_flops: float, device: str) -> dict:
    model = build(spec)
    compiled = device != "cpu"
    if compiled:
        compile_blocks(model)
    learner = Learner(model, Ranks(device=torch.device(device)), dtype=torch.bfloat16)
    objective = NextToken(own_method(spec), Unrolling(spec.loops, compiled=compiled))
    ids = torch.randint(spec.vocab_size, (rows, context + 1), device=device)
    batches = [(0, Batch(ids[:, :-1], ids[:, 1:], None, None))] * 8
    speed = len(batches) * rows * context / seconds(lambda: learner.step(objective, batches, 1e-4), device)
    return {"tokens_per_second": speed, "share_of_peak_flops": speed * plan.training_flops(spec, context) / peak_flops}


def tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-n", "8", "-k", "not ahead_of_time", "tests/gpu"]
    done = subprocess.run(command, stdout=sys.stderr, cwd=Path(__file__).parents[1], timeout=TEST_SECONDS)
    return done.returncode == 0


def targets(figures: dict) -> list[dict]:
    found = [(f"{part}.{name}", figures[part].get(name), target) for part, name, target in TARGETS]
    return [{"name": name, "measured": got, "target": want, "met": (got or 0) >= want} for name, got, want in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument(
        "--peak-tflops", type=float, default=989, help="the card's, in bfloat16; by default an H100 SXM's"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="check this script: tiny models on the CPU, and no tests"
    )
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA card")
    device = "cpu" if args.rehearse else "cuda"
    figures = {}
    began = perf_counter()

    def record(name: str, function: Callable[..., object], *arguments: object) -> None:
        """A part that fails costs the others nothing, and the file is whole after each."""
        try:
            figures[name] = function(*arguments)
        except Exception as error:
            traceback.print_exc()
            figures[name] = {"error": repr(error)}
        figures["seconds"] = round(perf_counter() - began)
        args.out.write_text(json.dumps(figures, indent=2))

    with TemporaryDirectory() as work, ThreadPoolExecutor() as pool:  # the models grow while the tests run
        folders = {name: SOURCES[name][0] for name in SHAPES}
        if not args.rehearse:
            growing = {name: pool.submit(in_own_process, grown, name, Path(work)) for name in folders}
            record("card", torch.cuda.get_device_name)
            record("tests_pass", tests_pass)
            folders = {name: each.result() for name, each in growing.items()}
        for name, folder in folders.items():
            record(name, in_own_process, decoding, folder, device)
    job = (preset("ouro"), 2, 32) if args.rehearse else (near_a_billion("ouro"), 4, 1024)
    record("training", in_own_process, training, *job, 1e12 * args.peak_tflops, device)
    record("targets", targets, figures)
    print(json.dumps(figures, indent=2))
