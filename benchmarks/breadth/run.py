"""Every feature but generation's headline, at two sizes, through each interface, beside a peer or a limit.

    python -m benchmarks breadth --text NOVEL.txt [--only PART...]

The text is 2 MB of prose. The models are random, since no time here depends on their values.
"""

import argparse
import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from benchmarks.breadth.bench import Bench, Row
from benchmarks.breadth.parts import PARTS
from benchmarks.turns import processor, table


def shown(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds >= 0.1 else f"{seconds:.3f}"


def cells(row: Row) -> list[str]:
    """The peer is set against the first interface that the row has."""
    ours = row.python or row.cli or row.http
    ratios = " / ".join(f"{peer / own:.2f}" for own, peer in zip(ours, row.peer, strict=True))
    times = [" / ".join(map(shown, each)) for each in (row.python, row.cli, row.http)]
    return [row.feature, row.sizes, *times, row.peer_name, ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--python-only", action="store_true", help="start no commands and no servers")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{processor()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}. Times are in seconds.\n")
    header = ["Feature", "Small / large", "Python", "CLI", "HTTP", "Peer or limit", "Its time over ours"]
    print(table(header, []), end="")
    with TemporaryDirectory() as work:
        os.environ["LOOPLM_CACHE"] = str(Path(work, "cache"))
        bench = Bench(Path(work), args.text.read_text(encoding="utf-8-sig"), args.python_only)
        for part in args.only:
            for row in PARTS[part](bench):
                print("| " + " | ".join(cells(row)) + " |", flush=True)
