"""What a block drafter is trained to do: to give each token of a block the distribution that the model gave it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from looplm.model.block_drafter import BlockDrafter
from looplm.model.block_pass import eager_rows, run_blocks
from looplm.train import Score
from looplm.tune.blocks.recording import TEMPERATURE, Recording

_CROSS_ENTROPY = 0.3  # its share of the loss. It learns quickly, but acceptance depends on the other share
_FADE = 2.5  # rows over which a row's weight falls by e: a late draft counts only if all before it are accepted
_PADDED_TO = 32  # positions, since each new shape costs PyTorch's products a new plan


class Blocks(NamedTuple):
    """A batch. The last four have a place for each draft, [text, block, draft, ...]."""

    tapped: Tensor  # [text, position, taps * width]
    positions: Tensor  # [text, block], of the anchors
    previous: Tensor  # the token before the one to draft: the anchor, and then what the model wrote
    counted: Tensor  # False past the end of the text
    likeliest: Tensor
    chances: Tensor

    def to(self, device: torch.device) -> Blocks:
        return Blocks(*(tensor.to(device) for tensor in self))


def blocks_at(recordings: Sequence[Recording], anchors: Sequence[Tensor], drafts: int) -> Blocks:
    """`anchors` has as many for each text, counted from the start of its answer."""
    texts = []
    for recording, own in zip(recordings, anchors, strict=True):
        before = own[:, None] + torch.arange(drafts)
        counted = before < recording.anchors
        before = before.clamp(max=recording.anchors - 1)
        previous = recording.tokens[recording.answer_start + before]
        predicted = recording.likeliest[before + 1].long(), recording.chances[before + 1]
        texts.append((recording.answer_start + own, previous, counted, *predicted))
    tapped = pad_sequence([recording.tapped for recording in recordings], batch_first=True)
    tapped = F.pad(tapped, (0, 0, 0, -tapped.shape[1] % _PADDED_TO))
    return Blocks(tapped, *(torch.stack(column) for column in zip(*texts, strict=True)))


@dataclass(frozen=True)
class Drafting:
    """The objective. The drafter borrows the model's embedding and head, which stay as they are."""

    embedding: Tensor
    head: Tensor

    def predict(self, drafter: BlockDrafter, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each draft's logits over the temperature, and its confidence, if those before it are what the model wrote."""
        rows = eager_rows(blocks.positions)
        hidden = run_blocks(drafter, self.embedding, blocks.tapped, blocks.previous[..., 0], blocks.positions)
        markov = drafter.markov(blocks.previous, rows)
        # Both heads are linear, and their inputs are far smaller than their outputs.
        logits = rows.ops.linear(hidden / TEMPERATURE, self.head) + drafter.markov_logits(markov / TEMPERATURE, rows)
        confidence = drafter.confidence(hidden.detach(), markov.detach(), rows)
        return logits, confidence.squeeze(-1).float()

    def __call__(self, drafter: BlockDrafter, blocks: Blocks) -> Score:
        logits, confidence = self.predict(drafter, blocks)
        log_chances = logits.log_softmax(-1).gather(-1, blocks.likeliest).float()
        cross_entropy = -(blocks.chances * log_chances).sum(-1)
        overlap = torch.minimum(log_chances.exp(), blocks.chances).sum(-1)  # about the chance of acceptance
        loss = _CROSS_ENTROPY * cross_entropy + (1 - _CROSS_ENTROPY) * 2 * (1 - overlap)
        misjudged = F.binary_cross_entropy(
            confidence.clamp(1e-3, 1 - 1e-3), overlap.detach().clamp(max=1), reduction="none"
        )
        weights = blocks.counted * torch.exp(-torch.arange(logits.shape[2], device=logits.device) / _FADE)
        metrics = {"loss": (loss * weights).sum(), "overlap": (overlap * weights).sum()}
        return Score(((loss + misjudged) * weights).sum(), weights.sum(), metrics)
