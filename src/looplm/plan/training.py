"""The memory of a training step: weights, gradients, optimiser state, and what the backward pass needs."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from looplm.plan.flops import DELTA_CHUNK, training_reads
from looplm.plan.parameters import body, parameters
from looplm.spec import ModelSpec, StageSpec, axes

_FLOAT = 4  # the weights, the residual stream and the insides of norms are float32 at any precision
_NORM = 2 * _FLOAT  # for each channel: a norm keeps its input, and its result before the gain
SHORT_CONTEXT = 512  # up to which compiled attention on a CPU keeps its weights, and does not recompute them
# Copies of the state that a loop keeps between its blocks' visits.
_CARRY_COPIES = {"norm": 2, "gated": 1, "adapter": 2, "decay": 1}
_HALTING_COPIES = {"gate": 1, "ponder": 1, "act": 4, "expert-choice": 3, "token-choice": 1}


@dataclass(frozen=True)
class Step:
    """How a step is run."""

    number_bytes: int = 4  # of matrix products
    recompute: bool = False  # keep only the input of each loop, or in sequence order of each block
    backprop_loops: int | None = None
    reads_every_loop: bool | None = None  # whether the objective does; by default the design's own objective
    packed: bool = False  # whether documents share a row, which takes an attention mask
    compiled: bool = False
    on_gpu: bool = False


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
    step, inner, total, head = Step(**how), body(spec), parameters(spec).total, spec.vocab_size * spec.width
    learning = total if trainable is None else trainable
    # A gradient and two moments each, but Muon has only one.
    state = 3 * learning - muon * min(learning, inner.matrices + inner.idle)
    copies = (inner.multiplied + inner.idle + head) * step.number_bytes * (step.number_bytes < _FLOAT)
    tokens = rows * context * _reads(spec, loops or spec.loops, step)
    logits = min(tokens, logit_rows(spec.vocab_size, step.on_gpu)) * spec.vocab_size
    loss = logits * 2 * (_FLOAT + step.number_bytes) + head * (_FLOAT + step.number_bytes) * (learning == total)
    # A looped block's gradient is whole too, from its last loop's backward pass to its first's.
    looped = (inner.multiplied + inner.idle) * spec.shape.core // spec.blocks * step.number_bytes * (shards > 1)
    whole = looped * ((not regather) + (spec.shape.order == "cycle" and learning == total))
    held = (_FLOAT * (total + state) + copies) // shards + whole
    return held + loss + activation_bytes(spec, rows, context, loops, **how)


def activation_bytes(spec: ModelSpec, rows: int, context: int, loops: int | None = None, **how: Any) -> int:
    """What the forward pass keeps for the backward pass, at the most."""
    step, loops, state = Step(**how), loops or spec.loops, _FLOAT * spec.width
    tracked, reads = min(loops, step.backprop_loops or loops), _reads(spec, loops, step)
    stages = spec.stages
    once = [_visit_bytes(spec, stage, context, step) for stage in stages if not stage.looped]
    if spec.shape.coda:
        once[-1] *= reads
    halting = state * _HALTING_COPIES.get(spec.halting.kind, 0)
    between = halting + state * _CARRY_COPIES.get(spec.carry.kind, 0)
    passes = [_visit_bytes(spec, stage, context, step) + between for stage in stages if stage.looped]
    if not step.recompute:
        looped = tracked * sum(passes)
    elif spec.shape.order == "sequence":
        looped = tracked * max(passes) + len(passes) * state
    else:
        looped = passes[0] + tracked * (state + halting)
    # Each readout has its norm, the head's input and its gradient. The backward pass needs room to work, too.
    return rows * context * (sum(once) + looped + 5 * reads * state + 4 * state)


def _reads(spec: ModelSpec, loops: int, step: Step) -> int:
    every = training_reads(spec, loops) > 1 if step.reads_every_loop is None else step.reads_every_loop
    return min(loops, step.backprop_loops or loops) if every else 1


def _visit_bytes(spec: ModelSpec, stage: StageSpec, context: int, step: Step) -> int:
    """For one token and one pass through the stage."""
    width, mlp, number, knowing = spec.width, spec.mlp, step.number_bytes, stage.conditioning
    block = width * (_NORM * (4 if "around" in spec.norms else 2) + 2 * number)
    if isinstance(mlp, axes.Experts):
        block += mlp.top_k * (4 * mlp.width * number + width * (2 * number + _FLOAT)) + 3 * mlp.count * _FLOAT
    else:
        block += mlp.width * number * (4 if mlp.kind == "swiglu" else 2)
    if isinstance(knowing, axes.Lora):
        block += 4 * spec.loops * knowing.rank * number
    block += 2 * width * (_FLOAT + number) * (knowing.kind == "modulation")
    mixers = Counter(stage.mixers).items()
    return sum(count * (block + _mixer_bytes(stage, mixer, context, step)) for mixer, count in mixers)


def _mixer_bytes(stage: StageSpec, mixer: axes.Mixer, context: int, step: Step) -> int:
    inner, number = mixer.heads * mixer.head_dim, step.number_bytes
    if isinstance(mixer, axes.DeltaNet):
        chunk = min(context, DELTA_CHUNK)
        return 6 * inner * number + _FLOAT * (24 * inner + 7 * mixer.heads * chunk + inner * mixer.head_dim // chunk)
    keys = mixer.kv_heads * mixer.head_dim
    kept = number * (3 * inner + 3 * keys + 2 * inner * mixer.output_gate)
    kept += _NORM * (inner + keys) * (mixer.qk_norm != "none")
    local = stage.kv.kind == "shared-window"
    kept += local * inner * (3 * number + _FLOAT)
    if step.compiled and not step.on_gpu and context <= SHORT_CONTEXT:
        return kept + (1 + local) * mixer.heads * context * (_FLOAT + number)
    masked = step.packed or (mixer.window or context) < context or stage.kv.kind == "active"
    return kept + (masked + local) * context * number
