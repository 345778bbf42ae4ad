"""How many parameters a design has, and how many of them a token is multiplied by."""

import functools
import operator
from collections import Counter
from dataclasses import dataclass

from looplm.spec import ModelSpec, StageSpec, axes

_CODE_WIDTH = 256  # of the sinusoids that modulation starts from
_SCALE_BITS = 0.5  # for each quantised weight: 32 of them share a bfloat16 scale


@dataclass(frozen=True)
class Count:
    matrices: int = 0  # each row is multiplied by these
    precise: int = 0  # likewise, but they are never quantised
    idle: int = 0  # the experts that a row does not choose
    others: int = 0  # gains, biases and small tables
    embedding: int = 0  # of tokens and of positions

    def __add__(self, other: Count) -> Count:
        return Count(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))

    def __mul__(self, times: int) -> Count:
        return Count(*(count * times for count in vars(self).values()))

    @property
    def multiplied(self) -> int:
        return self.matrices + self.precise

    @property
    def total(self) -> int:
        return self.multiplied + self.idle + self.others + self.embedding


@dataclass(frozen=True)
class Parameters:
    total: int
    non_embedding: int  # without the embeddings and the head
    active: int  # without the experts that a token does not choose


def parameters(spec: ModelSpec) -> Parameters:
    inner, ends = body(spec), _embeddings(spec).total + (0 if spec.tied_head else spec.vocab_size * spec.width)
    return Parameters(inner.total + ends, inner.total, inner.total + ends - inner.idle)


def weight_bytes(spec: ModelSpec, bits: int, precise_bits: int) -> int:
    """What the engine holds. It maps the embedding from the file, so only a tied head's packed copy counts."""
    count = body(spec) + Count(matrices=spec.vocab_size * spec.width)
    packed = (count.matrices + count.idle) * (bits + (_SCALE_BITS if bits <= 8 else 0))
    return int(packed + (count.precise + count.others) * precise_bits) // 8


def _embeddings(spec: ModelSpec) -> Count:
    return Count(embedding=(spec.vocab_size + (spec.context if spec.positions.kind == "learned" else 0)) * spec.width)


def body(spec: ModelSpec) -> Count:
    """Everything between the embedding and the head."""
    ends_in_norm = spec.carry.kind == "norm" and not spec.shape.coda
    stages = (each_loop(spec, stage) + around_loop(spec, stage) for stage in spec.stages)
    return sum(stages, Count(others=0 if ends_in_norm else spec.width))


@functools.lru_cache(maxsize=64)  # in sequence order, every block is a stage like the last
def each_loop(spec: ModelSpec, stage: StageSpec) -> Count:
    """The parameters that every pass through the stage uses."""
    width, table = spec.width, spec.loops * spec.width
    carry = {
        "norm": Count(others=width),
        "gated": Count(others=table),
        "adapter": Count(precise=2 * width * width),
        "decay": Count(others=2 * width),
    }.get(stage.carry.kind, Count())
    halting = dict.fromkeys(("gate", "ponder", "act"), width + 1) | {"expert-choice": table, "token-choice": table}
    blocks = (_block(spec, stage, mixer) * count for mixer, count in Counter(stage.mixers).items())
    return sum(blocks, carry + Count(others=halting.get(stage.halting.kind, 0)))


def around_loop(spec: ModelSpec, stage: StageSpec) -> Count:
    """The parameters that a token meets once, on entering or leaving the stage."""
    return Count(precise=2 * spec.width**2, others=spec.width) if stage.carry.kind == "decay" else Count()


def _block(spec: ModelSpec, stage: StageSpec, mixer: axes.Mixer) -> Count:
    width, mlp, knowing = spec.width, spec.mlp, stage.conditioning
    copies, rank = (spec.loops, knowing.rank) if isinstance(knowing, axes.Lora) else (1, 0)

    def linear(inputs: int, outputs: int) -> Count:
        return Count(matrices=inputs * outputs + copies * rank * (inputs + outputs))

    inner = mixer.heads * mixer.head_dim
    count = linear(inner, width) + Count(others=copies * width * (4 if "around" in spec.norms else 2))
    if isinstance(mixer, axes.DeltaNet):
        small = 3 * mixer.taps * inner + 2 * mixer.heads + copies * mixer.head_dim
        count += linear(width, 4 * inner) + Count(precise=2 * mixer.heads * width, others=small)
    else:
        keys = mixer.kv_heads * mixer.head_dim
        norms = {"none": 0, "head": 2 * mixer.head_dim, "all": inner + keys}[mixer.qk_norm]
        count += linear(width, inner + 2 * keys) + linear(width, inner) * mixer.output_gate
        count += Count(others=copies * norms + (inner + keys) * mixer.qk_bias)
        count += Count(others=inner + mixer.heads) * (stage.kv.kind == "shared-window")
    if isinstance(mlp, axes.Experts):
        expert = 3 * width * mlp.width
        count += Count(matrices=mlp.top_k * expert, precise=mlp.count * width, idle=(mlp.count - mlp.top_k) * expert)
    else:
        count += linear(width, mlp.width * (2 if mlp.kind == "swiglu" else 1)) + linear(mlp.width, width)
    # Modulation depends on the loop alone, so no token is multiplied by its matrices.
    return count + Count(others=(_CODE_WIDTH + 5 * width + 6) * width) * (knowing.kind == "modulation")
