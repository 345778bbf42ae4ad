"""`train_drafter`: the steps in order."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from looplm.checkpoint.drafters import write_block_drafter
from looplm.checkpoint.opening import open_source
from looplm.data import Sources
from looplm.engine import check_drafter
from looplm.llm import LLM
from looplm.llm.llm import checked_threads
from looplm.model.block_drafter import BlockDrafter, BlockDrafterSpec
from looplm.model.head import head_matrix
from looplm.train import Learner
from looplm.train.allocator import keeping_freed_memory
from looplm.train.fitting import compute_dtype
from looplm.train.learner import Diverged
from looplm.train.progress import Display
from looplm.train.ranks import Ranks
from looplm.train.schedule import rate_share
from looplm.train.settings import RunSettings
from looplm.tune.blocks.design import at_usual_scale, drafter_for, new_drafter
from looplm.tune.blocks.objective import Blocks, Drafting, blocks_at
from looplm.tune.blocks.recording import LIKELIEST, LONGEST_ANSWER, TEMPERATURE, Recording, record, record_many
from looplm.tune.blocks.rounds import measure_rounds
from looplm.tune.texts import Texts, texts_for
from looplm.util.atomic import require_unused
from looplm.util.errors import LooplmError, check_count
from looplm.util.machine import require_memory

TOKENS = 250_000
STEPS = 1000
_HELD_OUT_TEXTS = 32
_TEXTS_A_STEP = 8
_ANCHORS_A_TEXT = 32
_LOGITS_AT_ONCE = 1 << 24
_RATE = 0.008  # at a width of 256
_WARMUP = 0.03
_DECAY = 0.7
_WEIGHT_DECAY = 0.1


@dataclass(frozen=True)
class TrainedDrafter:
    model: str
    folder: str
    parameters: int
    tokens: int  # of the texts that it was trained on
    steps: int
    temperature: float
    rounds: int  # on prompts that it was not trained on, as are the next two
    tokens_per_round: float  # the accepted drafts, and the anchor
    survival: list[float]  # the share of rounds in which the first draft is accepted, the first two, and so on


def train_drafter(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    data: Sources | None = None,
    *,
    tokens: int = TOKENS,
    steps: int = STEPS,
    dtype: torch.dtype | str | None = None,
    quantize: str | None = None,
    device: str | torch.device = "auto",
    threads: int | None = None,
    quiet: bool = False,
) -> TrainedDrafter:
    """Train a block drafter on about `tokens` of the model's own text, and write it to the new folder `out`.

    `data` gives the prompts for that text. The options from `dtype` to `threads` are those of `LLM`.
    """
    check_count("tokens", tokens, 256, 10**9)
    check_count("steps", steps, 1, 10**9)
    folder = Path(os.path.expanduser(out))
    require_unused(folder, folder=True)
    source = open_source(model)
    embedding = source.read("embedding")
    head = embedding if source.spec.tied_head and not source.spec.unit_head else head_matrix(source.spec, source.read)
    spec = drafter_for(source.spec, embedding)
    check_drafter(BlockDrafter(spec), source.spec)
    texts = texts_for(source, data, tokens, min(LONGEST_ANSWER, source.spec.context // 2))

    display = Display(quiet)
    loading: dict[str, Any] = {"dtype": dtype, "quantize": quantize, "device": device, "threads": threads}
    with display.bar:
        with LLM(model, speculate=False, prefix_cache=False, **loading) as llm:
            ranks = Ranks(device=llm.engine.backend.device)
            _require_room(spec, tokens, ranks)
            llm.engine.expose(list(spec.taps))
            held_out, recordings = _write_texts(llm, texts, tokens, display)
        precision = compute_dtype(RunSettings(), ranks)
        drafting = Drafting(embedding.to(ranks.device, torch.float32), head.to(ranks.device, precision))
        drafter = new_drafter(spec, embedding)
        with _torch_threads(threads), keeping_freed_memory(), at_usual_scale(drafter, drafting) as scaled:
            fit(Learner(drafter, ranks, dtype=precision), scaled, recordings, steps, display)
    write_block_drafter(drafter, folder)
    return TrainedDrafter(
        str(model),
        str(folder),
        sum(parameter.numel() for parameter in drafter.parameters()),
        sum(len(recording.tokens) for recording in recordings),
        steps,
        TEMPERATURE,
        *measure_rounds(drafter, drafting, held_out),
    )


@contextmanager
def _torch_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(checked_threads(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _require_room(spec: BlockDrafterSpec, tokens: int, ranks: Ranks) -> None:
    """Now, and not after hours of writing."""
    size = tokens * (2 * len(spec.taps) * spec.width + 8 * LIKELIEST)
    if ranks.device.type == "cpu":  # values, gradients, moments and working copies
        size += 16 * sum(parameter.numel() for parameter in BlockDrafter(spec).parameters())
    require_memory(size, f"training a drafter on {tokens:,} tokens", "; give fewer tokens")


def _write_texts(llm: LLM, texts: Texts, tokens: int, display: Display) -> tuple[list[Recording], list[Recording]]:
    """Those to measure on, and those to train on."""
    display.note(f"The model writes {tokens:,} tokens, on {llm.running_on}.")
    count = min(_HELD_OUT_TEXTS, max(len(texts.prompts), tokens // LONGEST_ANSWER))
    held_out = record(llm, list(islice(cycle(texts.prompts), count)), seed=0)
    recordings: list[Recording] = []
    written = 0
    began = time.monotonic()
    for batch in record_many(llm, texts.openings, tokens):
        recordings += batch
        written += sum(len(recording.tokens) for recording in batch)
        seconds = (time.monotonic() - began) / max(1, written)
        display.show_count("token", min(written, tokens), tokens, f"{1 / seconds:,.0f} tokens/s", seconds)
    if not held_out or not recordings:
        raise LooplmError("the model ends each text at once, so there is nothing to draft; give prompts as data")
    return held_out, recordings


def fit(learner: Learner, drafting: Drafting, recordings: Sequence[Recording], steps: int, display: Display) -> None:
    assert isinstance(learner.model, BlockDrafter)
    spec = learner.model.spec
    rate = _RATE * (256 / spec.width) ** 0.5
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([recording.anchors for recording in recordings], dtype=torch.float32)
    at_once = max(1, _LOGITS_AT_ONCE // (_ANCHORS_A_TEXT * spec.drafts * spec.vocab_size))
    for step in range(steps):
        began = time.monotonic()
        chosen = torch.multinomial(lengths, _TEXTS_A_STEP, replacement=True, generator=generator)
        groups = [[recordings[index] for index in group.tolist()] for group in chosen.split(at_once)]
        batches = [_random_blocks(group, spec.drafts, generator).to(learner.ranks.device) for group in groups]
        try:
            metrics = learner.step(drafting, batches, rate * rate_share(step, steps, _WARMUP, _DECAY), _WEIGHT_DECAY)
        except Diverged:
            raise LooplmError(f"the drafter's loss is not finite at step {step + 1}, so nothing was written") from None
        seconds = time.monotonic() - began
        speed = _TEXTS_A_STEP * _ANCHORS_A_TEXT * spec.drafts / seconds
        display.show(metrics | {"step": step + 1, "seconds": seconds, "tokens_per_second": speed}, steps)


def _random_blocks(recordings: Sequence[Recording], drafts: int, generator: torch.Generator) -> Blocks:
    """The anchors are spread evenly, so that few blocks overlap."""
    anchors = []
    for recording in recordings:
        shares = (torch.arange(_ANCHORS_A_TEXT) + torch.rand(_ANCHORS_A_TEXT, generator=generator)) / _ANCHORS_A_TEXT
        anchors.append((shares * recording.anchors).long().clamp(max=recording.anchors - 1))
    return blocks_at(recordings, anchors, drafts)
