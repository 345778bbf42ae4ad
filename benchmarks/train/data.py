"""Tokenising a JSON Lines file of questions and answers, beside `datasets` with a transformers chat template."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter, process_time
from typing import NamedTuple

# Each side's process loads only its own libraries, since its peak memory is measured.
lazy import datasets
lazy from transformers import PreTrainedTokenizerFast

from benchmarks.turns import in_own_process, peak_memory, processor, table, with_spread
lazy from looplm.checkpoint.opening import open_source
lazy from looplm.data import longest_example, open_data


class Turn(NamedTuple):
    seconds: float
    cpu_seconds: float  # of all threads
    memory: float


def timed(job: Callable[[], object]) -> Turn:
    start = perf_counter()
    cpu_start = process_time()
    job()
    return Turn(perf_counter() - start, process_time() - cpu_start, peak_memory())


def looplm_turn(model: str, path: Path, cache: str) -> Turn:
    os.environ["LOOPLM_CACHE"] = cache
    companions = open_source(model).companions
    prepare = partial(open_data, path, companions)  # which imports it, off the clock
    return timed(lambda: prepare(longest_example(path, companions)))


def peer_turn(model: str, path: Path, cache: str) -> Turn:
    """It only tokenises, in batches: it finds no loss mask, and packs nothing."""

    def tokenise(batch: dict) -> dict:
        pairs = zip(batch["question"], batch["answer"], strict=True)
        chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
        return {"input_ids": tokenizer.apply_chat_template(chats)["input_ids"]}

    def prepare() -> None:
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        rows.map(tokenise, batched=True, remove_columns=rows.column_names)

    datasets.disable_progress_bars()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    return timed(prepare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="whose tokenizer to use")
    parser.add_argument("file", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10], help="of the file, for each size of corpus")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for copies in args.copies:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.jsonl")
            size = path.write_bytes(args.file.read_bytes() * copies) / 1e6
            rounds = [
                [in_own_process(turn, args.model, path, f"{folder}/{index}") for turn in (looplm_turn, peer_turn)]
                for index in range(args.rounds)
            ]
            again = in_own_process(looplm_turn, args.model, path, f"{folder}/0").seconds
        speed = with_spread((size / ours.seconds for ours, _ in rounds), " MB/s")
        memory = " / ".join(f"{turn.memory / 1e6:.0f} MB" for turn in rounds[0])
        gain = with_spread(peer.seconds / ours.seconds for ours, peer in rounds)
        cpu_gain = with_spread(peer.cpu_seconds / ours.cpu_seconds for ours, peer in rounds)
        rows.append([f"{size:.0f} MB", speed, gain, cpu_gain, memory, f"{again:.2f} s"])
    print(f"{processor()}, {args.rounds} rounds.\n")
    print(table(["Corpus", "looplm", "Speed-up", "In CPU time", "Peak memory, looplm / peer", "From the cache"], rows))
