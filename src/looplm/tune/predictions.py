"""A model's whole distribution at each token of a given text, and how far two such are apart."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from looplm.engine.sequence import Node
from looplm.evaluate.scorer import Scorer
from looplm.llm import LLM
from looplm.ops.backend import Array


def log_probabilities(
    llm: LLM,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    depths: Sequence[int],
    dtype: torch.dtype = torch.float32,
    exit_threshold: float | None = None,
) -> Tensor:
    """[depth, token, vocab], for the tokens of all `answers` in turn. `depths` go up."""
    texts = [(prompt + answer, len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    scored = [(tuple(ids), position) for ids, first in texts for position in range(first - 1, len(ids) - 1)]
    places = defaultdict(list)
    for place, key in enumerate(scored):
        places[key].append(place)
    runner, table = llm.engine.runner, torch.empty(len(depths), len(scored), llm.spec.vocab_size, dtype=dtype)
    compute = runner.logits

    def watched(nodes: list[Node], x: list[Array]) -> Array:
        logits = compute(nodes, x)
        for node, row in zip(nodes, torch.from_numpy(runner.backend.download(logits)), strict=True):
            # It stands for the deeper loops too, unless the token goes on and is read again.
            request = node.sequence.request
            reached = slice(bisect_left(depths, node.loop), bisect_right(depths, request.loops))
            for place in places[tuple(request.prompt), node.position]:
                table[reached, place] = row.log_softmax(0)
        return logits

    scorer, vars(runner)["logits"] = Scorer(llm, depths, exit_threshold=exit_threshold, seed=0), watched
    try:
        for depth in reversed(depths):  # where each needs a run of its own, that has the last word
            scorer.at(depth, texts)
    finally:
        del vars(runner)["logits"]
    return table


def divergences(exact: Tensor, other: Tensor) -> Tensor:
    """KL(exact || other) in nats, for each row of logits."""
    found = []
    for pair in zip(exact.split(16), other.split(16), strict=True):
        ours, theirs = (part.double().log_softmax(1) for part in pair)
        found.append((ours.exp() * (ours - theirs)).sum(1))
    return torch.cat(found)
