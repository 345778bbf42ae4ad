"""How many of a drafter's guesses the engine would accept.

It samples a draft with the noise of the model's own sample at that position, and accepts it if the two are equal. So
a text that the model has written already tells the outcome of a round at any anchor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from looplm.model.block_drafter import BlockDrafter
from looplm.ops.reference import gumbel
from looplm.tune.blocks.objective import Drafting, blocks_at
from looplm.tune.blocks.recording import Recording

_ANCHORS_AT_ONCE = 64


class Rounds(NamedTuple):
    rounds: int
    tokens_per_round: float  # the accepted drafts, and the anchor
    survival: list[float]  # the share of rounds in which the first draft is accepted, the first two, and so on


def measure_rounds(drafter: BlockDrafter, drafting: Drafting, recordings: Sequence[Recording]) -> Rounds:
    """Each round starts at the token that ended the one before."""
    outcomes = []
    for recording in recordings:
        accepted = accepted_drafts(drafter, drafting, recording)
        anchor = 0
        while anchor < recording.anchors:
            outcomes.append(accepted[anchor])
            anchor += accepted[anchor] + 1
    survival = [sum(each > draft for each in outcomes) / len(outcomes) for draft in range(drafter.spec.drafts)]
    return Rounds(len(outcomes), 1 + sum(survival), survival)


@torch.no_grad()
def accepted_drafts(drafter: BlockDrafter, drafting: Drafting, recording: Recording) -> list[int]:
    """For a round at each token of the answer."""
    spec = drafter.spec
    noise = torch.stack([gumbel(key, spec.vocab_size) for key in recording.keys])
    answer = recording.tokens[recording.answer_start :]
    accepted = []
    for anchors in torch.arange(recording.anchors).split(_ANCHORS_AT_ONCE):
        blocks = blocks_at([recording], [anchors], spec.drafts)
        logits, _ = drafting.predict(drafter, blocks.to(drafting.head.device))
        drafted = (anchors[:, None] + 1 + torch.arange(spec.drafts)).clamp(max=recording.anchors)
        drafts = (logits[0].float().cpu() + noise[drafted]).argmax(-1)
        is_right = (drafts == answer[drafted]) & blocks.counted[0]
        accepted += is_right.cumprod(1).sum(1).tolist()
    return accepted
