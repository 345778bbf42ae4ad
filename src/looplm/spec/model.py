"""`ModelSpec`: everything that defines a model's function."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, ValidationError, model_validator

from looplm.spec import axes
from looplm.spec.axes import MAX_BLOCKS, MAX_LOOPS, Attention, Experts, Frozen, Loops, RandomStateCarry, Size
from looplm.util.errors import LooplmError, LooplmWarning


@dataclass(frozen=True)
class StageSpec:
    """A run of blocks. A stage that does not loop keeps the defaults of every loop axis."""

    mixers: tuple[axes.Mixer, ...]
    looped: bool = False
    carry: axes.Carry = axes.PlainCarry()  # noqa: RUF009
    conditioning: axes.Conditioning = axes.PlainConditioning()  # noqa: RUF009
    halting: axes.Halting = axes.Halting()  # noqa: RUF009
    kv: axes.Kv = axes.PlainKv()  # noqa: RUF009


class ModelSpec(Frozen):
    vocab_size: Size
    width: Size
    context: Size
    shape: axes.Shape
    mixers: Annotated[tuple[axes.Mixer, ...], Field(min_length=1)]  # repeated over the stored blocks, in order
    mlp: axes.Mlp
    norms: axes.Norms = "before"
    norm_eps: PositiveFloat = 1e-6
    positions: axes.Positions = axes.Rope()
    embed_scale: PositiveFloat = 1
    tied_head: bool = False
    loops: Loops = 1
    trained_loops: tuple[Loops, Loops] | None = None  # fewest and most; by default `loops` alone
    carry: axes.Carry = axes.PlainCarry()
    conditioning: axes.Conditioning = axes.PlainConditioning()
    halting: axes.HaltingChoice = axes.Halting()
    kv: axes.Kv = axes.PlainKv()

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise LooplmError(describe(error)) from None

    @model_validator(mode="after")
    def _refuse_meaningless(self) -> Self:
        for broken, reason in self._rules():
            if broken:
                raise ValueError(reason)
        return self

    def _rules(self) -> Iterator[tuple[bool, str]]:
        shape, carry, halting, kv = self.shape, self.carry.kind, self.halting.kind, self.kv.kind
        yield self.blocks > MAX_BLOCKS, f"a model has at most {MAX_BLOCKS} blocks"
        yield len(self.mixers) > self.blocks, f"{len(self.mixers)} mixers are listed for {self.blocks} blocks"
        for mixer in self.mixers:
            if isinstance(mixer, Attention):
                yield mixer.heads % mixer.kv_heads != 0, f"{mixer.heads} heads cannot share {mixer.kv_heads} KV heads"
                yield mixer.heads > 128 * mixer.kv_heads, "at most 128 heads can share a KV head"
        if isinstance(self.mlp, Experts):
            yield self.mlp.top_k > self.mlp.count, f"top_k {self.mlp.top_k} is more than the {self.mlp.count} experts"
        yield self.conditioning.kind == "step-code" and self.width % 2 == 1, "the step code needs an even width"
        if shape.order == "sequence":
            why = "in sequence order each block has a loop of its own"
            yield halting != "fixed", f"halting '{halting}' needs one loop to leave, but {why}"
            yield carry in ("adapter", "decay", "shift"), f"carry '{carry}' needs one loop around the core, but {why}"
        if carry == "shift":
            why = "carry 'shift' runs all of a token's loops at once"
            yield halting != "fixed", f"{why}, so halting '{halting}' has nothing to skip"
            yield kv in axes.OVERWRITING_KV, f"{why}, so they cannot overwrite one slot as kv '{kv}' does"
        if halting in ("expert-choice", "token-choice"):
            why = f"halting '{halting}' routes and adds to the token's own state"
            yield isinstance(self.carry, RandomStateCarry), f"{why}, but carry '{carry}' starts from noise"
        yield halting in axes.LEARNED_RULES and self.halting.default_threshold > 1, "a halting threshold is at most 1"
        attends = any(isinstance(mixer, Attention) for stage in self.stages if stage.looped for mixer in stage.mixers)
        yield kv != "per-loop" and not attends, f"kv '{kv}' needs attention in the loop, and there is none"

    @property
    def blocks(self) -> int:
        return self.shape.prelude + self.shape.core + self.shape.coda

    @property
    def stages(self) -> tuple[StageSpec, ...]:
        mixers = tuple(self.mixers[index % len(self.mixers)] for index in range(self.blocks))
        start, end = self.shape.prelude, self.blocks - self.shape.coda
        cores = [mixers[start:end]] if self.shape.order == "cycle" else [(mixer,) for mixer in mixers[start:end]]
        looped = [StageSpec(core, True, self.carry, self.conditioning, self.halting, self.kv) for core in cores]
        stages = StageSpec(mixers[:start]), *looped, StageSpec(mixers[end:])
        return tuple(stage for stage in stages if stage.mixers)

    @property
    def ends_in_norm(self) -> bool:
        """Whether the norm that ends each loop is the final norm too."""
        return self.carry.ends_in_norm and not self.shape.coda

    @property
    def state_std(self) -> float | None:
        """The scale of the noise that the loop starts from: 0 for zeros, None where it starts from its input."""
        if not isinstance(self.carry, RandomStateCarry):
            return None
        default = math.sqrt(2 / 5 / (1 if self.carry.kind == "adapter" else self.width))
        return 0.0 if self.carry.initial_state == "zeros" else self.carry.state_std or default

    def with_options(self, initial_state: str | None = None, **choices: Any) -> ModelSpec:
        """A copy with the choices that are not None. A loop that starts from its input has no state to zero."""
        if initial_state not in (None, "random", "zeros"):
            raise LooplmError(f"initial_state must be 'random' or 'zeros', not {initial_state!r:.40}")
        spec = self.replace(**{axis: choice for axis, choice in choices.items() if choice is not None})
        if initial_state and isinstance(spec.carry, RandomStateCarry):
            return spec.replace(carry=spec.carry.replace(initial_state=initial_state))
        return spec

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
        """What the halting rule compares with. A threshold that means "never" gives one that nothing reaches."""
        kind = self.halting.kind
        threshold = self.halting.default_threshold if exit_threshold is None else exit_threshold
        most = 1 if kind in axes.LEARNED_RULES else math.inf
        if not isinstance(threshold, Real) or not 0 <= threshold <= most:
            raise LooplmError(f"exit_threshold must be a number from 0 to {most}, not {threshold!r}")
        if kind == "fixed" and threshold != 1:
            rules = ", ".join(axes.FREE_RULES)
            raise LooplmError(f"this model has no exit gate, so exit_threshold needs a halting rule: one of {rules}")
        never = threshold == 1 if kind in axes.LEARNED_RULES else kind == "argmax" and threshold == 0
        return math.inf if never else float(threshold)


def describe(error: ValidationError) -> str:
    """The first complaint, on one line. An unknown key comes first: it is often the misspelling behind the rest."""
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    place, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        return f"unknown key '{place}'"
    given = "" if isinstance(first["input"], dict | Frozen) else f", not {first['input']!r:.60}"
    return f"{place}: {message}{given}" if place else message
