"""The memory of a training step: weights, gradients, optimiser state, and what the backward pass needs."""

from collections import Counter
from typing import Any

from looplm.plan.flops import training_reads
from looplm.plan.parameters import body, parameters
from looplm.spec import ModelSpec, StageSpec
from looplm.spec.axes.shape import inner_loops, visit_order
from looplm.spec.costs import FLOAT_BYTES, NORM_BYTES, Step


def logit_rows(vocab_size: int, on_gpu: bool) -> int:
    """Of one chunk of the loss: logits that stay in a CPU's cache, but rows enough to pay for reading the head."""
    return max(512, (1 << 27 if on_gpu else 1 << 21) // vocab_size)


def training_bytes(
    spec: ModelSpec,
    rows: int,
    context: int,
    loops: int | None = None,
    *,
    trainable: int | None = None,
    muon: bool = True,
    shards: int = 1,
    regather: bool = False,
    **how: Any,
) -> int:
    """The peak of one process, with `rows` sequences in a micro-batch. `how` is the fields of `Step`.

    `trainable` counts the parameters that learn, if not all do. `shards` is the ranks that share the weights.
    Unless they `regather`, each holds the looped blocks whole for the step.
    """
    step = Step(context, **how)
    inner = body(spec)
    total = parameters(spec).total
    head = spec.vocab_size * spec.width
    learning = total if trainable is None else trainable

    state = 3 * learning  # a gradient and two moments each
    if muon:  # which has only one
        state -= min(learning, inner.matrices + inner.idle)
    held = FLOAT_BYTES * (total + state)
    if step.number_bytes < FLOAT_BYTES:  # the matrices' narrow copies
        held += (inner.multiplied + inner.idle + head) * step.number_bytes
    held //= shards

    looped = (inner.multiplied + inner.idle) * spec.shape.core // spec.blocks * step.number_bytes
    if shards > 1 and not regather:
        held += looped
    if shards > 1 and spec.shape.order == "cycle" and learning == total:
        held += looped  # a looped block's gradient is whole too, from its last loop's backward pass to its first's

    tokens = rows * context * _reads(spec, loops or spec.loops, step)
    logits = min(tokens, logit_rows(spec.vocab_size, step.on_gpu)) * spec.vocab_size
    loss_numbers = 2 * logits + (head if learning == total else 0)
    return held + loss_numbers * (FLOAT_BYTES + step.number_bytes) + activation_bytes(spec, rows, context, loops, **how)


def activation_bytes(spec: ModelSpec, rows: int, context: int, loops: int | None = None, **how: Any) -> int:
    """What the forward pass keeps for the backward pass, at the most."""
    step = Step(context, **how)
    loops = loops or spec.loops
    state = FLOAT_BYTES * spec.width
    tracked = min(loops, step.backprop_loops or loops)
    reads = _reads(spec, loops, step)
    once = [_pass_bytes(spec, stage, step) for stage in spec.stages if not stage.looped]
    if spec.shape.coda:
        once[-1] *= reads
    passes = [_pass_bytes(spec, stage, step) for stage in spec.stages if stage.looped]
    if not step.recompute:
        looped = tracked * sum(passes)
    elif spec.shape.order == "sequence":
        looped = tracked * max(passes) + len(passes) * state
    else:
        looped = passes[0] + tracked * state * (1 + spec.halting.state_copies)
    # Each readout has its norm, the head's input and its gradient. The backward pass needs room to work, too.
    return rows * context * (sum(once) + looped + 5 * reads * state + 4 * state)


def _reads(spec: ModelSpec, loops: int, step: Step) -> int:
    every = training_reads(spec, loops) > 1 if step.reads_every_loop is None else step.reads_every_loop
    return min(loops, step.backprop_loops or loops) if every else 1


def _pass_bytes(spec: ModelSpec, stage: StageSpec, step: Step) -> int:
    """For one token and one pass through the stage."""
    copies = stage.carry.state_copies + stage.halting.state_copies
    copies += sum(entries * loop.tracked_loops * loop.carry.state_copies for loop, entries in inner_loops(stage.inner))
    total = copies * FLOAT_BYTES * spec.width
    tracked = visit_order(range(len(stage.blocks)), stage.inner, tracked_only=True)
    for block, visits in Counter(stage.blocks[index] for index in tracked).items():
        site = spec.site(stage, block)
        stream = spec.width * (NORM_BYTES * block.norm_count + 2 * step.number_bytes)
        mixer = block.mixer.activation_bytes(site, step) + block.mixer.cache().activation_bytes(site, step)
        mlp = block.mlp.activation_bytes(site, step)
        if block.branch_taps:
            stream += 2 * block.branch_taps * FLOAT_BYTES * spec.width
        if stage.pooling:
            gates = (1 + block.mixer.inputs) * bool(stage.carry.message_rank)
            stream += (2 * block.mixer.pools + 2 + 9 * gates) * FLOAT_BYTES * spec.width
        total += visits * (stream + mixer + mlp + stage.conditioning.activation_bytes(spec, step))
    return total
