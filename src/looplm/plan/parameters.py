"""How many parameters a design has, and how many of them a token is multiplied by. The choices report their own."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from looplm.spec import BlockSpec, ModelSpec, StageSpec
from looplm.spec.axes import Experts
from looplm.spec.axes.carries import Carry
from looplm.spec.axes.shape import inner_loops
from looplm.spec.cache import stage_loops
from looplm.spec.costs import LEAST_HEAD_BITS, Count

_SCALE_BITS = 0.5  # for each quantised weight: 32 of them share a bfloat16 scale


@dataclass(frozen=True)
class Parameters:
    total: int
    non_embedding: int  # without the embeddings and the head
    active: int  # without the experts that a token does not choose


def parameters(spec: ModelSpec) -> Parameters:
    inner = body(spec)
    rows = spec.vocab_size if spec.tied_head else 2 * spec.vocab_size
    rows += spec.positions.table_rows(spec.scratch + spec.context)
    if spec.scratch:
        rows += 1
    head_gains = spec.vocab_size if spec.unit_head else 0
    total = inner.total + rows * spec.width + head_gains
    return Parameters(total, inner.total, total - inner.idle)


def weight_bytes(spec: ModelSpec, bits: int, precise_bits: int, expert_bits: float | None = None) -> int:
    """What the engine holds. It maps the embedding from the file, so only a tied head's packed copy counts.

    `expert_bits` is for a checkpoint whose experts are quantised already. They stay so, unless `bits` is fewer.
    """
    count = body(spec)
    packed = (count.matrices + count.idle) * _with_scales(bits)
    if expert_bits and isinstance(spec.mlp, Experts):
        in_experts = spec.blocks * spec.mlp.count * 3 * spec.mlp.width * spec.width
        packed -= in_experts * max(0, _with_scales(bits) - expert_bits)
    head = spec.vocab_size * spec.width * _with_scales(max(bits, LEAST_HEAD_BITS))
    return int(packed + head + (count.precise + count.others) * precise_bits) // 8


def _with_scales(bits: int) -> float:
    return bits + _SCALE_BITS if bits <= 8 else bits


def body(spec: ModelSpec) -> Count:
    """Everything between the embedding and the head."""
    norms = spec.embed_norm + (not spec.ends_in_norm and not spec.unit_head)
    return sum((_stored(spec, stage) for stage in spec.stages), Count(others=norms * spec.width))


def visited(spec: ModelSpec, loops: int, reads: int) -> Count:
    """The parameters that a token meets, each as often as it meets them. It goes through the head `reads` times."""
    count = Count(matrices=reads * spec.vocab_size * spec.width)
    for stage, passes in zip(spec.stages, stage_loops(spec, loops, reads), strict=True):
        count += stage.carry.parameters_before_loop(spec)
        count += _each_pass(spec, stage) * passes
        count += stage.carry.parameters_after_loop(spec) * reads
    return count


@functools.lru_cache(maxsize=64)  # in sequence order, every block is a stage like the last
def _stored(spec: ModelSpec, stage: StageSpec) -> Count:
    count = _blocks(spec, stage, stage.blocks) + stage.carry.parameters(spec) + stage.halting.parameters(spec)
    return sum((loop.carry.parameters(spec) for loop, _ in inner_loops(stage.inner)), count)


@functools.lru_cache(maxsize=64)
def _each_pass(spec: ModelSpec, stage: StageSpec) -> Count:
    count = _blocks(spec, stage, stage.visits) + stage.halting.parameters(spec)
    count += stage.carry.parameters(spec) - _outside_loop(spec, stage.carry)
    for loop, entries in inner_loops(stage.inner):
        once = _outside_loop(spec, loop.carry)
        count += (once + (loop.carry.parameters(spec) - once) * loop.loops) * entries
    return count


def _outside_loop(spec: ModelSpec, carry: Carry) -> Count:
    return carry.parameters_before_loop(spec) + carry.parameters_after_loop(spec)


def _blocks(spec: ModelSpec, stage: StageSpec, blocks: Iterable[BlockSpec]) -> Count:
    count = Count()
    for block, copies in Counter(blocks).items():
        site = spec.site(stage, block)
        branches = block.mixer.parameters(site) + block.mlp.parameters(site)
        gains = Count(others=2 * spec.width) if block.on_sphere else site.count_norm(spec.width) * block.norm_count
        filters = Count(others=2 * spec.width * (block.branch_taps or 0))
        count += (branches + gains + filters + stage.conditioning.parameters(spec)) * copies
    return count + _pools(spec, stage)


def _pools(spec: ModelSpec, stage: StageSpec) -> Count:
    """What pooled residuals add: queries, the norms of further pools, and the gates for messages."""
    if not stage.pooling:
        return Count()
    query = Count(others=spec.width)
    rank = stage.carry.message_rank
    count = query * stage.pooling.is_last
    for index, block in enumerate(stage.blocks):
        site = spec.site(stage, block)
        pools = block.mixer.pools
        count += query * (1 + pools * (stage.pooling.sources_at(index) > 1)) + site.count_norm(spec.width) * (pools - 1)
        if rank:
            gate = query + site.count_linear(2 * spec.width, rank) + site.count_linear(rank, 2 * spec.width)
            count += gate * (1 + block.mixer.inputs)
    return count
