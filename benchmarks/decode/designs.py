"""What each design costs to decode: int8, about 1B random parameters, one sequence, no speculation."""

import argparse
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import mean, median
from time import perf_counter

import torch

from benchmarks.decode.traffic import bandwidth, bytes_per_token
from benchmarks.standins.random_models import decoding_after, near_a_billion, parameters, random_model
from benchmarks.turns import in_own_process, processor, table, with_spread
from looplm import LLM, TEXT_PRESETS, Model, ModelSpec
from looplm.llm.results import Stream
from looplm.util.files import cache_root
from looplm.util.machine import usable_cores
lazy from benchmarks.peers.llama_cpp_peer import LlamaCpp  # its threads stay out of our turns

ROUNDS = 11
TURN_TOKENS = 4
SHORT_CONTEXT = 256
LOOPIE_6B = ModelSpec(
    vocab_size=151_936,
    width=1536,
    context=8192,
    shape={"core": 18, "order": "sequence"},
    mixers=[{"kind": "attention", "heads": 48, "kv_heads": 24, "head_dim": 128, "qk_norm": "head"}],
    mlp={"kind": "experts", "width": 576, "count": 128, "top_k": 8},
    loops=2,
)
type Row = tuple[str, str]


def in_int8(model: Model | ModelSpec, **settings) -> LLM:
    model = random_model(model) if isinstance(model, ModelSpec) else model
    return LLM(model, device="cpu", quantize="int8", speculate=False, prefix_cache=False, **settings)


def started(llm: LLM, context: int, **options) -> Stream:
    return decoding_after(llm, context, (1 + ROUNDS) * TURN_TOKENS + 1, **options)


def turn(stream: Stream) -> float:
    """Seconds per token."""
    began = perf_counter()
    assert len(list(islice(stream, TURN_TOKENS))) == TURN_TOKENS
    return (perf_counter() - began) / TURN_TOKENS


def against_first(*streams: Stream) -> list[list[float]]:
    """Each later stream's time over the first's, round by round, after one round to warm up."""
    rounds = [[turn(stream) for stream in streams] for _ in range(1 + ROUNDS)][1:]
    return [[times[index] / times[0] for times in rounds] for index in range(1, len(streams))]


def plt(_work: Path) -> Iterator[Row]:
    spec = near_a_billion("plt")
    unlooped = spec.replace(loops=1, carry="none", kv="per-loop")
    llms = [in_int8(each) for each in (unlooped, spec, spec.replace(loops=3))]
    streams = [started(llm, 4096) for llm in llms]
    for llm, ratios in zip(llms[1:], against_first(*streams), strict=True):
        what = f"PLT with {llm.spec.loops} loops at 4,096 tokens, against the unlooped model"
        yield f"{what}: latency", with_spread(ratios)
        cache_ratio = llm.engine.statistics().cache_bytes / llms[0].engine.statistics().cache_bytes
        yield f"{what}: cache", f"{cache_ratio:.3f}x"


def exits(_work: Path) -> Iterator[Row]:
    model = random_model(near_a_billion("ouro"))
    with torch.no_grad():  # each loop takes half of the probability left, so a threshold of 0.7 exits at loop 2
        model.stages[0].halting.weight.zero_()
    full = started(in_int8(model), SHORT_CONTEXT)
    early = started(in_int8(model), SHORT_CONTEXT, exit_threshold=0.7)
    gateless = started(in_int8(model, halting="fixed"), SHORT_CONTEXT)
    early_time, gateless_time = against_first(full, early, gateless)
    assert set(early.result.loops[1:]) == {2}
    yield "Exit at loop 2 of 4, against full depth: speed", with_spread(1 / ratio for ratio in early_time)
    yield "A gate at threshold 1.0, against no gate: time", with_spread(1 / ratio for ratio in gateless_time)


def hybrid(_work: Path) -> Iterator[Row]:
    spec = near_a_billion("lt2-hybrid")
    streams = [started(in_int8(each), 16_384) for each in (spec, spec.replace(mixers=spec.mixers[-1:]))]
    yield "`lt2-hybrid` at 16,384 tokens, against looped full attention: speed", with_spread(*against_first(*streams))


def _loopie_turn(work: Path | None) -> float:
    """Seconds per token for 128 tokens; with `work`, the peer's."""
    prompt = torch.randint(LOOPIE_6B.vocab_size, (32,), generator=torch.Generator().manual_seed(0)).tolist()
    if work:
        return LlamaCpp(LOOPIE_6B, "Q8_0", usable_cores(), work).run(prompt, 128).decode_seconds / 127
    return 1 / in_int8(LOOPIE_6B).generate([prompt], max_tokens=128, temperature=1, seed=0)[0].tokens_per_second


def loopie(work: Path) -> Iterator[Row]:
    ratios = [in_own_process(_loopie_turn, work) / in_own_process(_loopie_turn, None) for _ in range(3)]
    yield "Loopie-6B shape, against llama.cpp on the layers unrolled: speed", with_spread(ratios)


def _preset(name: str) -> list[str]:
    spec = near_a_billion(name)
    stream = started(in_int8(spec), SHORT_CONTEXT)
    turn(stream)
    seconds = median(turn(stream) for _ in range(5))
    loops = mean(stream.result.loops[-5 * TURN_TOKENS :])
    predicted = bytes_per_token(spec, 8, SHORT_CONTEXT, loops) / bandwidth(usable_cores())
    return [
        f"`{name}`",
        f"{parameters(spec) / 1e9:.2f}",
        f"{loops:.2g}",
        f"{1e3 * seconds:.0f}",
        f"{seconds / predicted:.2f}x",
    ]


COMPARISONS = {function.__name__: function for function in (plt, exits, hybrid, loopie)}


def _compare(name: str, work: Path) -> list[Row]:
    return list(COMPARISONS[name](work))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*COMPARISONS, "presets"]
    parser.add_argument("parts", nargs="*", default=everything, help=f"some of {', '.join(everything)}")
    parser.add_argument("--work", type=Path, default=cache_root() / "benchmarks", help="for the peer's model")
    args = parser.parse_args()
    print(f"{processor()}, {usable_cores()} threads.\n")
    rows = [row for name in COMPARISONS if name in args.parts for row in in_own_process(_compare, name, args.work)]
    print(table(["Work", "Ratio (range)"], rows), flush=True)
    if "presets" in args.parts:
        header = ["Preset", "Parameters, billions", "Mean loops", "ms per token", "Against its bytes over bandwidth"]
        print(table(header, [in_own_process(_preset, name) for name in TEXT_PRESETS]))
