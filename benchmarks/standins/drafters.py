"""Drafters of random weights for the grown models, as large as real ones, and the real ones' acceptance."""

import math
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.standins.random_models import random_model, with_random_weights
from looplm.checkpoint.drafters import write_block_drafter
from looplm.checkpoint.opening import open_source
from looplm.model.block_drafter import BlockDrafter, BlockDrafterSpec
from looplm.spec.axes import Rope

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sizes that give the 847,946,241 parameters of Nanbeige/Nanbeige4.2-3B-DSpark.
DSPARK = BlockDrafterSpec(
    vocab_size=166_144,
    width=3072,
    target_visits=44,
    taps=(1, 10, 21, 32, 40),
    layers=5,
    heads=48,
    kv_heads=8,
    head_dim=128,
    mlp_width=10_752,
    norm_eps=1e-5,
    rope=Rope(theta=7e7),
    context=262_144,
    block_size=7,
    mask_token=166_143,
    markov_rank=256,
    has_confidence=True,
)


class Acceptance(NamedTuple):
    """The share of sampled tokens that are among a drafter's best one, two and three guesses."""

    chat: tuple[float, ...]
    maths: tuple[float, ...]


# SmolLM2-135M's for SmolLM2-1.7B. In maths only the first is known, and the others mend as many misses as in chat.
SMALL_MODEL_ACCEPTANCE = Acceptance(chat=(0.62, 0.80, 0.88), maths=(0.79, 0.89, 0.93))
# These give the published 2.4 and 2.7 tokens a round. Nothing is published of its runners-up, so they are never right.
DSPARK_ACCEPTANCE = Acceptance(chat=(0.59,), maths=(0.64,))


def tokens_per_round(rate: float, drafts: int) -> float:
    """With the anchor, where each draft of a chain is right at this rate if those before it are."""
    return sum(rate**count for count in range(drafts + 1))


def small_model_for(target: Path) -> Path:
    """Made on first use, beside the grown model, whose tokenizer it gets."""
    out = target.with_name(f"{target.name}-small-model")
    if not (out / "config.json").exists():
        model = random_model(open_source(SMOLLM).spec)
        model.assign(lambda name: model.get_parameter(name).clone())  # tensors that overlap cannot be saved
        model.companions = open_source(target).companions
        model.save(out)
    return out


@torch.no_grad()
def dspark_for(target: Path) -> Path:
    """Its confidence is the mean rate for chat, and so says nothing of any one guess."""
    out = target.with_name(f"{target.name}-dspark")
    if not out.exists():
        drafter = with_random_weights(BlockDrafter(DSPARK))
        (rate,) = DSPARK_ACCEPTANCE.chat
        drafter.confidence_head.weight.zero_()
        drafter.confidence_head.bias.fill_(math.log(rate / (1 - rate)))
        write_block_drafter(drafter, out)
    return out
