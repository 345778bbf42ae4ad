"""LoopCD (arXiv 2610.02185): a token's logits, moved away from those after its first loop.

The first loop's state goes through the coda and the head as one more row, beside the last loop's. So it costs no
further read of their weights, and is the same to the bit whatever was drafted from it.
"""

import numpy as np

from looplm.engine.node import Node
from looplm.engine.sequence import Contrast
from looplm.ops.backend import Array, Backend
from looplm.spec import ModelSpec
from looplm.util.errors import LooplmError


def check_contrast(spec: ModelSpec) -> None:
    if spec.shape.order != "cycle":
        raise LooplmError("contrast needs the logits after the first loop, and this model loops each block in turn")
    if spec.halting.reads_logits:
        raise LooplmError(f"contrast cannot go with halting '{spec.halting.kind}', which decides by the logits")


def contrast_rows(nodes: list[Node], logits: Array, backend: Backend) -> None:
    """In place. `logits` has a row for each node, and then the first loop's for each that asks for a contrast."""
    rows = backend.download(logits)
    first_loops = iter(rows[len(nodes) :])
    with np.errstate(all="ignore"):  # the sampler reports logits that are not finite
        for index, node in enumerate(nodes):
            if contrast := node.sequence.request.contrast:
                last = rows[index]
                logits[index] = backend.upload(last + _weight(contrast, last) * (last - next(first_loops)))


def _weight(contrast: Contrast, logits: np.ndarray) -> float:
    if not contrast.is_adaptive:
        return contrast.weight
    odds = np.exp(logits - logits.max())
    total = odds.sum(dtype=np.float64)
    odds[odds.argmax()] = 0
    lead = (1 - odds.max()) / total  # of the likeliest token's probability over the next one's
    return contrast.weight * float(1 - lead)
