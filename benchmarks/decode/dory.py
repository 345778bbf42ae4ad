"""Dory1.0-4B's shape at 2 and 4 loops, against llama.cpp on the unrolled Llama of the same sizes.

The weights are random, so the drafts' outcome is scripted: the first loop agrees with the last on 94% of tokens, as is
reported of the real weights. The Llama has no output gates, and so a ninth fewer weights in a block.
"""

from benchmarks.decode.scripted_drafts import RELEASED_CONFIGS, argument_parser, compare
from looplm import ModelSpec
from looplm.checkpoint.translation import read_spec

AGREEMENT = 0.94


def unrolled_llama(spec: ModelSpec, loops: int) -> ModelSpec:
    attention = {name: getattr(spec.mixers[0], name) for name in ("kind", "heads", "kv_heads", "head_dim")}
    return ModelSpec(
        vocab_size=spec.vocab_size,
        width=spec.width,
        context=spec.context,
        shape={"core": spec.replace(loops=loops).visits},
        mixers=[attention],
        mlp={"kind": "swiglu", "width": spec.mlp.width},
    )


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--loops", type=int, nargs="+", default=[2, 4])
    args = parser.parse_args()
    spec = read_spec(RELEASED_CONFIGS / "Dory1.0-4B")
    compare(spec, [(loops, AGREEMENT) for loops in args.loops], lambda loops, _: unrolled_llama(spec, loops), args)
