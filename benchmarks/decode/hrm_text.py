"""HRM-Text-1B's shape, against llama.cpp's own `hrm_text`.

The weights are random, and no agreement between the real model's two loops has been reported. So by default every
draft is wrong. llama.cpp reads the prompt causally, which is half of our attention there.
"""

from pathlib import Path

from benchmarks.decode.scripted_drafts import RELEASED_CONFIGS, argument_parser, compare
from benchmarks.peers.random_gguf import hrm_text_gguf
from looplm.checkpoint.translation import read_spec


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--agreement", type=float, nargs="+", default=[0.0], help="of the first loop with the last")
    parser.add_argument("--config", type=Path, default=RELEASED_CONFIGS / "HRM-Text-1B", help="another model's folder")
    args = parser.parse_args()
    spec = read_spec(args.config)
    cases = [(spec.loops, agreement) for agreement in args.agreement]
    compare(spec, cases, lambda _, kind: hrm_text_gguf(spec, kind, args.work), args)
