"""What a run may be told. A name is the same in a recipe, on the command line and in Python.

None stands for a default that depends on the model, the data or the machine; `schedule.py` and `fitting.py` fill it.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from looplm.data import Overlong
from looplm.spec.axes import Frozen, Loops, Size
from looplm.train.methods import MethodChoice

Share = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(gt=0, le=10**9)]
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16"}
Precision = Annotated[Literal["float32", "bfloat16"], BeforeValidator(lambda name: _SHORT_NAMES.get(str(name), name))]


class Optimising(Frozen):
    """What a stage of any kind of run has."""

    name: str | None = None
    steps: Steps = 300
    loops: Loops | None = None  # the depth, or what random depths are drawn around
    depth: Literal["fixed", "poisson", "log-normal-poisson"] | None = None
    max_loops: Loops | None = None  # of a random depth
    backprop_loops: Loops | None = None

    lr: PositiveFloat | None = None
    warmup: Share | None = None
    decay: Share | None = None
    weight_decay: NonNegativeFloat | None = None
    clip: PositiveFloat = 1

    micro_batch: Size | None = None  # the most rows that a rank runs at once
    recompute: bool | None = None


class StageSettings(Optimising):
    data: Any = None  # `looplm.data` checks these two
    validation: Any = None
    mix: dict[str, Annotated[float, Field(gt=0, lt=1)]] | None = None  # more sources, each with its share of the rows
    overlong: Overlong = "refuse"
    batch: Annotated[int, Field(gt=0, le=1 << 20)] | None = None  # rows in a step, over all ranks
    context: Annotated[int, Field(ge=2, le=1 << 24)] | None = None
    objective: MethodChoice | None = None

    ramp: Share = 0  # of the stage, over which `loops` grows from 1
    ramp_curve: Literal["linear", "sqrt"] = "linear"
    regather: bool | None = None  # with `shard`: gather a looped block for each visit, and not once for the step

    @property
    def sources(self) -> Any:
        """`data`, whose sources share what `mix` leaves."""
        if not self.mix:
            return self.data
        listed = self.data if isinstance(self.data, list | tuple | dict) else [self.data]
        weights = listed if isinstance(listed, dict) else dict.fromkeys(map(str, listed), 1)
        if not weights or not all(isinstance(weight, int | float) and weight > 0 for weight in weights.values()):
            return self.data  # for `looplm.data` to refuse
        left = (1 - sum(self.mix.values())) / sum(weights.values())
        return {source: weight * left for source, weight in weights.items()} | self.mix


class RunSettings(Frozen):
    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    optimizer: Literal["muon", "adamw"] | None = None
    lora: Annotated[int, Field(gt=0, le=4096)] | None = None  # the rank
    tokenizer: str | None = None  # a MODEL to take it from

    device: Annotated[str, BeforeValidator(str)] = "auto"
    dtype: Precision | None = None  # of the matrix products
    compile: bool | None = None
    shard: bool = False
    save_every: Steps | None = None
    save_dtype: Precision = "float32"
    eval_every: Steps | None = None

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon" if self.optimizer else not self.lora
