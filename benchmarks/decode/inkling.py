"""Inkling-2-Mini's shape with fewer stored experts, against llama.cpp's own code for it.

The weights are random. Nobody has published how often its early loops agree with its last, so every draft is scripted
to miss: speculation is on, as by default, and can only cost time.
"""

from pathlib import Path

from benchmarks.decode.scripted_drafts import RELEASED_CONFIGS, argument_parser, compare
from benchmarks.peers.random_gguf import inkling_file
from looplm.checkpoint.translation import read_spec

RELEASED = RELEASED_CONFIGS / "Inkling-2-Mini"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--experts", type=int, default=32, help="stored in each layer; the release has 128")
    parser.add_argument("--config", type=Path, default=RELEASED, help="the folder of another Inkling's config.json")
    args = parser.parse_args()
    spec = read_spec(args.config)
    spec = spec.replace(mlp=spec.mlp.replace(count=args.experts))
    print(f"{args.experts} stored experts.")
    compare(spec, [(spec.loops, 0.0)], lambda _, kind: inkling_file(spec, kind, args.work), args)
