"""A model's whole distribution at each token of a given text, and how far two such are apart."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from looplm.engine.sequence import Node
from looplm.llm import LLM
from looplm.ops.backend import Array


def log_probabilities(
    llm: LLM,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Tensor:
    """[token, vocab], for the tokens of all `answers` in turn."""
    transcripts, places = [], dict[tuple[object, int], int]()
    for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        scoring = {"max_tokens": 0, "prompt_logprobs": 0, "score_from": len(prompt), "seed": seed}
        transcripts.append(transcript := llm.prepare(prompt + answer, **scoring, **options))
        for index in range(len(answer)):
            places[transcript.sequence, len(prompt) - 1 + index] = len(places)
    runner, table = llm.engine.runner, torch.empty(len(places), llm.spec.vocab_size, dtype=dtype)
    compute = runner.logits

    def watched(nodes: list[Node], x: list[Array]) -> Array:
        logits = compute(nodes, x)
        for node, row in zip(nodes, torch.from_numpy(runner.backend.download(logits)), strict=True):
            if (place := places.get((node.sequence, node.position))) is not None:
                table[place] = row.log_softmax(0)  # an exit rule may read a token at several loops; the last stands
        return logits

    vars(runner)["logits"] = watched
    try:
        llm.complete(transcripts)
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
