"""`ModelSpec`: everything that defines a model's function."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationError, model_validator

from looplm.spec.axes import Carry, Conditioning, Halting, Kv, Mixer, Mlp, Positions, RandomStateCarry, Rope, Shape
from looplm.spec.axes.mixers import KeysAndValues, Taps
from looplm.spec.axes.shape import inner_loops
from looplm.spec.choice import MAX_LOOPS, WITH_OWN_FIELDS, Frozen, Loops, Size, one_of, unused
from looplm.spec.site import Site
from looplm.spec.stage import BlockSpec, Norms, Pooling, StageSpec
from looplm.util.errors import LooplmError, LooplmWarning

_AnyMixer = Annotated[Mixer, one_of(Mixer), WITH_OWN_FIELDS]
_AnyMlp = Annotated[Mlp, one_of(Mlp), WITH_OWN_FIELDS]
_AnyPositions = Annotated[Positions, one_of(Positions), WITH_OWN_FIELDS]


class Override(Frozen):
    """Other choices for some blocks, which are counted from 0 through the prelude, the core and the coda."""

    blocks: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    mixer: _AnyMixer | None = None
    mlp: _AnyMlp | None = None
    norms: Norms | None = None
    positions: _AnyPositions | None = None

    def applied_to(self, block: BlockSpec) -> BlockSpec:
        return replace(block, **{axis: choice for axis, choice in self if choice and axis != "blocks"})


class ModelSpec(Frozen):
    vocab_size: Size
    width: Size
    context: Size
    shape: Shape
    mixers: Annotated[tuple[_AnyMixer, ...], Field(min_length=1)]  # repeated over the stored blocks, in order
    mlp: _AnyMlp
    norms: Norms = "before"
    norm_eps: PositiveFloat = 1e-6
    positions: _AnyPositions = Rope()
    embed_scale: PositiveFloat = 1
    tied_head: bool = False
    loops: Loops = 1
    trained_loops: tuple[Loops, Loops] | None = None  # fewest and most; by default `loops` alone
    carry: Annotated[Carry, one_of(Carry), WITH_OWN_FIELDS] = StageSpec.carry
    conditioning: Annotated[Conditioning, one_of(Conditioning), WITH_OWN_FIELDS] = StageSpec.conditioning
    halting: Annotated[Halting, one_of(Halting), WITH_OWN_FIELDS] = StageSpec.halting
    kv: Annotated[Kv, one_of(Kv), WITH_OWN_FIELDS] = StageSpec.kv
    overrides: tuple[Override, ...] = Field(default=(), exclude_if=unused)  # a later one wins
    unit_head: bool = Field(default=False, exclude_if=unused)  # it reads a state of unit length, with a gain per logit
    prefix_lm: bool = Field(default=False, exclude_if=unused)  # the prompt attends both ways, and the answer causally
    plain_norms: bool = Field(default=False, exclude_if=unused)  # the blocks' RMSNorms have no gain
    in_place: bool = Field(default=False, exclude_if=unused)  # each position sees all, and predicts its own answer
    scratch: NonNegativeInt = Field(default=0, le=1024, exclude_if=unused)  # positions before a grid, with no answer
    embed_norm: bool = Field(default=False, exclude_if=unused)  # an RMSNorm on the embedding
    logit_cap: PositiveFloat | None = Field(default=None, exclude_if=unused)  # cap * tanh(logit / cap)
    branch_taps: Taps | None = Field(default=None, exclude_if=unused)  # a short causal filter on each branch
    pooled_blocks: Size | None = Field(default=None, exclude_if=unused)  # pooled residuals, in groups of so many

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise LooplmError(describe(error)) from None

    @model_validator(mode="after")
    def _refuse_meaningless(self) -> Self:
        for objection in self._objections():
            raise ValueError(objection)
        return self

    def _objections(self) -> Iterator[str]:
        """Only the first is read, so each check may rely on those before it."""
        yield from self.shape.objections()
        if len(self.mixers) > self.blocks:
            yield f"{len(self.mixers)} mixers are listed for {self.blocks} blocks"
        for override in self.overrides:
            if max(override.blocks) >= self.blocks:
                yield f"an override names block {max(override.blocks)}, and the blocks are 0 to {self.blocks - 1}"
            if override.positions and override.positions.has_table:
                yield f"positions '{override.positions.kind}' are added to the embedding, so they are for all blocks"
        for block in dict.fromkeys(self.block_specs):
            yield from block.mixer.objections(self)
            yield from block.mlp.objections(self)
            kept = block.mixer.cache()
            if isinstance(kept, KeysAndValues):
                yield from block.positions.objections_to_heads(kept.head_dim)
        if self.unit_head and self.ends_in_norm:
            yield f"carry '{self.carry.kind}' ends in the final norm, and a unit_head has its own"
        for choice in (self.positions, self.conditioning, self.halting, self.carry, self.kv):
            yield from choice.objections(self)
        if self.pooled_blocks:
            yield from self._objections_to_pooling()
        for loop, _ in inner_loops(self.shape.inner):
            yield from loop.carry.objections_as_inner(self)
        if self.scratch and (not self.in_place or self.carry.starts_from_noise):
            yield "scratch positions need in_place, and a carry that does not start from noise"
        if self.in_place:
            yield from (f"in_place needs {need}" for need in self._needs_of_in_place())
        if self.prefix_lm or self.in_place:
            yield from (f"attention both ways cannot go with {what}" for what in self._one_way_parts())

    def _one_way_parts(self) -> Iterator[str]:
        for block in self.block_specs:
            kept = block.mixer.cache()
            if not isinstance(kept, KeysAndValues):
                yield f"mixer '{block.mixer.kind}', which reads tokens in order"
            elif kept.window:
                yield "a window, which looks back only"
            if block.history_size:
                yield "a short filter, which looks back only"
        if self.kv.local_window or self.kv.one_token_at_a_time:
            yield f"kv '{self.kv.kind}', which looks back only"
        if self.carry.from_previous_position:
            yield f"carry '{self.carry.kind}', which reads tokens in order"

    def _needs_of_in_place(self) -> Iterator[str]:
        if self.shape.order == "sequence":
            yield "one loop around the core, but in sequence order each block has its own"
        if self.kv != StageSpec.kv:
            yield f"kv 'per-loop', not '{self.kv.kind}': nothing is generated, so there is no cache"
        if self.halting.learned and not self.halting.judges_grid:
            yield f"a halting rule for the whole grid, such as 'solved', not '{self.halting.kind}'"

    def _objections_to_pooling(self) -> Iterator[str]:
        if any(block.norms != "before" for block in self.block_specs):
            yield "pooled_blocks needs norms 'before'"
        if self.shape.order == "sequence" or self.shape.inner:
            yield "pooled_blocks needs one loop around the core, and none within it"
        if self.carry.starts_from_noise or self.carry.from_previous_position or self.ends_in_norm:
            yield f"pooled_blocks cannot be used with carry '{self.carry.kind}'"
        if self.conditioning.scales_branches:
            yield f"pooled_blocks norms every sum, which would undo conditioning '{self.conditioning.kind}'"

    @property
    def blocks(self) -> int:
        return self.shape.prelude + self.shape.core + self.shape.coda

    @property
    def block_specs(self) -> tuple[BlockSpec, ...]:
        """The choices of each stored block."""
        shared = self.mlp, self.norms, self.positions, self.branch_taps, self.width
        usual = [BlockSpec(mixer, *shared) for mixer in self.mixers]
        blocks = [usual[index % len(usual)] for index in range(self.blocks)]
        for override in self.overrides:
            for index in override.blocks:
                blocks[index] = override.applied_to(blocks[index])
        return tuple(blocks)

    @property
    def stages(self) -> tuple[StageSpec, ...]:
        return _stages(self)

    @property
    def visits(self) -> int:
        """How many blocks a token passes through at the model's own depth."""
        return sum(len(stage.order) * (self.loops if stage.looped else 1) for stage in self.stages)

    def site(self, stage: StageSpec, block: BlockSpec) -> Site:
        input_scale = self.width**0.5 if block.on_sphere else 1
        lora_rank = stage.conditioning.lora_rank
        sizes = self.width, self.norm_eps
        return Site(*sizes, block.positions, stage.kv, self.loops, lora_rank, input_scale, self.plain_norms)

    @property
    def ends_in_norm(self) -> bool:
        """Whether the norm that ends each loop is the final norm too."""
        return self.carry.ends_in_norm and not self.shape.coda

    @property
    def state_std(self) -> float | None:
        """The scale of the noise that the loop starts from: 0 for zeros, None where it starts from its input."""
        return self.carry.noise_std(self.width) if isinstance(self.carry, RandomStateCarry) else None

    def with_options(self, initial_state: str | None = None, **choices: Any) -> ModelSpec:
        """A copy with the choices that are not None. A loop that starts from its input has no state to zero."""
        if initial_state not in (None, "random", "zeros"):
            raise LooplmError(f"initial_state must be 'random' or 'zeros', not {initial_state!r:.40}")
        spec = self.replace(**{axis: choice for axis, choice in choices.items() if choice is not None})
        if initial_state and isinstance(spec.carry, RandomStateCarry):
            return spec.replace(carry=spec.carry.replace(initial_state=initial_state))
        return spec

    def require_kind(self, in_place: bool) -> None:
        if self.in_place and not in_place:
            why = "this model answers a whole grid in place, and has no next token to predict"
            raise LooplmError(f"{why}; use `looplm solve MODEL GRID`, or GridSolver")
        if in_place and not self.in_place:
            raise LooplmError("this model writes text, and grids need one that answers in place, such as demo-sudoku")

    def check_tokens(self, *tokens: int) -> None:
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise LooplmError(f"token id {token} is out of range: this model has ids 0 to {self.vocab_size - 1}")

    def checked_loops(self, loops: int | None) -> int:
        if loops is None:
            return self.loops
        if isinstance(loops, bool) or not isinstance(loops, Integral) or not 1 <= loops <= MAX_LOOPS:
            raise LooplmError(f"loops must be a whole number from 1 to {MAX_LOOPS}, not {loops!r}")
        fewest, most = self.trained_loops or (self.loops, self.loops)
        if not fewest <= loops <= most:
            trained = f"{most}" if fewest == most else f"{fewest} to {most}"
            message = f"loops={loops} is a depth that this model was not trained at ({trained}); its output may suffer"
            warnings.warn(message, LooplmWarning, stacklevel=3)
        return int(loops)

    def cutoff(self, exit_threshold: float | None) -> float:
        """What the halting rule compares with."""
        return self.halting.cutoff(exit_threshold)


@functools.lru_cache(maxsize=64)  # the engine asks for each request
def _stages(spec: ModelSpec) -> tuple[StageSpec, ...]:
    blocks = spec.block_specs
    start = spec.shape.prelude
    end = start + spec.shape.core
    cores = [blocks[start:end]] if spec.shape.order == "cycle" else [(block,) for block in blocks[start:end]]
    loop_axes = spec.carry, spec.conditioning, spec.halting, spec.kv, spec.shape.inner
    stages = StageSpec(blocks[:start]), *(StageSpec(core, True, *loop_axes) for core in cores), StageSpec(blocks[end:])
    present = [stage for stage in stages if stage.blocks]
    return tuple(_pooled(present, spec.pooled_blocks) if spec.pooled_blocks else present)


def _pooled(stages: list[StageSpec], group: int) -> Iterator[StageSpec]:
    sources = 1
    for number, stage in enumerate(stages, 1):
        pooling = Pooling(group, sources, is_last=number == len(stages))
        sources += pooling.groups(len(stage.blocks))
        yield replace(stage, pooling=pooling)


def describe(error: ValidationError) -> str:
    """The first complaint, on one line. An unknown key comes first: it is often the misspelling behind the rest."""
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        return f"unknown key '{place}'"
    message = first["msg"].removeprefix("Value error, ")
    is_ours = isinstance(first.get("ctx", {}).get("error"), LooplmError)  # which names the value itself
    if not is_ours and not isinstance(first["input"], dict | Frozen):
        message += f", not {first['input']!r:.60}"
    return f"{place}: {message}" if place else first["msg"].removeprefix("Value error, ")
